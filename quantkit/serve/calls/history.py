"""Puts a conversation's tools, calls, results and reasoning as one template takes them."""

import hashlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any

from quantkit.serve.calls.formats import CallFormat, Sections
from quantkit.serve.calls.probing import REASONING, Message
from quantkit.serve.calls.turns import Turns
from quantkit.text.chat import Variables
from quantkit.text.continuing import CONTINUE

_KIMI = "<|tool_call_argument_begin|>"


@dataclass
class History:
    """`Style` finds these out."""

    source: str
    takes_functions: bool = False
    """It reads the tools as JSON text, from `functions`."""
    nothing: str | None = ""
    """Stands for no content."""
    takes_json_text: bool = False
    takes_one_call: bool = False
    takes_short_ids: bool = False
    turns: Turns = field(default_factory=Turns)
    takes_type_lists: bool = True
    shows_results: bool = True
    mixes_text_and_calls: bool = True
    """If not, the text beside calls goes with the reasoning."""
    spelled_as: CallFormat | None = None
    """For calls that the template would drop."""
    example: str = ""
    """Of a call, if the model must be told of its tools."""
    inline_reasoning: Sections | None = None
    """If reasoning is taken only as part of the content."""

    def adapt(self, variables: Variables) -> Variables:
        given = (variables := self.named(variables))["messages"]
        if self.takes_one_call:
            given = list(_one_call_each(given))
        messages: list[Message] = []
        for index, message in enumerate(given):
            if message["role"] == "assistant":
                is_open = bool(variables.get(CONTINUE)) and message is given[-1]
                messages.append(self._reply(message, is_open))
            elif message["role"] != "tool" or self.shows_results:
                messages.append(message)
            else:
                result = f"<tool_response>\n{message['content']}\n</tool_response>"
                earlier = (
                    messages.pop()["content"] + "\n" if index and given[index - 1]["role"] == "tool" else ""
                )
                messages.append({"role": "user", "content": earlier + result})
        if tools := variables.get("tools"):
            messages = self._with_instructions(messages, tools) if self.example else messages
            variables = (
                variables if self.takes_type_lists else {**variables, "tools": _with_single_types(tools)}
            )
        return {**variables, "messages": self.turns.arranged(messages)}

    def _with_instructions(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        how = f"You can use these tools:\n{listed}\n\nTo use one, write a call in this form:\n{self.example}"
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{how}"}, *rest]
        return [{"role": "system", "content": how}, *messages]

    def named(self, variables: Variables) -> Variables:
        """With the names and ids that it needs. Kimi's ids name the tool; Mistral's have nine characters."""
        if self.takes_functions:
            functions = json.dumps([tool["function"] for tool in variables.get("tools", ())], indent=4)
            variables = {"functions": functions, "datetime": time.strftime("%b %d %Y"), **variables}
        if not (self.takes_short_ids or _KIMI in self.source):
            return variables
        ids, numbers, messages = {}, count(), []
        for message in map(dict, variables["messages"]):
            if message.get("tool_calls"):
                message["tool_calls"] = list(map(dict, message["tool_calls"]))
            for call in message.get("tool_calls", ()):
                own = f"functions.{call['function']['name']}:{next(numbers)}"
                ids[call["id"]] = _short(call["id"]) if self.takes_short_ids else own
                call["id"] = ids[call["id"]]
            if old := message.get("tool_call_id"):
                message["tool_call_id"] = ids.get(old) or _short(old)
            messages.append(message)
        return {**variables, "messages": messages}

    def _reply(self, message: Message, is_open: bool) -> Message:
        text, thought = message.get("content", ""), message.get("reasoning_content", "")
        rest = {key: value for key, value in message.items() if key not in REASONING}
        if not (isinstance(text, str) and (thought or message.get("tool_calls"))):
            return self.native(message) if message.get("tool_calls") else message
        if message.get("tool_calls") and text and not self.mixes_text_and_calls:
            text, thought = "", f"{thought}\n\n{text}".strip()
        if thought and (inline := self.inline_reasoning):
            text, thought = (
                inline.think_start + thought + ("" if is_open and not text else inline.think_end) + text,
                "",
            )
        message = rest | {"content": text} | (dict.fromkeys(REASONING, thought) if thought else {})
        if not message.get("tool_calls"):
            return message
        if not self.spelled_as:
            return self.native(message)
        calls = [
            (call["function"]["name"], call["function"]["arguments"]) for call in message.pop("tool_calls")
        ]
        return message | {"content": text + self.spelled_as.write(calls)}

    def native(self, message: Message) -> Message:
        def written(function: Message) -> Message:
            text = json.dumps(function["arguments"], ensure_ascii=False)
            return {**function, "arguments": text} if self.takes_json_text else function

        calls = [{**call, "function": written(call["function"])} for call in message["tool_calls"]]
        return {**message, "content": message.get("content") or self.nothing, "tool_calls": calls}


def _with_single_types(value: Any) -> Any:
    """Only what the model is shown: the grammar has the schema as it was sent."""
    if isinstance(value, list):
        return list(map(_with_single_types, value))
    if not isinstance(value, dict):
        return value
    own = {key: _with_single_types(part) for key, part in value.items()}
    if isinstance(kinds := own.get("type"), list):
        own["type"] = next((kind for kind in kinds if kind != "null"), "string")
        own |= {"nullable": True} if "null" in kinds else {}
    return own


def _short(call_id: str) -> str:
    is_fit = len(call_id) == 9 and call_id.isalnum()
    return call_id if is_fit else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Several calls become as many messages, each followed by its result."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        following = (messages[later] for later in range(index, len(messages)))
        results = list(takewhile(lambda one: one["role"] == "tool", following))
        index += len(results)
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if own := next((one for one in results if one.get("tool_call_id") == call["id"]), None):
                results.remove(own)
                yield own
        yield from results
