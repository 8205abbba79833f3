"""Finds out what a chat template does with tools, by trying it, and makes up for what it leaves out."""

import json
import re
from contextlib import suppress
from itertools import product
from typing import Any

from quantkit.errors import TemplateError
from quantkit.serve.call_formats import FORMATS, PARAMETER_START, CallFormat, pattern
from quantkit.text.chat import ChatTemplate, Variables

_Message = dict[str, Any]

_ID, _NAME, _KEY, _PURPOSE, _RESULT = "probe1234", "probe_name", "probe_key", "probe_purpose", "probe_result"
_SCHEMA = {"type": "object", "properties": {_KEY: {"type": "string", "description": "A"}}, "required": [_KEY]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": _PURPOSE, "parameters": _SCHEMA}}]
_QUESTION: _Message = {"role": "user", "content": "Hi"}
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {_KEY: "A"}}}
_ANSWER: _Message = {"role": "tool", "tool_call_id": _ID, "name": _NAME, "content": _RESULT}


class ToolSupport:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        listing = self._try([_QUESTION])
        self._lists_tools, self._writes_calls, self._shows_results = _PURPOSE in listing, False, False
        self.format: CallFormat | None = None
        """None if the template has one that we lack."""
        # Templates differ in what they take for no content, and in whether they encode arguments themselves.
        for self._nothing, self._takes_json_text in product((None, ""), (False, True)):
            asking = self._native({"role": "assistant", "tool_calls": [_CALL]})
            text = self._try([_QUESTION, asking, _ANSWER])
            self._writes_calls |= _NAME in text
            if text.count("None") <= listing.count("None") and (found := _format_in(text)):
                self.format, self._shows_results = found, _RESULT in text
                return
        if not self._writes_calls and self._lists_tools:  # its instructions may name the opener
            self.format = next((f for f in FORMATS.values() if f.openers and f.openers[0] in listing), None)
            self._shows_results = _RESULT in text
        elif not self._writes_calls:
            self.format = FORMATS["Hermes"]

    def _try(self, messages: list[_Message]) -> str:
        with suppress(TemplateError):
            return self._template.fill({"messages": messages, "tools": _TOOLS}, True)
        return ""

    def adapt(self, variables: Variables) -> Variables:
        messages: list[_Message] = []
        previous = None
        for message in variables["messages"]:
            if message.get("tool_calls"):
                messages.append(self._native(message) if self._writes_calls else self._spelled_out(message))
            elif message["role"] != "tool" or self._shows_results:
                messages.append(message)
            else:
                result = f"<tool_response>\n{message['content']}\n</tool_response>"
                earlier = messages.pop()["content"] + "\n" if previous == "tool" else ""
                messages.append({"role": "user", "content": earlier + result})
            previous = message["role"]
        if variables.get("tools") and not self._lists_tools:
            own = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
            messages.insert(0, {"role": "system", "content": own + self._instructions(variables["tools"])})
        return {**variables, "messages": messages}

    def _native(self, message: _Message) -> _Message:
        def written(function: dict[str, Any]) -> dict[str, Any]:
            text = json.dumps(function["arguments"], ensure_ascii=False)
            return {**function, "arguments": text} if self._takes_json_text else function

        calls = [{**call, "function": written(call["function"])} for call in message["tool_calls"]]
        return {**message, "content": message.get("content") or self._nothing, "tool_calls": calls}

    def _spelled_out(self, message: _Message) -> _Message:
        assert self.format
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        return {"role": message["role"], "content": message.get("content", "") + self.format.write(calls)}

    def _instructions(self, tools: list[Any]) -> str:
        assert self.format
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.format.write([("TOOL_NAME", {"PARAMETER": "VALUE"})])
        return f"You can use these tools:\n{listed}\n\nTo use one, write a call in this form:\n{example}"


def _format_in(text: str) -> CallFormat | None:
    for known in FORMATS.values():
        arguments = PARAMETER_START.format(_KEY) if known.tagged else f'{{"{_KEY}"'
        if re.search(pattern(known.opening + _NAME + known.middle + arguments), text):
            return known
    return None
