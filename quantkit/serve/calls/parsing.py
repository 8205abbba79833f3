"""Splits a chat reply, as it arrives, into the deltas of OpenAI's stream: reasoning, content, tool calls."""

import secrets
import string
from typing import Any

import regex

from quantkit.serve.calls.arguments import ArgumentReader
from quantkit.serve.calls.form import Form, Position
from quantkit.serve.calls.formats import THINK_TAGS
from quantkit.serve.calls.reader import Reader, Step
from quantkit.serve.grammars.patterns import CLOSE, NAME, any_of, either, spaced

Delta = dict[str, Any]

_CONTENT, _REASONING = "content", "reasoning_content"
_MOST_HELD = 256  # of white space that a marker may yet follow
_NEVER = r"[^\s\S]"


class ReplyParser:
    """White space beside a marker belongs to neither side."""

    def __init__(self, form: Form, splits_reasoning: bool) -> None:
        self.marks = {token: mark for mark, token in form.markers.ids.items()}
        """What to feed for each control token that it reads."""
        self._form, self._splits, self._reader = form, splits_reasoning, Reader()
        self._deltas: list[Delta] = []
        self._key: str | None = _CONTENT
        """Where the text in hand goes if the reply ends here."""
        self._skips_space, self._count = False, 0
        self.is_reasoning = form.position == "reasoning"
        sections, known = form.sections, form.format
        first = triggers = ""
        if known:
            head, bare = either(known.head, *(known.name_last or ())[:1]), [known.head] * known.bare
            opened = [spaced(opener, known.start, head) for opener in known.openers]
            first, triggers = either(*opened, *bare), either(*known.openers, *bare)
            self._arguments = ArgumentReader(self._reader, form.markers, known.arguments)
            self._late_tail = self._pattern(call=known.name_last[1] if known.name_last else "")
            following = spaced(known.separator, head) if known.separator is not None else ""
            self._next = self._pattern(call=following and spaced(known.tail, following))
            self._next_after_tail = self._pattern(call=following if known.name_last else "")
            self._end = self._pattern(end=spaced(known.tail, known.end) if known.text_follows else "")
        has_channels = bool(sections.answer_start)
        # Functionary ends an answer with ">>>", which is ordinary text where no call can follow.
        ends = has_channels and ((known and form.is_free) or form.markers.has_token(sections.answer_end))
        self._first = self._pattern(call=first)
        # A model may have been tuned to reason, and its template left as it was.
        start, end = (sections.think_start, sections.think_end) if sections.think_start else THINK_TAGS[0]
        self._header = self._pattern(think=start, answer=sections.answer_start)
        self._think_end = self._pattern(end=end, call=form.call_in_reasoning)
        self._answer_end = self._pattern(
            end=sections.answer_end if ends else "",
            call=triggers if form.is_free and not has_channels else "",
        )
        self._steps = self._run()

    def _pattern(self, **patterns: str) -> regex.Pattern[str]:
        """Any of them, each as a group of that name. A name is never cut short."""
        name = f"(?P<name>{any_of(self._form.tools)})"
        groups = []
        for group, pattern in patterns.items():
            if own := self._form.markers.regex(pattern, name):
                is_open = pattern.rstrip(CLOSE).endswith(NAME) or (
                    group == "answer" and pattern[-1].isalnum()
                )
                groups.append(f"(?P<{group}>{own})" + (r"(?=[^\w.:/-])" if is_open else ""))
        return regex.compile(rf"\s{{0,{_MOST_HELD}}}(?:{'|'.join(groups)})" if groups else _NEVER)

    @property
    def may_be_in_marker(self) -> bool:
        return bool(self._reader.text.strip())

    def feed(self, text: str, *, is_last: bool = False) -> list[Delta]:
        self._reader.text += text
        next(self._steps)
        if is_last:
            self._say(self._reader.text.translate(dict.fromkeys(map(ord, self.marks.values()))))
        deltas, self._deltas = self._deltas, []
        return deltas

    def _run(self) -> Step[None]:
        form, reader, position = self._form, self._reader, self._form.position
        self._skips_space = position == "reasoning" and self._splits and not form.continues
        if position == "start":
            position = yield from self._section()
        while True:
            if position == "reasoning":
                self._key, self.is_reasoning = _REASONING if self._splits else _CONTENT, True
                found = yield from reader.until(self._think_end, self._say)
                self.is_reasoning = False
            elif form.format and not form.is_free and (yield from self._calls()):
                break
            else:
                found = yield from reader.until(self._answer_end, self._say)
            self._key = _CONTENT
            if form.format and found.lastgroup == "call":
                reader.text = found[0] + reader.text
                if (yield from self._calls()):
                    break
                self._say(found[0])
                reader.text = reader.text[len(found[0]) :]
                continue
            self._pass_marker(found[0], is_of_reasoning=position == "reasoning")
            position = (yield from self._section()) if form.sections.answer_start else "answer"
        yield from reader.until(regex.compile(_NEVER), self._say)

    def _section(self) -> Step[Position]:
        """Reads what begins one."""
        form = self._form
        if found := (yield from self._reader.take(self._header)):
            self._pass_marker(found[0], is_of_reasoning=found.lastgroup == "think")
            return "reasoning" if found.lastgroup == "think" else "answer"
        if form.format and form.sections.answer_start:
            yield from self._calls()
        return "answer"

    def _pass_marker(self, text: str, is_of_reasoning: bool) -> None:
        self._skips_space = self._splits or not is_of_reasoning
        if not self._skips_space:
            self._say(self._form.markers.spelled(text))

    def _calls(self) -> Step[bool]:
        """Whether there were any."""
        reader = self._reader
        if not (head := (yield from reader.take(self._first))):
            return False
        self._key = None
        while head:
            if name := head["name"]:
                self._begin_call(name)
                yield from self._arguments.read(self._form.tools[name], self._add_arguments)
                head = yield from reader.take(self._next)
                continue
            pieces: list[str] = []
            yield from self._arguments.read(None, pieces.append)
            if tail := (yield from reader.take(self._late_tail)):
                self._begin_call(tail["name"])
                self._add_arguments("".join(pieces))
            head = yield from reader.take(self._next_after_tail)
        if (yield from reader.take(self._end)):
            self._key, self._skips_space = _CONTENT, True
        return True

    def _say(self, text: str) -> None:
        text = self._form.markers.shown(text)
        if self._key and (text := text.lstrip() if self._skips_space else text):
            self._deltas.append({self._key: text})
            self._skips_space = False

    def _begin_call(self, name: str) -> None:
        # Mistral's templates take only ids of this form.
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        call = {
            "index": self._count,
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": ""},
        }
        self._deltas.append({"tool_calls": [call]})
        self._count += 1

    def _add_arguments(self, text: str) -> None:
        if self._deltas and "tool_calls" in self._deltas[-1]:
            self._deltas[-1]["tool_calls"][0]["function"]["arguments"] += text
        else:
            self._deltas.append({"tool_calls": [{"index": self._count - 1, "function": {"arguments": text}}]})
