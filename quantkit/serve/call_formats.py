"""The ways in which models write tool calls. Prompts, grammars and parsing all follow from this table."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

CALL_ID = "\0"
"""Stands for an id that the model makes up."""
CALL_ID_PATTERN = "[0-9A-Za-z]{9}"
PARAMETER_START, PARAMETER_END, PARAMETERS_END = "<parameter={}>\n", "\n</parameter>\n", "</function>"


@dataclass(frozen=True)
class CallFormat:
    """opener `first` NAME `middle` ARGUMENTS, then any more as `between` NAME `middle` ARGUMENTS, `last`."""

    openers: tuple[str, ...]
    """The first is the template's. With none, a call is known by the name of a tool."""
    first: str
    middle: str
    between: str | None
    """None if a reply has one call at most."""
    last: str
    tagged: bool = False
    """Arguments are parameters in tags, closed by PARAMETERS_END, and not JSON."""

    @property
    def opening(self) -> str:
        return "".join(self.openers[:1]) + self.first

    def triggers(self, names: Iterable[str]) -> Sequence[str]:
        """What ends the text of a reply."""
        return self.openers or [self.first + name + self.middle for name in names]

    def markers(self, spellings: Iterable[str]) -> list[str]:
        """Those that occur in it."""
        text = "".join([*self.openers, self.first, self.middle, self.between or "", self.last])
        return [spelling for spelling in spellings if spelling in text]

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        """JSON arguments only."""
        parts = [name + self.middle + json.dumps(arguments, ensure_ascii=False) for name, arguments in calls]
        return self.opening + (self.between or self.last + self.opening).join(parts) + self.last


def pattern(text: str) -> str:
    return re.escape(text).replace(CALL_ID, CALL_ID_PATTERN)


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
_TAG, _MISTRAL, _WITH_ID = "<tool_call>", "[TOOL_CALLS]", f', "id": "{CALL_ID}"}}'
_CALLS, _CALLS_END, _CALL, _CALL_END, _SEP = (
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)

FORMATS = {
    "Hermes": CallFormat(
        (_TAG,), "\n" + _NAME, _ARGUMENTS, f"}}\n</tool_call>\n{_TAG}\n{_NAME}", "}\n</tool_call>"
    ),
    "Qwen3-Coder": CallFormat(
        (_TAG,), "\n<function=", ">\n", f"\n</tool_call>\n{_TAG}\n<function=", "\n</tool_call>", tagged=True
    ),
    "Granite 3": CallFormat(("<|tool_call|>", _TAG), "[" + _NAME, _ARGUMENTS, "}, " + _NAME, "}]"),
    "Nemotron Nano 2": CallFormat(("<TOOLCALL>",), "[" + _NAME, _ARGUMENTS, "}, " + _NAME, "}]</TOOLCALL>"),
    "Llama 3": CallFormat((), _NAME, '", "parameters": ', None, "}"),
    "Mistral": CallFormat((_MISTRAL,), "[" + _NAME, _ARGUMENTS, f"{_WITH_ID}, {_NAME}", _WITH_ID + "]"),
    "Mistral Small 3.2": CallFormat((_MISTRAL,), "", f"[CALL_ID]{CALL_ID}[ARGS]", _MISTRAL, ""),
    "Devstral": CallFormat((_MISTRAL,), "", "[ARGS]", _MISTRAL, ""),
    "DeepSeek V3 and R1": CallFormat(
        (_CALLS,),
        f"{_CALL}function{_SEP}",
        "\n```json\n",
        f"\n```{_CALL_END}\n{_CALL}function{_SEP}",
        f"\n```{_CALL_END}{_CALLS_END}",
    ),
    "DeepSeek V3.1": CallFormat((_CALLS,), _CALL, _SEP, _CALL_END + _CALL, _CALL_END + _CALLS_END),
}
