"""The products of `dot.py` for AVX2 without VNNI, where the count of vector operations sets the speed.

Runs     `vpmaddubsw` and `vpaddw` sum a run of words in 16 bits, and `vpmaddwd` widens it. A run starts from
         minus the zero point times the activations, so only its signed result must fit: on the way it may
         wrap around. Bounded activations (`bounds.py`) allow longer runs.
Signed   Codes too wide for any run are made signed, and their signs move to the activations.
Steps    Where a group's scale is its block's unit times a small integer, the widening multiplies by that
         integer. The block is summed in units, offsets too, and scaled once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from quantkit.kernels.cpu.activations import Activations, bounds_of, has_split_sums
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Operand, Pointer, Value, intrinsic, select, target
from quantkit.kernels.cpu.unpack import Coding, Group

_INT16 = 32767
_Sums: TypeAlias = Sequence[Sequence[Variable]]
_Cells: TypeAlias = dict[tuple[int, int], Value]
"""By token and tile."""


class _InMemory(Variable):
    """A sum that leaves its register to the products. LLVM's own spills take more moves, unaligned."""

    def __init__(self, initial: Value) -> None:
        self._place, self._lanes = simd.in_memory(initial), initial.lanes

    def get(self) -> Value:
        return self._place.load(0, self._lanes)

    def set(self, value: Operand) -> None:
        self._place[0] = value


def is_used(coding: Coding) -> bool:
    return has_split_sums() and coding.largest is not None


def sums_in_units(coding: Coding) -> bool:
    return is_used(coding) and coding.is_stepped


def _run_length(coding: Coding, x: Pointer) -> int:
    """In words, or 1 for signed codes."""
    assert coding.largest
    bounds, reach = bounds_of(x), max(coding.zero, coding.largest - coding.zero)
    fitting = [n for n in (8, 4) if n <= coding.word_count and n // 4 * bounds.eight * reach <= _INT16]
    return fitting[0] if fitting and bounds.pair * coding.largest <= _INT16 else 1


def prepared(group: Group, coding: Coding, x: Pointer) -> Group:
    """In the form that `accumulate` takes. If stepped, the bits of `scale` are the step, twice as int16."""
    if not is_used(coding):
        return group
    if _run_length(coding, x) == 1:
        signed = [(word.view(np.uint8) - coding.zero).view(np.uint32) for word in group.words]
        group = replace(group, words=signed)
    unit, step, offset = group.unit, group.step, group.offset
    if unit is None or step is None:
        return group
    if offset is not None:  # it counts even if the unit is 0
        unit, step = select(unit.equals(0), 1.0, unit), select(unit.equals(0), 0, step)
        offset *= 1.0 / unit
    twice = step.view(np.int16).shuffle([lane & -2 for lane in range(2 * step.lanes)])
    return Group(group.words, twice.view(np.float32), offset, unit)


def new_counts(sums: _Sums) -> _Sums:
    """For the products of one block, in its units."""
    kind = _InMemory if len(sums) > 2 else Variable
    return [[kind(simd.zeros(target().lanes)) for _ in row] for row in sums]


def add_counts(sums: _Sums, counts: _Sums, units: Sequence[Value | None]) -> None:
    for row, own in zip(sums, counts, strict=True):
        for total, count, unit in zip(row, own, units, strict=True):
            total.set(simd.multiply_add(count.get(), _present(unit), total.get()))


def accumulate(
    sums: _Sums,
    load_groups: Callable[[], Sequence[Sequence[Group]]],
    tokens: Sequence[Pointer],
    coding: Coding,
    meanwhile: Callable[[int, int], None],
) -> None:
    """Like that of `dot.py`, from prepared groups. If they are stepped, `sums` are in units.

    Each float step is taken for all sums before the next, which hides its latency.
    """
    dots: _Cells = {}
    scaled: _Cells = {}
    settle = _settler(tokens)
    for part in range(GROUP // coding.size):
        for cell, wide in _runs(load_groups, part, tokens, coding, meanwhile):
            dots[cell] = settle(dots[cell] + wide if cell in dots else wide)
        if coding.is_stepped:
            continue
        floats = {cell: settle(dots.pop(cell).astype(np.float32)) for cell in list(dots)}
        scales = [_present(group.scale) for group in load_groups()[part]]
        for cell, value in floats.items():
            scale = scales[cell[1]]
            scaled[cell] = settle(simd.multiply_add(value, scale, scaled[cell]) if part else value * scale)
    scaled |= {cell: settle(dot.astype(np.float32)) for cell, dot in dots.items()}
    with_offsets = load_groups() if coding.has_offset else []
    for token, (x_block, row) in enumerate(zip(tokens, sums, strict=True)):
        scale = Activations(x_block, 0, GROUP).scale()
        totals = [simd.multiply_add(scaled[token, tile], scale, each.get()) for tile, each in enumerate(row)]
        for part, groups in enumerate(with_offsets):
            factor = Activations(x_block, part * coding.size, coding.size).scaled_sum()
            offsets = (_present(group.offset) for group in groups)
            totals = [simd.multiply_add(o, factor, total) for o, total in zip(offsets, totals, strict=True)]
        for variable, total in zip(row, totals, strict=True):
            variable.set(settle(total))


def _runs(
    load_groups: Callable[[], Sequence[Sequence[Group]]],
    part: int,
    tokens: Sequence[Pointer],
    coding: Coding,
    meanwhile: Callable[[int, int], None],
) -> Iterator[tuple[tuple[int, int], Value]]:
    """The int32 sums of each run of one group, for each token and tile, as soon as they are complete."""
    length, settle = _run_length(coding, tokens[0]), _settler(tokens)
    words = zip(*(group.words for group in load_groups()[part]), strict=True)
    shorts: list[list[Value]] = [[] for _ in tokens]
    for index, each_tile in enumerate(words, part * coding.word_count):
        meanwhile(index, GROUP // 4)
        place, groups = index % length, load_groups()[part]
        for token, x_block in enumerate(tokens):
            x = Activations(x_block, 4 * (index - place), 4 * length)
            repeated = x.word(place).broadcast(target().lanes)
            row = [settle(_products(codes, repeated, signed=length == 1)) for codes in each_tile]
            if place or (coding.zero and length > 1):
                earlier = shorts[token] if place else [x.minus_sum_times(coding.zero)] * len(row)
                row = [settle(new + old) for new, old in zip(row, earlier, strict=True)]
            shorts[token] = row
            for tile, group in enumerate(groups if place == length - 1 else []):
                factor = _present(group.scale).view(np.int16) if coding.is_stepped else 1
                yield (token, tile), simd.short_products(row[tile], factor)


def _settler(tokens: Sequence[Pointer]) -> Callable[[Value], Value]:
    """Keeps the work of several tokens in order. LLVM would load far ahead, and then spill the sums."""
    return simd.in_turn if len(tokens) > 1 else lambda value: value


def _present(factor: Value | None) -> Value:
    assert factor is not None
    return factor


def _products(codes: Value, activations: Value, *, signed: bool) -> Value:
    codes, activations = codes.view(np.int8), activations.view(np.int8)
    if signed:  # the first operand must be unsigned
        codes, activations = (
            Value(intrinsic("llvm.x86.avx2.psign.b", codes.raw.type, operand, codes), np.int8)
            for operand in (codes, activations)
        )
    return simd.byte_products(codes, activations)
