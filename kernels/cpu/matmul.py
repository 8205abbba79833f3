"""out[token, row] = addend[token, row] + scale * x[sources[token]] . weights[row], for every type.

Batches  (matrix, first token, tokens), where the weights are a stack of matrices: one for a dense layer, or
         one for each expert or head. Heads also lie side by side in `x` and `out`, which the steps allow for.
Jobs     Two tiles of rows by one batch. Rows are padded to whole jobs, in `out` and `addend` too.
Few      With one or two tokens, memory sets the speed: each group is unpacked in registers and used at once.
Many     Arithmetic sets the speed: a few hundred columns are unpacked into a panel, and every token of the
         batch passes over it, several at a time with their sums in registers.
Same     Both ways add the groups in order, so they give the same bits.
x        Records from `activations.py` for quantized types, and floats for plain ones.
"""

from collections.abc import Callable

import numpy as np

from quantkit.kernels.cpu import simd
from quantkit.kernels.cpu.blocks import block_values
from quantkit.kernels.cpu.dot import accumulate
from quantkit.kernels.cpu.flow import Variable, in_batches, loop, when
from quantkit.kernels.cpu.jit import Job, kernel
from quantkit.kernels.cpu.memory import GROUP, RECORD_WORDS
from quantkit.kernels.cpu.panel import Panel
from quantkit.kernels.cpu.tiles import Tile
from quantkit.kernels.cpu.unpack import CODINGS
from quantkit.kernels.cpu.values import Pointer, Rows, Value, as_index, minimum, table, target
from quantkit.reference.types import GGMLType

TILES_PER_JOB = 2
_FEW_TOKENS = 2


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

    def inputs(token: Value) -> Pointer:
        return x[sources[first_token + token]]

    def tile(index: Value) -> Tile:
        return Tile(weights[matrix], rows, blocks, first_tile + index, ggml_type, tiled)

    with when(tokens <= _FEW_TOKENS):
        _multiply_few(out, inputs, tokens, tile, blocks, ggml_type)
    with when(tokens > _FEW_TOKENS):
        _multiply_many(out, inputs, tokens, tile, blocks, ggml_type, job.scratch)
    for token in loop(0, tokens):
        products, addends = (sums[token].load(0, TILES_PER_JOB * lanes) for sums in (out, addend))
        out[token][0] = simd.multiply_add(products, scale, addends)


def _group_stride(ggml_type: GGMLType) -> int:
    return RECORD_WORDS if ggml_type.is_quantized else GROUP


def _multiply_few(
    out: Rows,
    x: Callable[[Value], Pointer],
    tokens: Value,
    tile: Callable[[Value], Tile],
    blocks: Value,
    ggml_type: GGMLType,
) -> None:
    coding, lanes, values = CODINGS[ggml_type.name], target().lanes, block_values(ggml_type)
    for index in loop(0, TILES_PER_JOB):
        weights = tile(index)
        for token in loop(0, tokens):
            total, source = Variable(simd.zeros(lanes)), x(token)
            for block in loop(0, blocks):
                for number, group in enumerate(coding.unpack(weights.block(block))):
                    weights.prefetch(block, number, values // coding.size)
                    record, first = divmod(number * coding.size, GROUP)
                    inputs = source + (block * (values // GROUP) + record) * _group_stride(ggml_type)
                    accumulate([[total]], [group], [inputs], first, coding)
                    total.set(simd.in_turn(total.get()))
            out[token][index * lanes] = total.get()


def _multiply_many(
    out: Rows,
    x: Callable[[Value], Pointer],
    tokens: Value,
    tile: Callable[[Value], Tile],
    blocks: Value,
    ggml_type: GGMLType,
    scratch: Pointer,
) -> None:
    panel, records_per_block = Panel(scratch, ggml_type, TILES_PER_JOB), block_values(ggml_type) // GROUP
    passes = (blocks + panel.capacity - 1) // panel.capacity
    blocks_per_pass = (blocks + passes - 1) // passes
    nothing = Rows(table(np.zeros(TILES_PER_JOB * target().lanes, np.float32)), as_index(0))
    for first_block in loop(0, blocks, blocks_per_pass):
        count = minimum(blocks - first_block, blocks_per_pass)
        for index in loop(0, TILES_PER_JOB):
            panel.fill(tile(index), first_block, count, index)
        so_far = nothing.where(first_block.equals(0), out)
        column = first_block * records_per_block * _group_stride(ggml_type)
        for token, size in in_batches(0, tokens, (6, 3, 1) if target().has_avx512 else (4, 2, 1)):
            inputs = [x(token + i) + column for i in range(size)]
            upcoming = [x(minimum(token + size + i, tokens - 1)) + column for i in range(size)]
            sums = out.starting_at(token, 0), so_far.starting_at(token, 0)
            _multiply_panel(*sums, inputs, upcoming, panel, count * records_per_block, ggml_type)


def _multiply_panel(
    out: Rows,
    so_far: Rows,
    x: list[Pointer],
    upcoming: list[Pointer],
    panel: Panel,
    records: Value,
    ggml_type: GGMLType,
) -> None:
    lanes, tiles, coding, stride = (
        target().lanes,
        range(TILES_PER_JOB),
        panel.coding,
        _group_stride(ggml_type),
    )
    sums = [[Variable(so_far[token].load(tile * lanes, lanes)) for tile in tiles] for token in range(len(x))]
    for record in loop(0, records):
        inputs = [source + record * stride for source in x]
        for source in upcoming:
            simd.prefetch(source + record * stride, 0, 4 * stride)
        for part, first in enumerate(range(0, GROUP, coding.size)):
            groups = [panel.group(record * (GROUP // coding.size) + part, tile) for tile in tiles]
            accumulate(sums, groups, inputs, first, coding)
    for token, token_sums in enumerate(sums):
        for tile, total in enumerate(token_sums):
            out[token][tile * lanes] = total.get()
