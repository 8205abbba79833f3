"""Turns a conversation into its prompt, and into the form that the reply must have."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.marks import chat_marks
from quantkit.runtime.images.parts import with_images
from quantkit.serve.bodies import ChatBody
from quantkit.serve.calls.form import Form, Position
from quantkit.serve.calls.style import Style
from quantkit.serve.config import Config
from quantkit.serve.grammars.schemas import Schema
from quantkit.serve.messages import Message, Tool
from quantkit.serve.reading import Json, note_ignored
from quantkit.serve.refusals import RequestError
from quantkit.text.chat import ChatTemplate, Variables
from quantkit.text.continuing import CONTINUE
from quantkit.text.messages import normalize_messages
from quantkit.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Conversation:
    """As a template is to be given it."""

    template: ChatTemplate
    messages: list[Json]
    variables: Variables
    tools: dict[str, Schema]
    style: Style
    opens_reply: bool

    @property
    def prefill(self) -> Json | None:
        """The last message, if the reply goes on with it."""
        return self.messages[-1] if self.variables.get(CONTINUE) else None

    def encode(self) -> list[int]:
        return self._encoder(self.messages, self.opens_reply)

    def marks(self, prompt: list[int]) -> list[int]:
        return chat_marks(prompt, self.messages, self._encoder)

    def render(self) -> str:
        variables = self.style.history.adapt(
            {**self.variables, "messages": normalize_messages(self.messages)}
        )
        return self.template.fill(variables, self.opens_reply)

    @property
    def _encoder(self) -> Callable[..., list[int]]:
        return partial(self.template.encode, variables=self.variables, adapt=self.style.history.adapt)


class Chats:
    """Of one model. Safe to share between threads."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, config: Config) -> None:
        self.template = ChatTemplate(engine.file, tokenizer, config.template)
        self._engine, self._tokenizer, self._config, self._lock = engine, tokenizer, config, threading.Lock()
        self._styles: dict[ChatTemplate, Style] = {}

    def warn_of_unread(self, variables: Iterable[str]) -> None:
        if unread := ", ".join(name for name in variables if name not in self.template.source):
            logging.getLogger("quantkit").warning(
                "The chat template never reads %s, so setting it has no effect.", unread
            )

    def conversation(self, body: ChatBody) -> Conversation:
        tools = _callable_tools(body)
        has_calls = tools or any(message.tool_calls or message.role == "tool" for message in body.messages)
        style = self._style(template := self.template.for_tools if has_calls else self.template)
        if tools and not style.format:
            raise RequestError(
                "This model's template writes tool calls in a form that quantkit cannot follow. "
                "Leave tools out, or start the server with another template (--chat-template-file).",
                "tools",
            )
        variables = self._variables(body, template)
        messages = list(map(dict, with_images(_plain_messages(body.messages), self._engine)))
        if tools:
            variables["tools"] = [tool.for_template for tool in body.tools]
        last, asked = messages[-1], body.continue_final_message
        is_wanted = self._config.prefill and body.add_generation_prompt if asked is None else asked
        if is_wanted and last["role"] == "assistant" and "tool_calls" not in last:
            if not isinstance(last["content"], str):
                raise RequestError(
                    "A message with an image cannot be continued. End with the user's.", "messages"
                )
            if last["content"] or "reasoning_content" in last:
                variables[CONTINUE] = True
            elif len(messages) > 1:  # an empty place for the reply
                return Conversation(template, messages[:-1], variables, tools, style, True)
        elif asked:
            raise RequestError(
                f"{CONTINUE} needs a last message of the assistant's, without calls.", CONTINUE
            )
        return Conversation(template, messages, variables, tools, style, body.add_generation_prompt)

    def form(
        self, body: ChatBody, conversation: Conversation, prompt: list[int], answer: Schema | None
    ) -> Form:
        style = conversation.style
        position = self._position(prompt, conversation)
        if body.grammar and not style.sections.answer_start:
            position = "answer"
        return replace(
            style.form(position, answer, conversation.tools),
            continues=bool(conversation.prefill),
            must_call=body.tool_choice not in ("auto", "none"),
            parallel=body.parallel_tool_calls and not isinstance(body.tool_choice, Tool),
        )

    def _variables(self, body: ChatBody, template: ChatTemplate) -> Variables:
        variables = {**self._config.template_variables, **body.chat_template_kwargs}
        if taken := variables.keys() & {"messages", "tools", "add_generation_prompt", CONTINUE}:
            raise RequestError(
                f"chat_template_kwargs cannot set {min(taken)}. Leave it out.", "chat_template_kwargs"
            )
        effort, thinks = body.reasoning_effort or None, body.thinks
        asked = {"reasoning_effort": effort, "enable_thinking": thinks}
        read = {name: value for name, value in asked.items() if value is not None and name in template.source}
        if thinks and not read:
            note_ignored("reasoning_effort" if effort else "enable_thinking")
        # A grammar holds from the first token, which leaves no place for reasoning.
        return ({"enable_thinking": False} if body.grammar else {}) | variables | read

    def _position(self, prompt: list[int], conversation: Conversation) -> Position:
        if not conversation.prefill:
            return conversation.style.position(prompt)
        text, sections = conversation.prefill["content"], conversation.style.sections
        is_open = not text or text.rfind(sections.think_start) > text.rfind(sections.think_end)
        return "reasoning" if is_open and sections.think_end else "answer"

    def _style(self, template: ChatTemplate) -> Style:
        with self._lock:
            if template not in self._styles:
                self._styles[template] = Style(template, self._tokenizer)
            return self._styles[template]


def _plain_messages(messages: Sequence[Message]) -> list[Json]:
    """Some dialects give a result only its call's id, and others only its name. Templates read either."""
    plain: list[Json] = []
    unanswered: deque[tuple[str, str]] = deque(maxlen=1024)
    for number, message in enumerate(messages):
        own = {name: value for name, value in message.model_dump().items() if value not in ("", [], None)}
        own["role"] = "system" if message.role == "developer" else message.role
        if message.content is not None or message.role in ("assistant", "tool"):
            own["content"] = _content(message.content or [])
        if message.tool_calls:
            unanswered.clear()
            for index, call in enumerate(own["tool_calls"]):
                call["id"] = call["id"] or f"c{number % 10**5:05}{index % 1000:03}"  # as Mistral wants them
                unanswered.append((call["id"], call["function"]["name"]))
        elif message.role == "tool" and unanswered:
            call = max(unanswered, key=lambda one: (one[0] == message.tool_call_id, one[1] == message.name))
            unanswered.remove(call)
            own = {"tool_call_id": call[0], "name": call[1]} | own
        plain.append(own)
    return plain


def _content(parts: Sequence[str | bytes]) -> str | list[Any]:
    if len(texts := [part for part in parts if isinstance(part, str)]) == len(parts):
        return "\n".join(texts)
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]


def _callable_tools(body: ChatBody) -> dict[str, Schema]:
    functions = [tool.function for tool in body.tools]
    tools = {one.name: Schema({**one.parameters, "type": "object"}, one.strict) for one in functions}
    if len(tools) < len(functions):
        raise RequestError("Two tools have the same name. Give each its own.", "tools")
    if any((one.parameters.get("type") or "object") != "object" for one in functions):
        raise RequestError('The parameters of a tool must have the type "object".', "tools")
    if isinstance(body.tool_choice, Tool):
        if (name := body.tool_choice.function.name) not in tools:
            raise RequestError(f"tool_choice names {name}, which is not among the tools.", "tool_choice")
        return {name: tools[name]}
    if body.allowed_tools is not None:
        allowed = {tool.function.name for tool in body.allowed_tools}
        tools = {name: schema for name, schema in tools.items() if name in allowed}
    if body.tool_choice == "required" and not tools:
        raise RequestError("tool_choice is required, but there are no tools. Give some.", "tool_choice")
    return {} if body.tool_choice == "none" else tools
