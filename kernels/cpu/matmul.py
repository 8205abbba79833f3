"""out[token, row] = addend[token, row] + scale * x[sources[token]] . weights[row], for every type.

Batches  (matrix, first token, tokens), where the weights are a stack of matrices: one for a dense layer, or
         one for each expert or head. Heads also lie side by side in `x` and `out`, which the steps allow for.
Jobs     Two tiles of rows by one batch. Rows are padded to whole jobs, in `out` and `addend` too.
Few      With one token, memory sets the speed: each group is unpacked in registers and used at once. Plain
         types, which have little to unpack, take up to four tokens that way.
Many     A few hundred columns are unpacked into a panel, and every token of the batch passes over it, several
         at a time with their sums in registers. Meanwhile the next panel's weights come from memory.
         With AMX, a large batch leaves the integer sums to the matrix unit.
Arm      With `sdot`, both ways are those of `neon.py`.
Same     All ways add the groups in order, so they give the same bits.
x        Quantized as in `activations.py` for quantized types, and floats for plain ones.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from quantkit.kernels.cpu import amx, avx2, neon
from quantkit.kernels.cpu.activations import has_split_sums
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, in_batches, loop, when
from quantkit.kernels.cpu.compiler.jit import Job, kernel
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

TILES_PER_JOB = 2
_TOKENS_AT_ONCE = (4, 2, 1)


@kernel("out")
def matmul(
    job: Job,
    out: Rows,
    addend: Rows,
    scale: Value,
    x: Rows,
    sources: Pointer,
    batches: Rows,
    weights: Rows,
    rows: Value,
    blocks: Value,
    jobs_per_batch: Value,
    x_step: Value,
    out_step: Value,
    *,
    ggml_type: GGMLType,
    tiled: bool,
) -> None:
    """From one matrix to the next, `x` moves on by `x_step` groups and `out` by `out_step` values."""
    batch, first_tile = batches[job.index // jobs_per_batch], job.index % jobs_per_batch * TILES_PER_JOB
    matrix, first_token, tokens, lanes = batch[0], batch[1], batch[2], target().lanes
    out, addend = (s.starting_at(first_token, matrix * out_step + first_tile * lanes) for s in (out, addend))
    x = x.starting_at(0, matrix * x_step * _group_stride(ggml_type))
    if ggml_type.is_quantized and not has_split_sums():  # the mark of bounded rows means nothing here
        x = Rows(x.start.view(np.int32), x.stride)

    def inputs(token: Value) -> Pointer:
        return x[sources[first_token + token]]

    def tile(index: Value) -> Tile:
        return Tile(weights[matrix], rows, blocks, first_tile + index, ggml_type, tiled)

    if target().has_sdot:
        neon.multiply(out, inputs, tokens, tile, TILES_PER_JOB, blocks, ggml_type, job.scratch)
    else:
        few = (1,) if ggml_type.is_quantized else (1, 2, 4)
        for size in few:
            with when((tokens > size // 2) & (tokens <= size)):
                numbers = [minimum(as_index(i), tokens - 1) for i in range(size)]  # three make four
                _multiply_few(
                    [out[i] for i in numbers],
                    list(map(inputs, numbers)),
                    tile,
                    blocks,
                    ggml_type,
                    job.scratch,
                )
        with when(tokens > few[-1]), amx.configured(CODINGS[ggml_type.name], tokens):
            _multiply_many(out, inputs, tokens, tile, blocks, ggml_type, job.scratch)
    for token in loop(0, tokens):
        products, addends = (sums[token].load(0, TILES_PER_JOB * lanes) for sums in (out, addend))
        out[token][0] = simd.multiply_add(products, scale, addends)


def _group_stride(ggml_type: GGMLType) -> int:
    return X_BLOCK_WORDS if ggml_type.is_quantized else GROUP


def _operands(
    x: list[Pointer], x_blocks: Index, ggml_type: GGMLType, scratch: Pointer
) -> tuple[list[Pointer], int]:
    """So many groups of each token in the form that `accumulate` takes, and the stride between them."""
    if not CODINGS[ggml_type.name].in_pairs:
        return x, _group_stride(ggml_type)
    rounded = [(scratch + PANEL_BYTES).view(np.uint32) + index * (GROUP // 2) for index in range(len(x))]
    stride = len(x) * GROUP // 2
    for x_block in loop(0, x_blocks):
        for pairs, floats in zip(rounded, x, strict=True):
            pairs[x_block * stride] = words = simd.to_pairs(floats.load(x_block * GROUP, GROUP))
        simd.in_turn(words)  # so that they are loaded again: shuffles would be slower
    return rounded, stride


def _prefetch(weights: Tile, block: Value, x_block: int, x_blocks: int, step: int, steps: int) -> None:
    weights.stream(block, x_block * steps + step, x_blocks * steps)


def _zeros_like(sums: Sums) -> Sums:
    return [[Variable(simd.zeros(target().lanes)) for _ in row] for row in sums]


def _add_units(sums: Sums, counts: Sums, units: Sequence[Value | None]) -> None:
    for row, own in zip(sums, counts, strict=True):
        for total, count, unit in zip(row, own, units, strict=True):
            assert unit is not None
            total.set(simd.multiply_add(count.get(), unit, total.get()))


def _signed(group: Group, zero: Value) -> Group:
    return replace(group, words=[word.view(np.uint8) - zero for word in group.words])


def _multiply_few(
    out: list[Pointer],
    x: list[Pointer],
    tile: Callable[[Value], Tile],
    blocks: Value,
    ggml_type: GGMLType,
    scratch: Pointer,
) -> None:
    coding, lanes, x_blocks = CODINGS[ggml_type.name], target().lanes, block_values(ggml_type) // GROUP
    for index in loop(0, TILES_PER_JOB):
        weights, sums = tile(index), [[Variable(simd.zeros(lanes))] for _ in x]
        for block in loop(0, blocks):
            groups = (avx2.prepared(group, coding, x[0]) for group in coding.unpack(weights.block(block)))
            own = _zeros_like(sums) if avx2.sums_in_units(coding) else sums
            for x_block in range(x_blocks):
                parts = [[next(groups)] for _ in range(GROUP // coding.size)]
                column = (block * x_blocks + x_block) * _group_stride(ggml_type)
                operands, _ = _operands([source + column for source in x], 1, ggml_type, scratch)
                accumulate(
                    own, parts.copy, operands, coding, partial(_prefetch, weights, block, x_block, x_blocks)
                )
                own[0][0].set(simd.in_turn(own[0][0].get()))
            if own is not sums:
                _add_units(sums, own, [parts[0][0].unit])
        for row, (total,) in zip(out, sums, strict=True):
            row[index * lanes] = total.get()


class _Lookahead:
    """Brings the next panel's weights to the second-level cache, at a pace that ends with this panel."""

    def __init__(self, starts: list[Pointer], sweeps: Value, ggml_type: GGMLType) -> None:
        self._starts, self._done = starts, Variable(0)
        self._bytes = block_bytes(ggml_type) * target().lanes * GROUP // block_values(ggml_type)
        sweeps = maximum(sweeps, 1)
        self._pace = (sweeps + (self._bytes - 1)) // sweeps

    def fetch(self, step: int, steps: int) -> None:
        """The steps of one sweep over 32 columns ask for as much as those hold, a little at a time."""
        first, stop = simd.share_of_lines(self._bytes, step, steps)
        for start in self._starts:
            simd.prefetch(start, self._done.get() + first, stop - first, level=2)
        if step == steps - 1:
            self._done.set(self._done.get() + self._pace)


def _multiply_many(
    out: Rows,
    x: Callable[[Value], Pointer],
    tokens: Value,
    tile: Callable[[Value], Tile],
    blocks: Value,
    ggml_type: GGMLType,
    scratch: Pointer,
) -> None:
    panel, x_per_block = Panel(scratch, ggml_type, TILES_PER_JOB), block_values(ggml_type) // GROUP
    coding, stride, tiles = panel.coding, _group_stride(ggml_type), range(TILES_PER_JOB)
    passes = (blocks + panel.capacity - 1) // panel.capacity
    blocks_per_pass = (blocks + passes - 1) // passes
    nothing = Rows(table(np.zeros(TILES_PER_JOB * target().lanes, np.float32)), as_index(0))
    sweeps, on_amx = tokens // max(_TOKENS_AT_ONCE), as_index(0)
    prepare = partial(avx2.prepared, coding=coding, x=x(as_index(0)))
    if amx.is_used(coding):
        is_large = tokens >= amx.LEAST_TOKENS
        sweeps, on_amx = select(is_large, tokens // amx.TOKENS, sweeps), select(is_large, tokens, 0)
        prepare = partial(_signed, zero=select(is_large, as_index(coding.zero), 0).astype(np.uint8))
    for first_block in loop(0, blocks, blocks_per_pass):
        count = minimum(blocks - first_block, blocks_per_pass)
        for index in loop(0, TILES_PER_JOB):
            panel.fill(tile(index), first_block, count, index, prepare)
        # After the last panel comes the first of the next job.
        following = select(first_block + count < blocks, first_block + count, TILES_PER_JOB * blocks)
        lookahead = _Lookahead([tile(as_index(i)).start_of(following) for i in tiles], sweeps, ggml_type)
        so_far, column = nothing.where(first_block.equals(0), out), first_block * x_per_block * stride
        x_blocks = count * x_per_block
        if amx.is_used(coding):
            for token in loop(0, on_amx, amx.TOKENS):
                numbers = [minimum(token + i, tokens - 1) for i in range(amx.TOKENS)]  # the last repeats
                sources = [x(number) + column for number in numbers]
                for number in numbers:  # with short rows, stores that miss the cache cancel the gain
                    simd.prefetch(out[number + amx.TOKENS], 0, 4 * TILES_PER_JOB * target().lanes)
                with _in_registers(so_far, out, numbers) as sums:
                    amx.accumulate(sums, panel, x_blocks, sources, scratch + PANEL_BYTES, lookahead.fetch)
        for token, size in in_batches(on_amx, tokens, _TOKENS_AT_ONCE):
            sources = [x(token + i) + column for i in range(size)]
            inputs, step = _operands(sources, x_blocks, ggml_type, scratch)
            upcoming = [x(minimum(token + size + i, tokens - 1)) + column for i in range(size)]
            if has_split_sums():  # Zen 3 is faster when it prefetches x by itself
                upcoming = []
                for i in range(size):
                    simd.prefetch(out[token + size + i], 0, 4 * TILES_PER_JOB * target().lanes)
            with _in_registers(so_far, out, [token + i for i in range(size)]) as sums:
                for x_block, own in _sweep(sums, panel, count, x_per_block):
                    for source in upcoming:
                        simd.prefetch(source + x_block * stride, 0, 4 * stride)
                    operands = [source + x_block * step for source in inputs]
                    accumulate(own, partial(panel.groups, x_block), operands, coding, lookahead.fetch)


def _sweep(sums: Sums, panel: Panel, blocks: Value, x_per_block: int) -> Iterator[tuple[Value, Sums]]:
    """Each 32 columns of a panel, and the sums that their products go to."""
    if not avx2.sums_in_units(panel.coding):
        yield from ((x_block, sums) for x_block in loop(0, blocks * x_per_block))
        return
    for block in loop(0, blocks):
        counts = _zeros_like(sums)
        yield from ((x_block, counts) for x_block in loop(block * x_per_block, (block + 1) * x_per_block))
        _add_units(sums, counts, panel.units(block))


@contextmanager
def _in_registers(so_far: Rows, out: Rows, tokens: Sequence[Value]) -> Iterator[Sums]:
    """Those tokens' sums, which go to `out` afterwards."""
    lanes = target().lanes
    starts = range(0, TILES_PER_JOB * lanes, lanes)
    sums = [[Variable(so_far[token].load(start, lanes)) for start in starts] for token in tokens]
    yield sums
    for token, row in zip(tokens, sums, strict=True):
        for start, total in zip(starts, row, strict=True):
            out[token][start] = total.get()
