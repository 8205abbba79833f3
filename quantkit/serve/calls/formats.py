"""The ways in which models write reasoning and tool calls. Every text here is a pattern."""

import json
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import Any

from quantkit.serve.grammars.json_rules import JSON, Notation
from quantkit.serve.grammars.patterns import ID, NAME, either, optional, spaced

TAG = re.compile(r"<[^<>\1]+>|\[/?[A-Z][A-Z_ ]+\]")
KEYWORDS = Notation(python=True, keywords=True)
THINK_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class Sections:
    """What divides a reply."""

    think_start: str = ""
    think_end: str = ""
    answer_start: str = ""
    """If there is one, the reply is made of channels: each section begins with a header, calls too."""
    answer_end: str = ""


@dataclass(frozen=True)
class Tags:
    """Each argument is a key, its value, and `end`. A string stands as it is, anything else in `notation`."""

    text_key: str
    value_key: str
    end: str
    wrapper: tuple[str, str]
    """Exact text that may stand around a string, such as newlines."""
    notation: Notation


@dataclass(frozen=True)
class CallFormat:
    """An opener, `start`, calls with `separator` between, `end`. A call is `head`, arguments, `tail`."""

    openers: tuple[str, ...]
    start: str
    head: str
    arguments: Notation | Tags
    tail: str
    separator: str | None
    """None if a reply has one call at most."""
    end: str
    text_follows: bool = False
    bare: bool = False
    """A head that names a tool begins the calls even with no opener."""
    name_last: tuple[str, str] | None = None
    """A head and a tail for arguments that come before the name."""

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        """For the formats of `presumed`."""
        texts = [self.head.replace(NAME, name) + self._written(own) + self.tail for name, own in calls]
        return self.openers[0] + self.start + (self.separator or "").join(texts) + self.end

    def _written(self, arguments: dict[str, Any]) -> str:
        if self.arguments == JSON:
            return json.dumps(arguments, ensure_ascii=False)
        values = {
            key: json.dumps(own, ensure_ascii=False) if isinstance(own, str) else own
            for key, own in arguments.items()
        }
        return f"({', '.join(f'{key}={value}' for key, value in values.items())})"


_HEAD = f'{{"name": "{NAME}", "arguments": '
HERMES = CallFormat(("<tool_call>",), "\n", _HEAD, JSON, "}\n</tool_call>", "\n<tool_call>\n", "")
_GRANITE = CallFormat(("<|tool_call|>", "<tool_call>"), "[", _HEAD, JSON, "}", ", ", "]")
_PHI = CallFormat(("<|tool_call|>",), "[", _HEAD, JSON, "}", ", ", "]<|/tool_call|>")
_LFM = CallFormat(
    ("<|tool_call_start|>",), "[", NAME, KEYWORDS, "", ", ", "]<|tool_call_end|>", text_follows=True
)


def presumed(listing: str, vocabulary: Container[str]) -> CallFormat | None:
    """For a template that writes no calls: by what it says of tools, or by the model's tokens."""
    if named := [known for known in (_GRANITE, HERMES) if known.openers[0] in listing]:
        return named[0]
    return next((known for known in (_LFM, _PHI) if known.end[1:] in vocabulary), None)


_ENVELOPE = re.compile(rf'\{{\s*"name":\s*"{NAME}",\s*"(arguments|parameters)":\s*')
_ID_FIELD = re.compile(rf',\s*"id":\s*"{ID}"|\[CALL_ID\]{ID}')
_PYTHON_TAG = "<|python_tag|>"
_CHANNEL, _MESSAGE = "<|channel|>", "<|message|>"
_CONTENT_TYPE = optional(spaced(optional("<|constrain|>"), either("json", "JSON", "code")))


def with_variants(known: CallFormat, vocabulary: Container[str]) -> CallFormat:
    """Also the ways in which models write a call though their templates never do."""
    head, tail = (_ID_FIELD.sub(lambda field: optional(field[0]), text) for text in (known.head, known.tail))
    known = replace(known, head=head, tail=tail, bare=not known.openers)
    if _CHANNEL in head and _MESSAGE in head:
        channel, to = _CHANNEL + either("commentary", "analysis"), f"to=functions.{NAME}"
        return replace(
            known, head=spaced(either(spaced(to, channel), spaced(channel, to)), _CONTENT_TYPE, _MESSAGE)
        )
    if _ENVELOPE.fullmatch(head):
        kind, name = optional('"type": "function",'), f'"name": "{NAME}"'
        key = spaced(either('"arguments"', '"parameters"'), ":")
        known = replace(known, head=spaced("{", kind, name, ",", kind, key))
        if known.openers:
            return replace(known, name_last=(spaced("{", key), spaced(",", name, tail)))
        openers = (_PYTHON_TAG,) if _PYTHON_TAG in vocabulary else ()
        return replace(known, openers=openers, separator=known.separator or optional(either(";", ",")))
    if known.openers and head.startswith(
        "<"
    ):  # the head has a tag of its own, so the outer ones get left out
        outer = "</" + known.openers[0][1:]
        separator = known.separator and optional(known.separator)
        tail = spaced(tail.removesuffix(outer), optional(outer)) if tail.endswith(outer) else tail
        return replace(
            known, tail=tail, separator=separator, end=known.end and optional(known.end), bare=True
        )
    return known


def with_other_headers(sections: Sections) -> Sections:
    """A remark before a call is part of the answer, too."""
    if sections.answer_start == f"{_CHANNEL}final{_MESSAGE}":
        header = spaced(_CHANNEL + either("final", "commentary"), _CONTENT_TYPE, _MESSAGE)
    elif sections.answer_start == f"to=user{_MESSAGE}":
        header = either("to=user", "to=commentary", "") + _MESSAGE
    else:
        return sections
    return replace(sections, answer_start=header)
