"""What steps cost on this machine, and an account of what drafting has gained and lost."""

from bisect import bisect_left
from collections import deque
from statistics import median_low

_SAMPLES = 5
_TICK = 1e-9  # a coarse clock may see no time pass
_LIFETIME = 512  # steps. Costs move with the context's length, and with the machine's load
_ROW_SHARE = 0.12  # of a step: what a further row is taken to cost until it is measured
_ALLOWANCE = 0.01
_MOST_CREDIT, _MOST_DEBT = 4, 1  # in plain steps


class Costs:
    """Seconds by the rows of a step. Sizes that have not been seen lately lie on the line between others."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._seen_at: dict[int, int] = {}
        self._steps = 0
        self._curve: tuple[list[int], list[float]] | None = None

    def add(self, rows: int, seconds: float) -> None:
        self._steps += 1
        self._samples.setdefault(rows, deque(maxlen=_SAMPLES)).append(max(seconds, _TICK))
        self._seen_at.pop(rows, None)
        self._seen_at[rows], self._curve = self._steps, None
        if self._seen_at[oldest := next(iter(self._seen_at))] < self._steps - _LIFETIME:
            del self._seen_at[oldest], self._samples[oldest]

    @property
    def is_settled(self) -> bool:
        return self._steps >= _SAMPLES

    def knows(self, rows: int) -> bool:
        """A size's first step may have had to load or compile something."""
        return len(self._samples.get(rows, ())) > 1

    def least(self, rows: int) -> float:
        """Of a size that it knows. Stalls only ever add."""
        return min(self._samples[rows])

    def __call__(self, rows: int) -> float:
        sizes, seconds = self._curve or self._fit()
        if (after := bisect_left(sizes, rows)) == len(sizes):
            slope = seconds[0] * _ROW_SHARE / (1 + _ROW_SHARE * (sizes[0] - 1))
            if sizes[-1] > sizes[0]:
                slope = (seconds[-1] - seconds[0]) / (sizes[-1] - sizes[0])
            return seconds[-1] + slope * (rows - sizes[-1])
        if not after:
            return seconds[0] * (1 + _ROW_SHARE * (rows - 1)) / (1 + _ROW_SHARE * (sizes[0] - 1))
        share = (rows - sizes[after - 1]) / (sizes[after] - sizes[after - 1])
        return seconds[after - 1] + share * (seconds[after] - seconds[after - 1])

    def _fit(self) -> tuple[list[int], list[float]]:
        sizes = sorted(self._samples)
        seconds = [median_low(self._samples[rows]) for rows in sizes]
        for index in reversed(range(len(sizes) - 1)):  # a stall must not make fewer rows look dearer
            seconds[index] = min(seconds[index], seconds[index + 1])
        self._curve = sizes, seconds
        return self._curve


class Account:
    """In plain steps. Whatever the forecasts say, drafting pauses once it has lost its allowance."""

    def __init__(self) -> None:
        self._balance = self._loan = 0.0

    @property
    def is_open(self) -> bool:
        return self._balance > -_MOST_DEBT

    def step(self, extra: float) -> None:
        """One that took so much more than a plain step."""
        surplus = max(self._balance - _MOST_CREDIT, 0)
        self._loan = max(self._loan - surplus - _ALLOWANCE, 0)
        self._balance += _ALLOWANCE - surplus - extra

    @property
    def may_borrow(self) -> bool:
        return self._loan < _MOST_DEBT

    def borrow(self, steps: float) -> None:
        """For reading a prompt. Drafting goes on, but no other is read until gains or time have paid it."""
        self._loan += steps

    def begin(self) -> None:
        """A new reply may not lose what others have gained."""
        self._loan = max(self._loan - max(self._balance, 0), 0)
        self._balance = min(self._balance, 0)

    def save(self, steps: float) -> None:
        self._balance += steps
