"""Ends a reply's text early. Reasoning and tool calls are never cut."""

import time
from collections.abc import Iterable, Sequence

from quantkit.serve.parts import Part
from quantkit.serve.scanning import cut


class Stops:
    """At a stop string. `hidden` are control tokens that were spelled out only so that one could match."""

    def __init__(self, strings: Sequence[str], hidden: Sequence[str] = ()) -> None:
        self._strings, self._hidden = strings, hidden
        self.unsent = ""
        """The end of the text, which may yet turn out to be a stop string, or has."""
        self.found: str | None = None
        self._trims = False
        """An answer that follows reasoning has no white space before it, and so none before its stop."""

    def passed(self, parts: Iterable[Part], *, is_last: bool) -> list[Part]:
        passed: list[Part] = []
        for part in parts:
            if part.kind != "text":
                self._trims = True
                passed += [*self._release(len(self.unsent)), part]
                continue
            self.unsent += part.text
            before, self.found, _ = cut(self.unsent, self._strings)
            passed += self._release(len(before.rstrip() if self._trims else before))
            if self.found:
                return passed
        return passed + self._release(len(self.unsent)) if is_last else passed

    def _release(self, length: int) -> list[Part]:
        text, self.unsent = self.unsent[:length], self.unsent[length:]
        for spelling in self._hidden:
            text = text.replace(spelling, "")
        return [Part("text", text)] if text else []


class LineLimits:
    """For code completion: at a line that is indented too little, or at a line's end once time is up."""

    def __init__(self, indent: int, seconds: float) -> None:
        self._indent, self._seconds, self._started_at = indent, seconds, 0.0
        self._blanks: int | None = None
        """At the start of this line. None on the first line, and past a line's indentation."""

    def ending(self, text: str) -> str | None:
        """What is left of the text, if the reply ends in it."""
        self._started_at = self._started_at or time.perf_counter()
        for index, character in enumerate(text):
            if self._blanks is not None and character in " \t":
                self._blanks += 1
            elif self._blanks is not None and self._blanks < self._indent:
                return text[:index]
            else:
                self._blanks = 0 if character == "\n" else None
        is_late = "\n" in text and 0 < self._seconds < time.perf_counter() - self._started_at
        return text if is_late else None
