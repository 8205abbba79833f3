"""Ends a reply's text at a stop string."""

from collections.abc import Sequence

from quantkit.serve.parsing import ReplyParser
from quantkit.serve.scanning import cut


class Stops:
    """With a `parser` of its own, none that starts inside a tool call counts: half a call is of no use."""

    def __init__(self, strings: Sequence[str], parser: ReplyParser | None) -> None:
        self._strings, self._parser = strings, parser if strings else None
        self.held = ""
        """The end of the text, which may yet turn out to be a stop string."""

    def push(self, text: str, *, is_last: bool) -> tuple[str, bool]:
        """Give the text that is now certain, and whether a stop string follows it."""
        pending = self.held + text
        plain, is_calling = len(pending), False
        if self._parser:
            self._parser.feed(text)
            is_calling = self._parser.is_calling
            if is_calling or not is_last:
                plain = max(plain - self._parser.call_length, 0)
        before, stop, _ = cut(pending, self._strings)
        if stop is not None and len(before) < plain:
            return before, True
        end = len(pending) if is_last or (is_calling and len(before) >= plain) else len(before)
        self.held = pending[end:]
        return pending[:end], False
