"""A user's regular expression for tensor names, with a bound on the time and memory that it can take.

`re` cannot be stopped once it backtracks without end, so the matching is done by `regex`, which can.
"""

import re
import time
import warnings

from quantkit.errors import ArgumentError

MAX_CPU_SECONDS = 2.0
"""For all names together."""
_MAX_WRITTEN_OUT = 1 << 18
_REPEAT = re.compile(r"\\.|(?P<group>[)\s])?(?:\{(?P<least>[0-9]*)(?:,[0-9]*)?\}|(?P<sign>[+{]))", re.S)


class NamePattern:
    """Ignores letter case. `origin` is how the user would know it, and starts each message."""

    def __init__(self, pattern: str, origin: str) -> None:
        import regex

        self.pattern, self._origin = pattern, origin
        self._verdicts: dict[str, bool] = {}
        self._seconds_left = MAX_CPU_SECONDS
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about [[:digit:]], which `regex` reads as llama.cpp does
                re.compile(pattern)  # keeps out the extensions of `regex`, such as recursion
            size = _written_out(pattern)
            compiled = regex.compile(pattern, regex.IGNORECASE) if size <= _MAX_WRITTEN_OUT else None
        except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
            raise ArgumentError(f"{origin} is not a regular expression: {error}. Correct it.") from error
        if compiled is None:
            raise ArgumentError(f"{origin} is too long, or repeats too much, to be compiled. Simplify it.")
        self._compiled = compiled

    def search(self, name: str) -> bool:
        if name not in self._verdicts:
            start = time.process_time()
            try:
                if self._seconds_left <= 0:
                    raise TimeoutError
                self._verdicts[name] = self._compiled.search(name, timeout=self._seconds_left) is not None
            except TimeoutError:
                raise ArgumentError(
                    f"{self._origin} takes more than {MAX_CPU_SECONDS:g} seconds to match. "
                    "Write it without a repeat inside a repeat, such as (.*)*."
                ) from None
            self._seconds_left -= time.process_time() - start
        return self._verdicts[name]


def _written_out(pattern: str) -> int:
    """At most how long it is once the compiler has copied each part as often as it must match."""
    of_groups, of_characters = 1, 1
    for repeat in _REPEAT.finditer(pattern):
        if repeat["sign"] == "{":
            raise ValueError(f"the {{ at position {repeat.end() - 1} starts no count such as {{1,2}}")
        copies = 2 if repeat["sign"] else int(repeat["least"] or 0) + 1
        if repeat["group"]:
            of_groups = min(of_groups * copies, _MAX_WRITTEN_OUT)
        else:
            of_characters = max(of_characters, copies)
    return len(pattern) * of_groups * of_characters
