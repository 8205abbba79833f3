"""Blocks in which each value's rounding error is passed on to the values that are still to be rounded.

Lanes   The same block of neighbouring rows, so all lanes share the importance and the coefficients.
Order   Values arrive in the order of rounding, which keeps each group together. `order[i]` is the place of
        value i in the block.
Misses  A value that comes out `miss` too low lowers each later value k by `miss * spread[i, k]`. The whole
        cost of that, once the later values have made up for what they can, is `importance[i] * miss**2`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.values import Index, Pointer, Rows, Value, as_index, maximum, target
from quantkit.kernels.cpu.encode.groups import Group, steps_at
from quantkit.kernels.cpu.encode.lanes import Blocks, Column, magnitude, splat
from quantkit.kernels.cpu.encode.levels import Levels, clipped
from quantkit.kernels.cpu.encode.search import Best, each
from quantkit.reference.types import GGMLType

RUN = 8
"""Values that are rounded in registers, before their misses go any further."""

Rounding: TypeAlias = Callable[[Value, list[Value]], Callable[[int, Value], Value]]
"""Given a run's place in its group and its values, tells what each becomes, by its index and latest value."""
Try: TypeAlias = tuple[Value] | tuple[Value, Value]
"""A scale that can be stored, and an offset if the type has one."""


class FedBlocks(Blocks):
    def __init__(
        self, ggml_type: GGMLType, out: Pointer, scratch: Pointer, spread: Rows, order: Pointer
    ) -> None:
        super().__init__(ggml_type, out, scratch, weighted=True)
        self._spread, self._order = spread, order
        self.values, self.importance = self.column(self.size), self.column(self.size)
        self._tried, self.misses = self.column(self.size), self.column(self.size)

    def load_columns(self, columns: Rows, importance: Pointer, largest: float) -> None:
        peak = Variable(splat(0))
        for index in loop(0, self.size):
            self.values[index] = clipped(columns[index].load(0, target().lanes), -largest, largest)
            self.importance[index] = importance[index].broadcast(target().lanes)
            peak.set(maximum(peak.get(), magnitude(self.values[index])))
        self.peak = peak.get()

    def store_misses(self, columns: Rows) -> None:
        for index in loop(0, self.size):
            columns[index][0] = self.misses[index] * self.unit

    def place(self, index: Index) -> Value:
        return self._order[index]

    def attempt(self, first: Index, size: int, rounding: Rounding) -> Value:
        """Round the group that starts at `first`, and give the cost. Only its `misses` change."""
        first, tried, cost = as_index(first), self._tried, Variable(splat(0))
        for place in loop(first, first + size):
            tried[place] = self.values[place]
        for start in loop(first, first + size, RUN):
            values = [tried[start + index] for index in range(RUN)]
            rounded = rounding(start - first, list(values))
            for index in range(RUN):
                miss = values[index] - rounded(index, values[index])
                tried[start + index], self.misses[start + index] = values[index], miss
                cost.set(simd.multiply_add(miss * self.importance[start + index], miss, cost.get()))
                spread = self._spread[start + index] + start
                for later in range(index + 1, RUN):
                    values[later] = simd.multiply_add(-miss, spread[later], values[later])
            self._pass_on(tried, start, RUN, first + size)
        return cost.get()

    def accept(self, first: Index, size: int) -> None:
        """Pass a group's `misses` on to the rest of the block."""
        self._pass_on(self.values, as_index(first), size, self.size)

    def _pass_on(self, values: Column, first: Value, count: int, stop: Index) -> None:
        for start in loop(first + count, stop, RUN):
            sums = [Variable(values[start + index]) for index in range(RUN)]
            for source in loop(first, first + count):
                miss, spread = -self.misses[source], self._spread[source] + start
                for index, total in enumerate(sums):
                    total.set(simd.multiply_add(miss, spread[index], total.get()))
            for index, total in enumerate(sums):
                values[start + index] = total.get()

    def settle(self, levels: Levels, first: Index, size: int, tries: Iterable[Try]) -> list[Value]:
        """Round a group by the best of `tries`, and give that scale and offset.

        Its values are left as they were when their turn came, so plain rounding finds the same codes.
        """
        best, has_offset = Best(splat(0), splat(0)), False
        for scale, *offset in tries:
            has_offset = bool(offset)
            cost = self.attempt(first, size, _to_levels(levels, scale, *offset))
            best.offer(cost, scale, *(offset or [splat(0)]))
        chosen = best.get()[: 1 + has_offset]
        self.attempt(first, size, _to_levels(levels, *chosen))
        for index in loop(first, first + size):
            self.values[index] = self._tried[index]
        self.accept(first, size)
        return chosen

    def restore_order(self) -> None:
        for index in loop(0, self.size):
            self._tried[self.place(index)] = self.values[index]
        self.values = self._tried

    def settle_whole(self, levels: Levels, tries: Iterable[Try]) -> list[Value]:
        """For a block that is one group."""
        chosen = self.settle(levels, 0, self.size, tries)
        self.restore_order()
        return chosen


def _to_levels(levels: Levels, scale: Value, offset: Value | None = None) -> Rounding:
    to_steps = steps_at(scale, offset)

    def rounded(_: int, value: Value) -> Value:
        level = levels.nearest(to_steps(value))
        return level * scale if offset is None else simd.multiply_add(level, scale, offset)

    return lambda *_: rounded


def fitted_scales(group: Group, reaches: Sequence[float]) -> Iterator[Value]:
    """A native loop over the least-squares scale at each reach."""
    peak = group.signed_peak()
    for (fraction,) in each([(1 / reach,) for reach in reaches]):
        yield group.refit(peak * fraction)[1]


def fitted_pairs(
    group: Group, reaches: Sequence[tuple[float, float]], *, positive_offsets: bool
) -> Iterator[tuple[Value, Value, Value]]:
    """The same with an offset. The group's mean follows them."""
    (low, high), (total, mean) = group.span(positive_offsets), group.total_and_mean()
    for fraction, bottom in each([(1 / (top - bottom), bottom) for bottom, top in reaches]):
        scale = (high - low) * fraction
        fit = group.refit_with_offset(
            scale, low - scale * bottom, total, mean, positive_offsets=positive_offsets
        )
        yield fit[1], fit[2], mean


def integers_of(multiple: Value, unit: Value) -> Value:
    """How many units a stored scale is."""
    return simd.nearest_integers(steps_at(unit, None)(multiple))
