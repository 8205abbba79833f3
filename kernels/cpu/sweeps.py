"""The matmul for many tokens: they sweep over a panel, several at a time with their sums in registers.

Pairs    A panel has a few hundred columns of a pair of tiles. A job's pairs take turns at the same columns,
         for which the tokens then come from the second-level cache.
Memory   The next panel's weights are fetched during the sweeps.
AMX      A large batch leaves the integer sums to the matrix unit, here or in `planes.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from quantkit.kernels.cpu import amx, avx2, super_blocks
from quantkit.kernels.cpu.activations import has_split_sums
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, in_batches, loop, when
from quantkit.kernels.cpu.compiler.memory import GROUP, X_BLOCK_WORDS
from quantkit.kernels.cpu.compiler.values import (
    Index,
    Pointer,
    Rows,
    Value,
    as_index,
    maximum,
    minimum,
    select,
    table,
    target,
)
from quantkit.kernels.cpu.dot import Sums, accumulate
from quantkit.kernels.cpu.panel import PANEL_BYTES, Panel
from quantkit.kernels.cpu.tiles import Tile
from quantkit.kernels.cpu.unpack import CODINGS, Group
from quantkit.kernels.cpu.unpack.blocks import block_bytes, block_values
from quantkit.reference.types import GGMLType

PAIR = 2
_TOKENS_AT_ONCE = (4, 2, 1)


def group_stride(ggml_type: GGMLType) -> int:
    return X_BLOCK_WORDS if ggml_type.is_quantized else GROUP


def as_operands(
    x: list[Pointer], x_blocks: Index, ggml_type: GGMLType, scratch: Pointer
) -> tuple[list[Pointer], int]:
    """So many groups of each token in the form that `accumulate` takes, and the stride between them."""
    if not CODINGS[ggml_type.name].in_pairs:
        return x, group_stride(ggml_type)
    rounded = [(scratch + PANEL_BYTES).view(np.uint32) + index * (GROUP // 2) for index in range(len(x))]
    stride = len(x) * GROUP // 2
    for x_block in loop(0, x_blocks):
        for pairs, floats in zip(rounded, x, strict=True):
            pairs[x_block * stride] = words = simd.to_pairs(floats.load(x_block * GROUP, GROUP))
        simd.in_turn(words)  # so that they are loaded again: shuffles would be slower
    return rounded, stride


class _Lookahead:
    """Brings the next panel's weights to the second-level cache, at a pace that ends with this panel."""

    def __init__(self, starts: list[Pointer], sweeps: Value, ggml_type: GGMLType) -> None:
        self._starts, self._done, self._asked = starts, Variable(0), Variable(0)
        self._bytes = block_bytes(ggml_type) * target().lanes * GROUP // block_values(ggml_type)
        sweeps = maximum(sweeps, 1)
        self._pace = (sweeps + (self._bytes - 1)) // sweeps

    def fetch(self, step: int, steps: int) -> None:
        """The steps of one sweep over 32 columns ask for as much as those hold, a little at a time."""
        if has_split_sums():
            if step == 0:
                self._fetch_new_lines()
            return
        first, stop = simd.share_of_lines(self._bytes, step, steps)
        for start in self._starts:
            simd.prefetch(start, self._done.get() + first, stop - first, level=2)
        if step == steps - 1:
            self._done.set(self._done.get() + self._pace)

    def _fetch_new_lines(self) -> None:
        """With so few lanes, asking for a line again and again costs more than a branch."""
        self._done.set(self._done.get() + self._pace)
        with when(self._done.get() > self._asked.get()):
            size = simd.share_of_lines(self._bytes, 0, 1)[1]
            for start in self._starts:
                simd.prefetch(start, self._asked.get(), size, level=2)
            self._asked.set(self._asked.get() + size)


@dataclass(frozen=True)
class _Pass:
    """A filled panel, and what it multiplies."""

    panel: Panel
    blocks: Value
    x: Callable[[Value], Pointer]
    """A token, from the panel's first column on."""
    so_far: Rows
    out: Rows
    lookahead: _Lookahead
    ggml_type: GGMLType
    scratch: Pointer

    @property
    def _x_per_block(self) -> int:
        return block_values(self.ggml_type) // GROUP

    def on_amx(self, tokens: Value) -> None:
        for token in loop(0, tokens, amx.TOKENS):
            numbers = [minimum(token + i, tokens - 1) for i in range(amx.TOKENS)]  # the last repeats
            sources, x_blocks = list(map(self.x, numbers)), self.blocks * self._x_per_block
            self._prefetch_sums([number + amx.TOKENS for number in numbers])
            with self._in_registers(numbers) as sums:
                amx.accumulate(
                    sums, self.panel, x_blocks, sources, self.scratch + PANEL_BYTES, self.lookahead.fetch
                )

    def on_vectors(self, first: Value, tokens: Value) -> None:
        stride, x_blocks = group_stride(self.ggml_type), self.blocks * self._x_per_block
        for token, size in in_batches(first, tokens, _TOKENS_AT_ONCE):
            numbers = [token + i for i in range(size)]
            inputs, step = as_operands(list(map(self.x, numbers)), x_blocks, self.ggml_type, self.scratch)
            upcoming = [self.x(minimum(number + size, tokens - 1)) for number in numbers]
            if has_split_sums():  # Zen 3 is faster when it prefetches x by itself
                upcoming = []
                self._prefetch_sums([number + size for number in numbers])
            with self._in_registers(numbers) as sums:
                for x_block, own in self._sweep(sums):
                    for source in upcoming:
                        simd.prefetch(source + x_block * stride, 0, 4 * stride)
                    operands = [source + x_block * step for source in inputs]
                    groups = partial(self.panel.groups, x_block)
                    accumulate(own, groups, operands, self.panel.coding, self.lookahead.fetch)

    def on_super_blocks(self, tokens: Value) -> None:
        for token, size in in_batches(0, tokens, _TOKENS_AT_ONCE):
            numbers = [token + i for i in range(size)]
            sources = list(map(self.x, numbers))
            with self._in_registers(numbers) as sums:
                for block in loop(0, self.blocks):
                    inputs = [source + block * super_blocks.WORDS for source in sources]
                    counts = super_blocks.Counts(sums, inputs, self.panel.coding)
                    for x_block in loop(0, self._x_per_block):
                        groups = partial(self.panel.groups, block * self._x_per_block + x_block)
                        counts.add(x_block, groups, self.lookahead.fetch)
                    counts.finish(self.panel.units(block))

    def _sweep(self, sums: Sums) -> Iterator[tuple[Value, Sums]]:
        """Each 32 columns, and the sums that their products go to."""
        size = self._x_per_block
        if not avx2.sums_in_units(self.panel.coding):
            yield from ((x_block, sums) for x_block in loop(0, self.blocks * size))
            return
        for block in loop(0, self.blocks):
            counts = avx2.new_counts(sums)
            yield from ((x_block, counts) for x_block in loop(block * size, (block + 1) * size))
            avx2.add_counts(sums, counts, self.panel.units(block))

    def _prefetch_sums(self, tokens: Sequence[Value]) -> None:
        """With short rows, stores that miss the cache take much of the time."""
        for token in tokens:
            simd.prefetch(self.out[token], 0, 4 * PAIR * target().lanes)

    @contextmanager
    def _in_registers(self, tokens: Sequence[Value]) -> Iterator[Sums]:
        """Those tokens' sums, which go to `out` afterwards."""
        lanes = target().lanes
        starts = range(0, PAIR * lanes, lanes)
        sums = [[Variable(self.so_far[token].load(start, lanes)) for start in starts] for token in tokens]
        yield sums
        for token, row in zip(tokens, sums, strict=True):
            for start, total in zip(starts, row, strict=True):
                self.out[token][start] = total.get()


def _signed(group: Group, zero: Value) -> Group:
    return replace(group, words=[word.view(np.uint8) - zero for word in group.words])


def sums_so_far(out: Rows, first_block: Value) -> Rows:
    """Of a pair of tiles: zeros at first."""
    nothing = Rows(table(np.zeros(PAIR * target().lanes, np.float32)), as_index(0))
    return nothing.where(first_block.equals(0), out)


def multiply_many(
    out: Rows,
    x: Callable[[Value], Pointer],
    tokens: Value,
    tile: Callable[[Value], Tile],
    pairs: Value,
    blocks: Value,
    ggml_type: GGMLType,
    scratch: Pointer,
) -> None:
    panel, lanes = Panel(scratch, ggml_type, PAIR), target().lanes
    coding, block_stride = panel.coding, block_values(ggml_type) // GROUP * group_stride(ggml_type)
    passes = (blocks + panel.capacity - 1) // panel.capacity
    blocks_per_pass = (blocks + passes - 1) // passes
    sweeps, on_amx = tokens // max(_TOKENS_AT_ONCE), as_index(0)
    first = x(as_index(0))
    prepare: Callable[[Group], Group] = partial(avx2.prepared, coding=coding, x=first)
    if super_blocks.is_used(first):
        prepare = super_blocks.prepared
    if amx.is_used(coding, first):
        is_large = tokens >= amx.LEAST_TOKENS
        sweeps, on_amx = select(is_large, tokens // amx.TOKENS, sweeps), select(is_large, tokens, 0)
        prepare = partial(_signed, zero=select(is_large, as_index(coding.zero), 0).astype(np.uint8))

    def place(turn: Value) -> tuple[Value, Value]:
        """The first tile and the first block of a panel. After the last comes the first of the next job."""
        is_past = turn.equals(passes * pairs)
        return select(is_past, pairs, turn % pairs) * PAIR, select(
            is_past, 0, turn // pairs
        ) * blocks_per_pass

    def from_block(block: Value, token: Value) -> Pointer:
        return x(token) + block * block_stride

    for turn in loop(0, passes * pairs):
        (first_tile, first_block), (next_tile, next_block) = place(turn), place(turn + 1)
        count, own = minimum(blocks - first_block, blocks_per_pass), out.starting_at(0, first_tile * lanes)
        for index in loop(0, PAIR):
            panel.fill(tile(first_tile + index), first_block, count, index, prepare)
        ahead = _Lookahead([tile(next_tile + i).start_of(next_block) for i in range(PAIR)], sweeps, ggml_type)
        so_far = sums_so_far(own, first_block)
        each = _Pass(panel, count, partial(from_block, first_block), so_far, own, ahead, ggml_type, scratch)
        if amx.is_used(coding, first):
            each.on_amx(on_amx)
        if super_blocks.is_used(first):
            each.on_super_blocks(tokens)
        else:
            each.on_vectors(on_amx, tokens)
