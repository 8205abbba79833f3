"""Lets the callers of one model use its KV cache one after another, so that none evicts another's tokens.

A reply keeps its turn between tokens, but its reader may never come back, or be waiting for another reply. So
a turn lapses once it has been idle for longer than it has worked. A reply that was evicted computes ever
further ahead of its reader, which keeps evictions to the logarithm of its length.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from time import monotonic

from quantkit.forking import reset_in_child

_PATIENCE_SECONDS = 0.5
_AHEAD_FACTOR = 8


class _Turn:
    def __init__(self) -> None:
        self.thread = 0
        self.is_busy = False
        """Computing, or waiting to."""
        self.lapses_at = 0.0


class Turns:
    def __init__(self) -> None:
        self.reset()
        reset_in_child(self)

    def reset(self) -> None:
        self._lock = threading.RLock()  # Python may collect a reply, which then leaves, at any point
        self._moved = threading.Condition(self._lock)
        self._line: deque[_Turn] = deque()
        """The first has the cache."""

    @contextmanager
    def one(self) -> Iterator[None]:
        turn = _Turn()
        try:
            self._take(turn)
            yield
        finally:
            self._leave(turn)

    def stream(self, pieces: Iterator[str]) -> Iterator[str]:
        """The same pieces, and the same failure after them."""
        turn, ahead, is_over = _Turn(), 0, False
        try:
            while not is_over:
                count, ready, failure = 1, list[str](), None
                if self._take(turn):
                    count = ahead = ahead * _AHEAD_FACTOR or 1
                start = monotonic()
                try:
                    ready.extend(islice(pieces, count))
                except Exception as error:
                    failure = error
                turn.lapses_at += 2 * (monotonic() - start)
                turn.is_busy = False
                if is_over := len(ready) < count:
                    self._leave(turn)
                yield from ready
                if failure:
                    raise failure
        finally:
            self._leave(turn)

    def _take(self, turn: _Turn) -> bool:
        """Gives whether it had to join the line."""
        with self._lock:
            turn.thread, turn.is_busy = threading.get_ident(), True
            if turn in self._line:
                return False
            self._line.append(turn)
            self._wait(turn)
            turn.lapses_at = monotonic() + _PATIENCE_SECONDS
            return True

    def _wait(self, turn: _Turn) -> None:
        while (first := self._line[0]) is not turn:
            left = first.lapses_at - monotonic()
            if not first.is_busy and (left <= 0 or first.thread == turn.thread):
                self._leave(first)
            else:
                self._moved.wait(left if left > 0 else _PATIENCE_SECONDS)

    def _leave(self, turn: _Turn) -> None:
        with self._lock:
            if turn in self._line:
                self._line.remove(turn)
                self._moved.notify_all()
