"""A checkpoint's weight with an adapter's change, which is made to its rows as they are read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from quantkit.convert.weights import Weight
from quantkit.quantizer.source import row_ranges
from quantkit.reference.types import GGMLType, type_named

Floats = NDArray[np.float32]
Change = Callable[[Floats, range], None]
"""Alters the given rows of a weight in place."""


@dataclass(frozen=True)
class MergedWeight(Weight):
    base: Weight | None
    """None for a bias that only the adapter has."""
    change: Change

    def check(self, shape: tuple[int, ...], also: str | None = None) -> None:
        if self.base:
            self.base.check(shape, also)
        else:
            super().check(shape, also)

    def read(self, start: int, stop: int) -> Floats:
        values = np.array(self.base.read(start, stop)) if self.base else np.zeros(stop - start, np.float32)
        with np.errstate(all="ignore"):  # the encoder reports what is not finite
            self.change(values, range(start, stop))
        return values

    def read_stored(self, start: int, stop: int) -> tuple[NDArray[np.uint8], GGMLType]:
        return self.read(start, stop).view(np.uint8), type_named("F32")


@dataclass(frozen=True)
class LowRank:
    """Adds `scale * b @ a`; to an embedding, whose outputs are its columns, that product's transpose."""

    whole: Callable[[Weight], Floats]
    a: Weight
    b: Weight
    scale: float
    is_table: bool = False

    def __call__(self, values: Floats, rows: range) -> None:
        if self.is_table:
            values += self.scale * self.whole(self.a)[:, rows.start : rows.stop].T @ self.whole(self.b).T
        else:
            values += self.scale * self.b.read(rows.start, rows.stop) @ self.whole(self.a)


@dataclass(frozen=True)
class ExpertUpdate:
    whole: Callable[[Weight], Floats]
    a: Weight
    b: Weight
    scale: float
    count: int
    first_expert: int
    first_row: int
    height: int

    def __call__(self, values: Floats, rows: range) -> None:
        rank = self.a.shape[0] // self.count
        for matrix in range(rows.start // self.height, (rows.stop - 1) // self.height + 1):
            top, expert = matrix * self.height, self.first_expert + matrix
            start, stop = max(rows.start, top), min(rows.stop, top + self.height)
            b = self.whole(self.b)[
                self.first_row + start - top : self.first_row + stop - top, expert :: self.count
            ]
            a = self.a.read(expert * rank, (expert + 1) * rank)
            values[start - rows.start : stop - rows.start] += self.scale * b @ a


@dataclass(frozen=True)
class ColumnScaling:
    weight: Weight
    magnitudes: Weight

    @cached_property
    def _factors(self) -> Floats:
        height, width = self.weight.shape
        pieces = (self.weight.read(rows.start, rows.stop) for rows in row_ranges(range(height), width))
        squares = sum(np.square(piece).sum(axis=0, dtype=np.float64) for piece in pieces)
        return np.asarray(all_rows(self.magnitudes) / np.sqrt(squares), np.float32)

    def __call__(self, values: Floats, rows: range) -> None:
        values *= self._factors


def all_rows(tensor: Weight) -> Floats:
    return tensor.read(0, tensor.row_count)
