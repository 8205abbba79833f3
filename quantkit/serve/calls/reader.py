"""Reads a text that is still growing. Each step is a generator, which yields when it needs more."""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from regex import Match, Pattern

_Result = TypeVar("_Result")
Step: TypeAlias = Generator[None, None, _Result]


class Reader:
    def __init__(self) -> None:
        self.text = ""
        """What has come and is not yet taken. It is kept short, so a token costs the same in any reply."""

    def take(self, pattern: Pattern[str]) -> Step[Match[str] | None]:
        """None as soon as the text cannot begin with it."""
        while (match := pattern.match(self.text, partial=True)) and match.partial:
            yield
        if match:
            self.text = self.text[match.end() :]
        return match

    def until(self, pattern: Pattern[str], sink: Callable[[str], object]) -> Step[Match[str]]:
        """Takes it too. What comes before goes to `sink`, as soon as it cannot be the start of a match."""
        while True:
            match = pattern.search(self.text, partial=True)
            if start := match.start() if match else len(self.text):
                sink(self.text[:start])
            if match and not match.partial:
                self.text = self.text[match.end() :]
                return match
            self.text = self.text[start:]
            yield
