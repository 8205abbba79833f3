"""Learns how a model writes reasoning and calls, from how its template writes some samples."""

import json
import re
import time
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from quantkit.errors import TemplateError
from quantkit.serve.calls.form import Form
from quantkit.serve.calls.formats import KEYWORDS, TAG, THINK_TAGS, CallFormat, Sections, Tags
from quantkit.serve.calls.parsing import ReplyParser
from quantkit.serve.grammars.json_rules import JSON, Notation
from quantkit.serve.grammars.patterns import ID, INDEX, NAME
from quantkit.serve.grammars.schemas import Schema
from quantkit.text.chat import Variables

Message = dict[str, Any]

TEXT, THOUGHT, PURPOSE, RESULT = "probe_text", "probe_thought", "probe_purpose", "probe_result"
NAMES = ("probe_first", "probe_second")
REASONING: Message = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), THOUGHT)
QUESTION = {"role": "user", "content": "probe_question"}
_IDS = ("probeid01", "probeid02")
# In the order of the alphabet, as some templates sort them.
_ARGUMENTS = {
    **{"probe_a": "probe_plain", "probe_b": "probe_hard<\nprobe_end", "probe_c": 4711},
    **{"probe_d": None, "probe_e": [{"k": True}], "probe_f": "probe_last"},
}
_CALLS = [(name, _ARGUMENTS) for name in NAMES]
EXAMPLE = [("TOOL_NAME", {"PARAMETER": "VALUE"}), ("OTHER_TOOL_NAME", {"PARAMETER": "VALUE"})]
_KINDS = ("string", "string", "integer", "null", "array", "string")
_SCHEMA = {"properties": {key: {"type": kind} for key, kind in zip(_ARGUMENTS, _KINDS, strict=True)}}
_PLACES = re.compile(
    "(?P<before>.*?)probe_a(?P<key>.*?)probe_plain(?P<between>.*?)probe_b(?P<hard_key>.*?)probe_hard.*?probe_end"
    "(?P<hard_end>.*?)probe_c(?P<number_key>.*?)4711(?P<values>.*?)probe_last(?P<after>.*)",
    re.DOTALL,
)
_WORD = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_SLOW_SECONDS = 2


class Findings(NamedTuple):
    sections: Sections
    writes_calls: bool = False
    format: CallFormat | None = None
    example: str = ""
    """EXAMPLE in that format."""


def asking(count: int = 1, calls: Sequence[tuple[str, Any]] = _CALLS, **fields: Any) -> Message:
    listed = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, (name, arguments) in zip(_IDS[:count], calls, strict=False)
    ]
    return {"role": "assistant", "tool_calls": listed, **fields}


def tools(kind: str | list[str] = "string") -> list[Message]:
    listed = {
        "type": "object",
        "properties": {"probe_a": {"type": kind, "description": "A"}},
        "required": ["probe_a"],
    }
    functions = ({"name": name, "description": PURPOSE, "parameters": listed} for name in NAMES)
    return [{"type": "function", "function": function} for function in functions]


def result(call_id: str = _IDS[0]) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "name": NAMES[0], "content": RESULT}


class Probe:
    """`fill` renders, with or without the generation prompt. `stops` are spellings that end a reply."""

    def __init__(self, fill: Callable[[Variables, bool], str], stops: Collection[str]) -> None:
        self._fill, self._stops, self._hangs = fill, stops, False

    def whole(self, *later: Message, opens_reply: bool = True, **variables: Any) -> str:
        """After a question. Empty if the template fails."""
        usual = {"messages": [QUESTION, *later], "tools": tools()}
        started = time.monotonic()
        try:
            return "" if self._hangs else self._fill(usual | variables, opens_reply)
        except TemplateError:
            self._hangs = time.monotonic() - started > _SLOW_SECONDS
            return ""

    def turn(self, *messages: Message, opens_reply: bool = False) -> str:
        """What follows the question."""
        return self.whole(*messages, opens_reply=opens_reply).rpartition(QUESTION["content"])[2]

    def to_stop(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self._stops if stop in text), default=len(text))]

    def thinking(self, source: str, with_call: Message) -> tuple[str, str]:
        """What starts and ends reasoning. Some templates keep it only beside a call."""
        prompt = self.turn(opens_reply=True)
        for message in ({"role": "assistant", "content": TEXT, **REASONING}, with_call):
            before, found, after = self.turn(message).partition(THOUGHT)
            if not found or not (end := TAG.match(after := after.lstrip())):
                continue
            if known := [pair for pair in THINK_TAGS if pair[1] == end[0]]:
                return known[0]
            common = _common_start(before, prompt)
            # The start is in the reply, or only in the prompt, or in both.
            last_tag = [tag for tag in TAG.findall(common)[-1:] if common.rstrip().endswith(tag)]
            starts = (before[len(common) :], prompt[len(common) :], *last_tag)
            if start := next((one.strip() for one in starts if one.strip() not in ("", end[0])), ""):
                header = prompt.removeprefix(self.turn())  # each channel repeats it
                return start, end[0] + (header.rstrip() if after.startswith(header, end.end()) else "")
        return next((pair for pair in THINK_TAGS if pair[0] in source or pair[1] in source), ("", ""))

    def formats(self, thinking: tuple[str, str], native: Callable[[Message], Message]) -> Findings:
        """`native` puts a message with calls as the template takes it."""

        def turn(*messages: Message, opens_reply: bool = False) -> str:
            text = self.turn(*messages, opens_reply=opens_reply)
            if not thinking[0]:
                return text
            start, end = map(re.escape, thinking)
            return re.sub(
                rf"{start}(\s*{end})?" + (f"|{end}" if TAG.fullmatch(thinking[1]) else ""), "", text
            )

        header, _, ending = turn({"role": "assistant", "content": TEXT}).partition(TEXT)
        base, ending = header.rstrip(), self.to_stop(ending).strip()
        count = 2 if NAMES[1] in turn(native(asking(2))) else 1
        if not re.search(f"{NAMES[0]}|probe_plain", calls := turn(native(asking(count)))):
            return Findings(Sections(*thinking, "", ending))
        if not calls.startswith(base):  # only channels give calls another header than an answer
            base = _common_start(header, turn(opens_reply=True)).rstrip()
        answer_start = header[len(base) :].strip()

        def written(text: str, last: str) -> str:
            place = max(text.rfind(last), len(base))
            return (text[len(base) : place] + self.to_stop(text[place:])).strip().removesuffix(ending)

        sample = written(calls, "probe_last") if calls.startswith(base) else ""
        known = (_format_of(sample, False) if answer_start else None) or _format_of(sample, True)
        example = written(turn(native(asking(count, EXAMPLE))), "VALUE")
        if answer_start:
            ending = thinking[1] if thinking[1].startswith(ending) else ending
            ending = ending or (known and known.separator) or ""
        return Findings(Sections(*thinking, answer_start, ending), True, known, example)


def _common_start(one: str, other: str) -> str:
    """In whole tags and words."""
    pairs = zip(_WORD.findall(one), _WORD.findall(other), strict=False)
    return "".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _format_of(sample: str, has_opener: bool) -> CallFormat | None:
    """None unless the parser then reads the sample's calls back."""
    text = re.sub("|".join(_IDS), ID, re.sub("|".join(NAMES), NAME, sample))
    text = re.sub(r'(?<=[:"])[012](?![\w.])', INDEX, text)
    if not (places := _PLACES.match(text)) or not (found := _arguments_of(places)):
        return None
    arguments, opening, closing = found
    before, after = (
        re.sub(rf"{opening}\s*$", "", places["before"]),
        re.sub(f"^{closing}", "", places["after"]),
    )
    tag = (TAG.match(before) or re.match(r"\w+\[", before)) if has_opener else None
    opener = tag[0] if tag else ""
    rest = before.removeprefix(opener).strip()
    ahead = rest.partition(NAME)[0]
    cut = ahead.rfind("{") if "{" in ahead else int(ahead == "[")
    start, head = rest[:cut].strip(), rest[cut:]
    tail, separator, end = after.strip(), None, ""
    if second := _PLACES.match(after):
        between = re.sub(rf"{opening}\s*$", "", second["before"]).strip().removesuffix(head)
        last = re.sub(f"^{closing}", "", second["after"]).strip()
        tail = _common_start(between, last)
        tail, separator, end = tail.strip(), between[len(tail) :].strip(), last[len(tail) :].strip()
    if NAME not in head or (start and not opener):
        return None
    known = CallFormat(
        (opener,) if opener else (), start, head, arguments, tail, separator, end, bare=not opener
    )
    return known if _is_read_back(known, sample, NAMES[: 2 if second else 1]) else None


def _arguments_of(places: re.Match[str]) -> tuple[Notation | Tags, str, str] | None:
    """Their kind, and regexes for their own text before the first key and after the last value."""
    before, key = places["before"], places["key"]
    if re.fullmatch(r'":\s*"', key):
        return JSON, r'\{\s*"', r'"\s*\}'
    if before.endswith("(") and key in ('="', "='"):
        return KEYWORDS, r"\(", r".\)"
    if before.endswith("{") and key.startswith(":") and TAG.fullmatch(key[1:]):
        return Notation(python=True, quote=key[1:]), r"\{", re.escape(key[1:] + "}")
    if not (end := TAG.match(between := places["between"].strip())):
        return None
    opening, key = between[end.end() :].strip(), key.rstrip()
    wrapper = places["hard_key"].removeprefix(key), places["hard_end"].partition(end[0])[0]
    notation = Notation(python="None" in places["values"] or "True" in places["values"])
    tags = Tags(
        opening + NAME + key, opening + NAME + places["number_key"].rstrip(), end[0], wrapper, notation
    )
    return tags, re.escape(opening), rf"\s*{re.escape(end[0])}"


def _is_read_back(known: CallFormat, sample: str, names: tuple[str, ...]) -> bool:
    form = Form(format=known, tools=dict.fromkeys(NAMES, Schema(_SCHEMA)), must_call=True)
    calls = [
        call["function"]
        for delta in ReplyParser(form, True).feed(sample)
        for call in delta.get("tool_calls", ())
    ]
    return calls == [{"name": name, "arguments": json.dumps(_ARGUMENTS)} for name in names]
