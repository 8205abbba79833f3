"""out[token, row] = addend[token, row] + x[token] . weights[row], for every type.

Jobs     Two tiles of rows by one block of tokens. Rows are padded to whole jobs, in `out` and `addend` too.
Few      With one or two tokens, memory sets the speed: each group is unpacked in registers and used at once.
Many     Arithmetic sets the speed: a few hundred columns are unpacked into a panel, and every token of the
         block passes over it, several at a time with their sums in registers.
Same     Both ways add the groups in order, from the addend on, so they give the same bits.
x        Records from `activations.py` for quantized types, and floats for plain ones.
"""

from collections.abc import Callable

from quantkit.kernels.cpu import simd
from quantkit.kernels.cpu.activations import RECORD_WORDS
from quantkit.kernels.cpu.blocks import block_values
from quantkit.kernels.cpu.dot import accumulate
from quantkit.kernels.cpu.flow import Variable, in_batches, loop, when
from quantkit.kernels.cpu.jit import Job, kernel
from quantkit.kernels.cpu.memory import GROUP
from quantkit.kernels.cpu.panel import Panel
from quantkit.kernels.cpu.tiles import Tile
from quantkit.kernels.cpu.unpack import CODINGS
from quantkit.kernels.cpu.values import Pointer, Rows, Value, minimum, target
from quantkit.reference.types import GGMLType

TILES_PER_JOB = 2
TOKENS_PER_JOB = 132  # a multiple of every batch size, and half of a full step
_FEW_TOKENS = 2


def token_blocks(tokens: int) -> int:
    return -(-tokens // TOKENS_PER_JOB)


@kernel("out")
def matmul(
    job: Job,
    out: Rows,
    addend: Rows,
    x: Rows,
    token_count: Pointer,
    weights: Pointer,
    rows: Value,
    blocks: Value,
    jobs_per_block: Value,
    *,
    ggml_type: GGMLType,
    tiled: bool,
) -> None:
    first_token, first_tile = (
        job.index // jobs_per_block * TOKENS_PER_JOB,
        job.index % jobs_per_block * TILES_PER_JOB,
    )
    tokens = minimum(token_count[0] - first_token, TOKENS_PER_JOB)
    out, addend = (sums.starting_at(first_token, first_tile * target().lanes) for sums in (out, addend))
    x = x.starting_at(first_token, 0)

    def tile(index: Value) -> Tile:
        return Tile(weights, rows, blocks, first_tile + index, ggml_type, tiled)

    with when(tokens <= _FEW_TOKENS):
        _multiply_few(out, addend, x, tokens, tile, blocks, ggml_type)
    with when(tokens > _FEW_TOKENS):
        _multiply_many(out, addend, x, tokens, tile, blocks, ggml_type, job.scratch)


def _group_stride(ggml_type: GGMLType) -> int:
    return RECORD_WORDS if ggml_type.is_quantized else GROUP


def _multiply_few(
    out: Rows,
    addend: Rows,
    x: Rows,
    tokens: Value,
    tile: Callable[[Value], Tile],
    blocks: Value,
    ggml_type: GGMLType,
) -> None:
    coding, lanes, values = CODINGS[ggml_type.name], target().lanes, block_values(ggml_type)
    for index in loop(0, TILES_PER_JOB):
        weights = tile(index)
        for token in loop(0, tokens):
            total = Variable(addend[token].load(index * lanes, lanes))
            for block in loop(0, blocks):
                for number, group in enumerate(coding.unpack(weights.block(block))):
                    weights.prefetch(block, number, values // coding.size)
                    record, first = divmod(number * coding.size, GROUP)
                    inputs = x[token] + (block * (values // GROUP) + record) * _group_stride(ggml_type)
                    accumulate([[total]], [group], [inputs], first, coding)
                    total.set(simd.in_turn(total.get()))
            out[token][index * lanes] = total.get()


def _multiply_many(
    out: Rows,
    addend: Rows,
    x: Rows,
    tokens: Value,
    tile: Callable[[Value], Tile],
    blocks: Value,
    ggml_type: GGMLType,
    scratch: Pointer,
) -> None:
    panel, records_per_block = Panel(scratch, ggml_type, TILES_PER_JOB), block_values(ggml_type) // GROUP
    passes = (blocks + panel.capacity - 1) // panel.capacity
    blocks_per_pass = (blocks + passes - 1) // passes
    for first_block in loop(0, blocks, blocks_per_pass):
        count = minimum(blocks - first_block, blocks_per_pass)
        for index in loop(0, TILES_PER_JOB):
            panel.fill(tile(index), first_block, count, index)
        so_far = addend.where(first_block.equals(0), out)
        columns = x.starting_at(0, first_block * records_per_block * _group_stride(ggml_type))
        for token, size in in_batches(0, tokens, (6, 3, 1) if target().has_avx512 else (4, 2, 1)):
            batch = [rows.starting_at(token, 0) for rows in (out, so_far, columns)]
            _multiply_panel(
                *batch, size=size, panel=panel, records=count * records_per_block, ggml_type=ggml_type
            )


def _multiply_panel(
    out: Rows, addend: Rows, x: Rows, *, size: int, panel: Panel, records: Value, ggml_type: GGMLType
) -> None:
    lanes, tiles, coding = target().lanes, range(TILES_PER_JOB), panel.coding
    sums = [[Variable(addend[token].load(tile * lanes, lanes)) for tile in tiles] for token in range(size)]
    for record in loop(0, records):
        inputs = [x[token] + record * _group_stride(ggml_type) for token in range(size)]
        for pointer in inputs:  # the next batch of tokens
            simd.prefetch(pointer + x.stride * size, 0, 4 * _group_stride(ggml_type))
        for part, first in enumerate(range(0, GROUP, coding.size)):
            groups = [panel.group(record * (GROUP // coding.size) + part, tile) for tile in tiles]
            accumulate(sums, groups, inputs, first, coding)
    for token, token_sums in enumerate(sums):
        for tile, total in enumerate(token_sums):
            out[token][tile * lanes] = total.get()
