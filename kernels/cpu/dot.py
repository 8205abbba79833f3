"""Adds the products of 32 columns to a block of sums: a few tiles of weights by a few tokens.

Integer sums are exact and the float steps are always the same, so a result does not depend on the block that
it was computed in.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np

from quantkit.kernels.cpu import avx2
from quantkit.kernels.cpu.activations import Activations
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import (
    Pointer,
    Value,
    constant,
    intrinsic,
    target,
)
from quantkit.kernels.cpu.unpack import Coding, Group

Sums: TypeAlias = Sequence[Sequence[Variable]]
"""[token][tile]"""


class Inputs(Protocol):
    """The activations that meet one group of weights."""

    def word(self, index: int) -> Value: ...

    def minus_sum_times(self, zero: int) -> Value: ...


def each_word(
    groups: Sequence[Sequence[Group]], part: int, coding: Coding, meanwhile: Callable[[int, int], None]
) -> Iterator[tuple[int, tuple[Value, ...]]]:
    """Of one part of 32 columns: its number, and that word of each tile."""
    for index, each_tile in enumerate(zip(*(group.words for group in groups[part]), strict=True)):
        meanwhile(part * coding.word_count + index, len(groups) * coding.word_count)
        yield index, each_tile


def accumulate(
    sums: Sums,
    load_groups: Callable[[], Sequence[Sequence[Group]]],
    tokens: Sequence[Pointer],
    coding: Coding,
    meanwhile: Callable[[int, int], None] = lambda step, steps: None,
) -> None:
    """Groups are [part of the 32][tile]. A token points at its int8 block, its floats or its pairs of bf16.

    Each token loads the groups' scales anew, as operands in memory: held in registers, they would be spilled.
    """
    if avx2.is_used(coding):
        avx2.accumulate(sums, load_groups, tokens, coding, meanwhile)
        return
    words = partial(each_word, load_groups(), coding=coding, meanwhile=meanwhile)
    if coding.largest is None:
        _accumulate_floats(sums, words(0), tokens)
        return
    scaled: dict[tuple[int, int], Value] = {}
    for part, first in enumerate(range(0, GROUP, coding.size)):
        inputs = [Activations(x_block, first, coding.size) for x_block in tokens]
        for token, (x, dots) in enumerate(
            zip(inputs, integer_dots(inputs, words(part), len(sums[0]), coding), strict=True)
        ):
            for tile, (group, dot, total) in enumerate(
                zip(load_groups()[part], dots, sums[token], strict=True)
            ):
                scaled[token, tile] = add_scaled(total, dot.result(), group, x, scaled.get((token, tile)))
            for tile, total in enumerate(sums[token] if len(tokens) > 1 else []):
                if x.ends_block or coding.has_offset:
                    total.set(simd.in_turn(total.get()))
                if not x.ends_block:
                    scaled[token, tile] = simd.in_turn(scaled[token, tile])


def add_scaled(
    total: Variable, dot: Value, group: Group, x: Activations, earlier: Value | None = None
) -> Value:
    """The float steps for one group's integer sums. A block's second half takes what its first gave."""
    assert group.scale is not None
    floats = dot.astype(np.float32)
    scaled = floats * group.scale if earlier is None else simd.multiply_add(floats, group.scale, earlier)
    if x.ends_block:
        total.set(simd.multiply_add(scaled, x.scale(), total.get()))
    if group.offset is not None:
        total.set(simd.multiply_add(group.offset, x.scaled_sum(), total.get()))
    return scaled


def integer_dots(
    inputs: Sequence[Inputs], words: Iterator[tuple[int, tuple[Value, ...]]], tiles: int, coding: Coding
) -> "list[list[IntegerDot]]":
    assert coding.largest
    dots = [[IntegerDot(_start(x, coding), coding.largest) for _ in range(tiles)] for x in inputs]
    for index, each_tile in words:
        for x, token_dots in zip(inputs, dots, strict=True):
            repeated = x.word(index).broadcast(target().lanes)
            for dot, word in zip(token_dots, each_tile, strict=True):
                dot.add(word, repeated)
                if len(inputs) > 1:
                    dot.settle()
    return dots


def _accumulate_floats(
    sums: Sums, words: Iterator[tuple[int, tuple[Value, ...]]], tokens: Sequence[Pointer]
) -> None:
    # Summing each group apart lets one group's chain of additions overlap the next one's.
    parts = [[simd.zeros(target().lanes) for _ in row] for row in sums]
    for index, weights in words:
        add = simd.multiply_add if weights[0].dtype == np.float32 else simd.multiply_add_pairs
        for x, row in zip(tokens, parts, strict=True):
            value = x[index]
            row[:] = [add(weight, value, part) for weight, part in zip(weights, row, strict=True)]
        if len(tokens) > 1:
            parts[-1][-1] = simd.in_turn(parts[-1][-1])
    for token_sums, row in zip(sums, parts, strict=True):
        for total, part in zip(token_sums, row, strict=True):
            total.set(total.get() + part)


def _is_signed(largest: int) -> bool:
    """Only VNNI multiplies a whole unsigned byte safely. Elsewhere such codes go back to being signed."""
    return largest > 127 and not target().has_vnni


def _start(x: Inputs, coding: Coding) -> Value:
    """Cancels the zero point."""
    assert coding.largest
    if not coding.zero or _is_signed(coding.largest):
        return constant(0, np.int32).broadcast(target().lanes)
    return x.minus_sum_times(coding.zero)


class IntegerDot:
    """Adds `code * activation` over the four bytes of each lane to `start`, word after word."""

    def __init__(self, start: Value, largest: int) -> None:
        self._signed = _is_signed(largest)
        self._room = 32767 // (2 * 127 * (128 if self._signed else largest))
        self._pairs: list[Value] = []
        self._total = start

    def add(self, codes: Value, activations: Value) -> None:
        codes = (codes ^ 0x80808080 if self._signed else codes).view(np.int32)
        if target().has_vnni:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * codes.lanes}"
            self._total = Value(intrinsic(name, codes.raw.type, self._total, codes, activations), np.int32)
        else:
            self._pairs.append(_pair_products(codes.view(np.int8), activations.view(np.int8)))
            if len(self._pairs) > 1:
                self._pairs[-1] += self._pairs[-2]
            if len(self._pairs) == self._room:
                self._widen()

    def settle(self) -> None:
        """Keep the products in order. LLVM would load far ahead, and then spill the sums."""
        if self._pairs:
            self._pairs[-1] = simd.in_turn(self._pairs[-1])
        else:
            self._total = simd.in_turn(self._total)

    def result(self) -> Value:
        if self._pairs:
            self._widen()
        return self._total

    def _widen(self) -> None:
        pairs, self._pairs = self._pairs[-1], []
        if target().has_avx2:
            self._total += simd.short_products(pairs, 1)
        else:
            both = pairs.view(np.int32)
            self._total += (both << 16 >> 16) + (both >> 16)


def _pair_products(codes: Value, activations: Value) -> Value:
    """int16 sums of the products of neighbouring bytes."""
    if not target().has_avx2:
        left, right = codes.view(np.int16), activations.view(np.int16)
        return (left << 8 >> 8) * (right << 8 >> 8) + (left >> 8) * (right >> 8)
    return simd.byte_products(codes, activations)
