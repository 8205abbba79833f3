"""Searches for one group's scale. The error is a jagged function of it, so each tries a list of candidates.

A candidate is given by its reach: the level, whole or not, that the group's peak lands on.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop, when
from quantkit.kernels.cpu.compiler.values import Value, select, table
from quantkit.kernels.cpu.encode.groups import Group
from quantkit.kernels.cpu.encode.lanes import splat


class Fit(NamedTuple):
    error: Value
    scale: Value
    offset: Value | None = None


class Best:
    """Keeps, in each lane, the first choice with the least error. NaN never wins."""

    def __init__(self, *fallback: Value) -> None:
        self._error = Variable(splat(np.inf))
        self._choice = [Variable(value) for value in fallback]

    def offer(self, error: Value, *choice: Value) -> None:
        better = error < self._error.get()
        for variable, value in zip([self._error, *self._choice], [error, *choice], strict=True):
            variable.set(select(better, value, variable.get()))

    def error(self) -> Value:
        return self._error.get()

    def get(self) -> list[Value]:
        return [variable.get() for variable in self._choice]


def each(rows: Sequence[Sequence[float]]) -> Iterator[list[Value]]:
    """A native loop over rows of constants."""
    numbers, width = table(np.array(rows, np.float32)), len(rows[0])
    for first in loop(0, len(rows) * width, width):
        yield [(numbers + first)[index] for index in range(width)]


def spaced(first: float, last: float, count: int) -> list[float]:
    return [float(number) for number in np.linspace(first, last, count)]


def fit_scale(group: Group, reaches: Sequence[float], polish: int) -> Fit:
    """Round at each reach and refit by least squares. Then do the same `polish` times from the best."""
    peak = group.signed_peak()
    best = Best(peak * (1 / reaches[0]))
    for fraction, again in each([(1 / reach, 0) for reach in reaches] + [(0, 1)] * polish):
        best.offer(*group.refit(_candidate(again, best, peak * fraction)[0]))
    return Fit(best.error(), *best.get())


def fit_scale_and_offset(
    group: Group, reaches: Sequence[tuple[float, float]], polish: int, *, positive_offsets: bool
) -> Fit:
    """The same, where a reach is the two levels that the least and the greatest value land on."""
    (low, high), (total, mean) = group.span(positive_offsets), group.total_and_mean()
    best = Best(splat(0), low)
    rows = [(1 / (top - bottom), bottom, 0) for bottom, top in reaches] + [(0, 0, 1)] * polish
    for fraction, bottom, again in each(rows):
        scale = (high - low) * fraction
        scale, offset = _candidate(again, best, scale, low - scale * bottom)
        best.offer(*group.refit_with_offset(scale, offset, total, mean, positive_offsets=positive_offsets))
    return Fit(best.error(), *best.get())


def _candidate(again: Value, best: Best, *fresh: Value) -> list[Value]:
    """By a branch, since with `select` every try would wait for the one before it."""
    chosen = [Variable(value) for value in fresh]
    with when(again > 0):
        for variable, value in zip(chosen, best.get(), strict=True):
            variable.set(simd.in_turn(value))
    return [variable.get() for variable in chosen]
