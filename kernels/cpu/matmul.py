"""out[token, row] = addend[token, row] + scale * x[sources[token]] . weights[row], for every type.

Batches  (matrix, first token, tokens), where the weights are a stack of matrices: one for a dense layer, or
         one for each expert or head. Heads also lie side by side in `x` and `out`, which the steps allow for.
Jobs     Two tiles of rows by one batch. Rows are padded to whole jobs, in `out` and `addend` too.
Few      With one token, memory sets the speed: each group is unpacked in registers and used at once. Plain
         types, which have little to unpack, take up to four tokens that way.
Many     A few hundred columns are unpacked into a panel, which every token then passes over (`sweeps.py`).
         With AVX2 alone or `planes.py`, and jobs to spare, the first of a few jobs does the work of them all.
Arm      With `sdot`, both ways are those of `neon.py`.
Same     All ways add the groups in order, so they give the same bits.
x        Quantized as in `activations.py` or `super_blocks.py` for quantized types, and floats for plain ones.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from quantkit.kernels.cpu import amx, avx2, neon, planes, super_blocks
from quantkit.kernels.cpu.activations import has_split_sums
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop, when
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import (
    Pointer,
    Rows,
    Value,
    as_index,
    maximum,
    minimum,
    select,
    target,
)
from quantkit.kernels.cpu.dot import accumulate
from quantkit.kernels.cpu.sweeps import PAIR, as_operands, group_stride, multiply_many
from quantkit.kernels.cpu.tiles import Tile
from quantkit.kernels.cpu.unpack import CODINGS
from quantkit.kernels.cpu.unpack.blocks import block_values
from quantkit.reference.types import GGMLType

TILES_PER_JOB = PAIR
_JOBS_PER_CORE, _MOST_JOINED, _JOINING_TOKENS = 32, 8, 32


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
    cores: int = 1,
) -> None:
    """From one matrix to the next, `x` moves on by `x_step` groups and `out` by `out_step` values."""
    batch, number = batches[job.index // jobs_per_batch], job.index % jobs_per_batch
    first_tile = number * TILES_PER_JOB
    matrix, first_token, tokens, lanes = batch[0], batch[1], batch[2], target().lanes
    out, addend = (s.starting_at(first_token, matrix * out_step + first_tile * lanes) for s in (out, addend))
    x = x.starting_at(0, matrix * x_step * group_stride(ggml_type))
    has_planes = super_blocks.is_used(x.start)
    if ggml_type.is_quantized and not (has_split_sums() or has_planes):  # the mark of bounds means nothing
        x = Rows(x.start.view(np.int32), x.stride)

    def inputs(token: Value) -> Pointer:
        return x[sources[first_token + token]]

    def tile(index: Value) -> Tile:
        return Tile(weights[matrix], rows, blocks, first_tile + index, ggml_type, tiled)

    pairs = _joined(number, jobs_per_batch, tokens, cores) if has_split_sums() or has_planes else as_index(1)
    many = out, inputs, tokens, tile, pairs, blocks, ggml_type, job.scratch
    if target().has_sdot:
        neon.multiply(out, inputs, tokens, tile, TILES_PER_JOB, blocks, ggml_type, job.scratch)
    elif has_planes:
        with when(tokens.equals(1)):
            _multiply_one(out[0], inputs(as_index(0)), tile, blocks, ggml_type)
        with when((tokens > 1) & (tokens < planes.LEAST_TOKENS)):
            multiply_many(*many)
        with when((tokens >= planes.LEAST_TOKENS) & (pairs > 0)):
            planes.multiply(*many)
    else:
        few = (1,) if ggml_type.is_quantized else (1, 2, 4)
        for size in few:
            with when((tokens > size // 2) & (tokens <= size)):
                numbers = [minimum(as_index(i), tokens - 1) for i in range(size)]  # three make four
                own = [out[i] for i in numbers], list(map(inputs, numbers))
                _multiply_few(*own, tile, blocks, ggml_type, job.scratch)
        with when((tokens > few[-1]) & (pairs > 0)), amx.configured(CODINGS[ggml_type.name], x.start, tokens):
            multiply_many(*many)
    width = TILES_PER_JOB * lanes
    for token in loop(0, select(pairs > 0, tokens, 0)):
        for column in loop(0, pairs * width, width):
            products, addends = (sums[token].load(column, width) for sums in (out, addend))
            out[token][column] = simd.multiply_add(products, scale, addends)


def _joined(number: Value, jobs: Value, tokens: Value, cores: int) -> Value:
    """How many pairs of tiles that job of a batch does: its own, those of the next jobs too, or none."""
    spare = maximum(minimum(jobs // (_JOBS_PER_CORE * cores), _MOST_JOINED), 1)
    size = select(tokens >= _JOINING_TOKENS, spare, 1)
    return select((number % size).equals(0), minimum(jobs - number, size), 0)


def _prefetch(weights: Tile, block: Value, x_block: int, x_blocks: int, step: int, steps: int) -> None:
    weights.stream(block, x_block * steps + step, x_blocks * steps)


def _multiply_one(
    out: Pointer, x: Pointer, tile: Callable[[Value], Tile], blocks: Value, ggml_type: GGMLType
) -> None:
    """A token in super-blocks."""
    coding, lanes, x_blocks = CODINGS[ggml_type.name], target().lanes, super_blocks.X_BLOCKS
    for index in loop(0, TILES_PER_JOB):
        weights, total = tile(index), Variable(simd.zeros(lanes))
        for block in loop(0, blocks):
            groups = map(super_blocks.prepared, coding.unpack(weights.block(block)))
            counts = super_blocks.Counts([[total]], [x + block * super_blocks.WORDS], coding)
            for x_block in range(x_blocks):
                parts = [[next(groups)] for _ in range(GROUP // coding.size)]
                counts.add(x_block, parts.copy, partial(_prefetch, weights, block, x_block, x_blocks))
            counts.finish([parts[0][0].unit])
        out[index * lanes] = total.get()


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
            own = avx2.new_counts(sums) if avx2.sums_in_units(coding) else sums
            for x_block in range(x_blocks):
                parts = [[next(groups)] for _ in range(GROUP // coding.size)]
                column = (block * x_blocks + x_block) * group_stride(ggml_type)
                operands, _ = as_operands([source + column for source in x], 1, ggml_type, scratch)
                accumulate(
                    own, parts.copy, operands, coding, partial(_prefetch, weights, block, x_block, x_blocks)
                )
                own[0][0].set(simd.in_turn(own[0][0].get()))
            if own is not sums:
                avx2.add_counts(sums, own, [parts[0][0].unit])
        for row, (total,) in zip(out, sums, strict=True):
            row[index * lanes] = total.get()
