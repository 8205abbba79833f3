"""Splits a chat reply, as it arrives, into the deltas of OpenAI's stream: reasoning, content, tool calls."""

import json
import re
import secrets
import string
from collections.abc import Callable, Sequence
from typing import Any

from quantkit.serve.call_formats import PARAMETER_END, PARAMETER_START, PARAMETERS_END, pattern
from quantkit.serve.grammar import THINK, THINK_END, Form
from quantkit.serve.scanning import cut

Delta = dict[str, Any]

_PARAMETER = re.compile(PARAMETER_START.format("(.*?)") + f"(.*?){PARAMETER_END}", re.DOTALL)


class ReplyParser:
    """Each state takes what it can of the text in hand, and says whether another state may go on."""

    def __init__(self, form: Form, splits_reasoning: bool) -> None:
        self._form, self._text = form, ""
        self._deltas: list[Delta] = []
        self._splits_reasoning = splits_reasoning
        self._state: Callable[[], bool] = self._content
        if splits_reasoning or form.reasoning != "none":
            self._state = self._reasoning if form.reasoning == "begun" else self._start
        self._skips_space = splits_reasoning and form.reasoning == "begun"
        self._triggers = form.format.triggers(form.tools) if form.format and form.tools else ()
        self._trigger = self._name = ""
        self._json = _JsonEnd()
        self.calls = self._call_length = 0

    @property
    def is_calling(self) -> bool:
        """After the start of a call, only calls follow."""
        return self._call_length > 0

    @property
    def call_length(self) -> int:
        """So many of the last characters belong to calls, or may yet."""
        return self._call_length or len(self._text.lstrip())

    def feed(self, text: str, *, is_last: bool = False) -> list[Delta]:
        self._text += text
        if self.is_calling:
            self._call_length += len(text)
        while self._state():
            pass
        if is_last and not self.calls and (rest := self._trigger + self._text):
            is_apart = self._splits_reasoning and self._state == self._reasoning
            self._deltas.append({"reasoning_content" if is_apart else "content": rest})
        deltas, self._deltas = self._deltas, []
        return deltas

    def _start(self) -> bool:
        begun = self._text.lstrip()
        if begun.startswith(THINK):
            self._state = self._reasoning
            if self._splits_reasoning:
                self._text, self._skips_space = begun.removeprefix(THINK), True
        elif not THINK.startswith(begun):
            self._state = self._content
        return self._state != self._start

    def _reasoning(self) -> bool:
        if self._splits_reasoning:
            ended = self._pass_on("reasoning_content", [THINK_END])
        else:  # it is content, but what looks like a call in it is none
            text, ended, self._text = cut(self._text, [THINK_END])
            if shown := text + (ended or ""):
                self._deltas.append({"content": shown})
        if ended:
            self._state, self._skips_space = self._content, self._splits_reasoning
        return bool(ended)

    def _content(self) -> bool:
        if trigger := self._pass_on("content", self._triggers):
            assert self._form.format
            self._call_length = len(trigger) + len(self._text)
            if self._form.format.openers:
                self._trigger = trigger
            else:
                self._text = trigger + self._text
            self._state = self._head
        return bool(trigger)

    def _pass_on(self, key: str, markers: Sequence[str]) -> str | None:
        """Up to a marker, which it gives. White space beside a marker belongs to neither side."""
        text, marker, self._text = cut(self._text.lstrip() if self._skips_space else self._text, markers)
        shown = text.rstrip() if markers else text
        if not marker:
            self._text = text[len(shown) :] + self._text
        if shown:
            self._deltas.append({key: shown})
            self._skips_space = False
        return marker

    def _head(self) -> bool:
        known = self._form.format
        assert known
        before = known.between if self.calls else known.first
        names = "|".join(map(re.escape, self._form.tools))
        head = before is not None and re.match(
            f"{pattern(before)}({names}){pattern(known.middle)}", self._text
        )
        if not head:
            return False
        self._name, self._text, self.calls = head[1], self._text[head.end() :], self.calls + 1
        self._state = self._parameters if known.tagged else self._arguments
        # Mistral's templates take only ids of this form.
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self._add_to_call(id=call_id, type="function", function={"name": self._name, "arguments": ""})
        return True

    def _arguments(self) -> bool:
        end = self._json.find(self._text)
        if part := self._text[:end]:
            self._add_to_call(function={"arguments": part})
        self._text = self._text[len(part) :]
        if end is not None:
            self._state = self._head
        return end is not None

    def _parameters(self) -> bool:
        schema, arguments, done = self._form.tools[self._name], {}, 0
        while PARAMETERS_END in self._text and (parameter := _PARAMETER.match(self._text, done)):
            (name, value), done = parameter.groups(), parameter.end()
            # The grammar has made any other value JSON, and decoding it would round its numbers.
            arguments[name] = _quoted(value) if schema.takes_text(name) else value
        if not self._text.startswith(PARAMETERS_END, done):
            return False
        members = ", ".join(f"{_quoted(name)}: {value}" for name, value in arguments.items())
        self._add_to_call(function={"arguments": f"{{{members}}}"})
        self._text, self._state = self._text[done + len(PARAMETERS_END) :], self._head
        return True

    def _add_to_call(self, **fields: Any) -> None:
        self._deltas.append({"tool_calls": [{"index": self.calls - 1, **fields}]})


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _JsonEnd:
    """Follows valid JSON objects through the pieces of their text."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._escaped = 0, False, False

    def find(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._in_string, self._escaped = character != '"', character == "\\"
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return index + 1
        return None


def joined(deltas: Sequence[Delta]) -> dict[str, Any]:
    """The message that a stream adds up to."""
    calls: list[dict[str, Any]] = []
    for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
        if "id" in part:
            calls.append({"id": part["id"], "type": part["type"], "function": dict(part["function"])})
        else:
            calls[-1]["function"]["arguments"] += part["function"]["arguments"]
    content, reasoning = ("".join(d.get(key, "") for d in deltas) for key in ("content", "reasoning_content"))
    optional = {
        key: value for key, value in (("reasoning_content", reasoning), ("tool_calls", calls)) if value
    }
    return {"role": "assistant", "content": None if calls and not content else content, **optional}
