"""Conversations as tokens, in a form that the model's chat template takes."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from quantkit.errors import TemplateError
from quantkit.format import GGUFFile
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer

Json = dict[str, Any]

_TRANSCRIPT = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_DATE = "2025-06-12"
"""Some templates state today's, which would give other tokens each day."""
_MARK, _OTHER_MARK = "8675309", "5550142"


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Json]
    """As `normalize_messages` gives them, with the arguments of calls as objects."""
    tools: Sequence[Json] = ()


class Conversations:
    """A model without a template gets plain transcripts."""

    def __init__(self, file: GGUFFile, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        try:
            self._template = ChatTemplate(file, tokenizer)
            self._hello = self._greeting()
        except TemplateError as error:
            if file.metadata.get("tokenizer.chat_template"):
                logging.getLogger("quantkit").warning("Chats are taken as plain transcripts. %s", error)
            self._template = ChatTemplate(file, tokenizer, _TRANSCRIPT)
            self._hello = self._greeting()

    def _greeting(self) -> list[int]:
        return self.encode(Conversation([{"role": "user", "content": _MARK}]), reply=True)

    def encode(self, conversation: Conversation, *, reply: bool = False, thinks: bool = True) -> list[int]:
        """With `reply`, it is the assistant's turn. What the template refuses or drops is spelled out."""
        template = self._template.for_tools if conversation.tools else self._template
        for form in (_as_given, _with_json_text, _with_calls_as_text, _with_results_as_text):
            with suppress(TemplateError):
                if self._shows_tools(template, form(_marked(conversation))):
                    return _encoded(template, form(conversation), reply, thinks)
        with suppress(TemplateError):
            return _encoded(self._template, _spelled_out(conversation, "system"), reply, thinks)
        return _encoded(self._template, _spelled_out(conversation, "user"), reply, thinks)

    def _shows_tools(self, template: ChatTemplate, marked: Conversation) -> bool:
        if not (marks := json.dumps([marked.messages, marked.tools]).count(_OTHER_MARK)):
            return True
        return template.fill(_variables(marked, True), False).count(_OTHER_MARK) >= marks

    def boilerplate(self, tokens: list[int]) -> int:
        """How many of a conversation's first tokens any other would have too."""
        return next((n for n, (a, b) in enumerate(zip(tokens, self._hello, strict=False)) if a != b), 0)

    def next_turn(self, text: str, thinks: bool) -> list[int]:
        """All that lies between the end of one reply and the start of the next."""
        said = (("user", "Hello"), ("assistant", _MARK), ("user", text))
        conversation = Conversation([{"role": role, "content": content} for role, content in said])
        rest = ""
        with suppress(TemplateError):
            rest = self._template.fill(_variables(conversation, thinks), True).partition(_MARK)[2]
        return self._tokenizer.encode(rest or f"\n\n{text}\n\n", add_bos=False)


def _variables(conversation: Conversation, thinks: bool) -> Json:
    tools = {"tools": list(conversation.tools)} if conversation.tools else {}
    return {"messages": list(conversation.messages), "enable_thinking": thinks, "fixed_date": _DATE, **tools}


def _encoded(template: ChatTemplate, conversation: Conversation, reply: bool, thinks: bool) -> list[int]:
    return template.encode(conversation.messages, reply, _variables(conversation, thinks))


def _with_calls(conversation: Conversation, change: Callable[[Json], Json]) -> list[Json]:
    return [
        message | {"tool_calls": [call | {"function": change(call["function"])} for call in calls]}
        if (calls := message.get("tool_calls"))
        else message
        for message in conversation.messages
    ]


def _as_given(conversation: Conversation) -> Conversation:
    return conversation


def _with_json_text(conversation: Conversation) -> Conversation:
    messages = _with_calls(conversation, lambda one: one | {"arguments": _json(one["arguments"])})
    return Conversation(messages, conversation.tools)


def _with_calls_as_text(conversation: Conversation) -> Conversation:
    messages = [
        {"role": one["role"], "content": "\n\n".join(_texts(one))} if one.get("tool_calls") else one
        for one in conversation.messages
    ]
    return Conversation(messages, conversation.tools)


def _with_results_as_text(conversation: Conversation) -> Conversation:
    return Conversation(
        _spelled_out(Conversation(conversation.messages), "system").messages, conversation.tools
    )


def _marked(conversation: Conversation) -> Conversation:
    """Each tool, call and result has a mark, to look for in the template's text."""
    messages = _with_calls(conversation, lambda one: one | {"arguments": {"mark": _OTHER_MARK}})
    return Conversation(
        [one | {"content": _OTHER_MARK} if one["role"] == "tool" else one for one in messages],
        [one | {"function": one["function"] | {"description": _OTHER_MARK}} for one in conversation.tools],
    )


def _spelled_out(conversation: Conversation, system_role: str) -> Conversation:
    """Only text, in turns that alternate."""
    tools = "\n".join(_json(tool["function"]) for tool in conversation.tools)
    said = [(system_role, f"To use one of these tools, give its name and arguments as JSON:\n{tools}")]
    said = said if tools else []
    roles = {"assistant": "assistant", "system": system_role, "developer": system_role}
    for message in conversation.messages:
        said += [(roles.get(message["role"], "user"), text) for text in _texts(message)]
    turns = groupby(said, lambda one: one[0])
    return Conversation([{"role": role, "content": "\n\n".join(t for _, t in own)} for role, own in turns])


def _texts(message: Json) -> list[str]:
    calls = [_json(call["function"]) for call in message.get("tool_calls", ())]
    return [text for text in (message["content"], *calls) if text]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
