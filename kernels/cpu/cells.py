"""Caches whose cells are read one by one, and the kernels that rotate, pool and store what goes into them."""

from typing import NamedTuple

import numpy as np

from quantkit.kernels.cpu.activations import to_codes
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import loop, when
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Index, Pointer, Rows, Value, maximum, minimum, select
from quantkit.kernels.cpu.recurrent import runs_of
from quantkit.kernels.cpu.rowwise import finish_row
from quantkit.kernels.cpu.shapes import CONV_CHANNELS, STATE_TILE
from quantkit.kernels.cpu.sparse_shapes import Cells

_BLOCK_BYTES = GROUP + 2


class Cache(NamedTuple):
    """One KV head of one sequence."""

    cells: Cells
    pages: Rows
    table: Pointer
    head: Index

    def cell(self, number: Value) -> Pointer:
        cells = self.cells
        last = number * cells.ratio + (cells.ratio - 1)
        place = last % cells.page // cells.ratio + self.head * cells.per_page
        return self.pages[self.table[last // cells.page]] + place * cells.cell_bytes


def expand(floats: Pointer, cell: Pointer, cells: Cells) -> None:
    """It reads and writes whole groups."""
    for group in loop(0, -(-cells.size // GROUP)):
        if cells.quantized:
            block = cell + group * _BLOCK_BYTES
            codes = block.view(np.int8).load(2, GROUP).astype(np.int32).astype(np.float32)
            floats[group * GROUP] = codes * simd.from_half(block.view(np.uint16)[0])
        else:
            floats[group * GROUP] = simd.from_half(cell.view(np.uint16).load(group * GROUP, GROUP))


@kernel("pages")
def store(
    job: Job,
    pages: Rows,
    x: Rows,
    positions: Pointer,
    sequences: Pointer,
    tables: Rows,
    kv_heads: Value,
    *,
    cells: Cells,
) -> None:
    """One job takes one KV head of one row, if that ends a block."""
    row, head = job.index // kv_heads, job.index % kv_heads
    with when(((positions[row] + 1) % cells.ratio).equals(0)):
        cell = Cache(cells, pages, tables[sequences[row]], head).cell(positions[row] // cells.ratio)
        floats = x[row] + head * cells.size
        if cells.quantized:
            for group in loop(0, cells.size // GROUP):
                codes, scale = to_codes(floats.load(group * GROUP, GROUP))
                block = cell + group * _BLOCK_BYTES
                block.view(np.uint16)[0], block.view(np.int8)[2] = simd.to_half(scale), codes.astype(np.int8)
        else:
            cell.view(np.uint16)[0] = simd.to_half(floats.load(0, cells.size))


@kernel("out", "quantized")
def rotate(
    job: Job,
    out: Rows,
    quantized: Rows,
    width: Value,
    x: Rows,
    table: Rows,
    size: Value,
    first: Value,
    *,
    count: int,
    distance: int,
    quantize: bool,
) -> None:
    """A row-wise kernel. `count` values of each head turn, by a row of `Rope.table`."""
    row = job.index
    partners = [i - distance if i // distance % 2 else i + distance for i in range(count)]
    for column in loop(0, width, GROUP):
        out[row][column] = x[row].load(column, GROUP)
    for column in loop(first, width, size):
        values = x[row].load(column, count)
        own = values * table[row].load(0, count)
        out[row][column] = simd.multiply_add(values.shuffle(partners), table[row].load(count, count), own)
    finish_row(out[row], quantized[row] if quantize else None, width)


@kernel("out", "states")
def pool(
    job: Job,
    out: Rows,
    states: Rows,
    runs: Rows,
    chains: Pointer,
    positions: Pointer,
    x: Rows,
    scores: Rows,
    bias: Pointer,
    width: Value,
    ratio: Value,
    *,
    halves: int,
    scored: bool,
) -> None:
    """Its runs and jobs are those of `recurrent.causal_conv`. A state is [half][3][width, padded]."""
    padded = (width + (GROUP - 1)) // GROUP * GROUP
    jobs = (padded + (CONV_CHANNELS - 1)) // CONV_CHANNELS
    begin = job.index % jobs * CONV_CHANNELS
    end = minimum(begin + CONV_CHANNELS, padded)

    def clear(state: Pointer) -> None:
        for column in loop(begin, end, GROUP):
            for part in range(3 * halves):
                state[part * padded + column] = simd.zeros(GROUP)

    for run in runs_of(runs, chains + job.index // jobs, states, clear):
        for row in loop(run.first, run.stop):
            before, place = run.before(row), positions[row] % ratio
            for column in loop(begin, end, STATE_TILE):
                kept = [before.load(part * padded + column, STATE_TILE) for part in range(3 * halves)]
                moved = [simd.zeros(STATE_TILE)] * 3 + kept
                kept = [select(place.equals(0), new, old) for new, old in zip(moved, kept, strict=False)]
                for half in range(halves):
                    (largest, total, sums), own = kept[3 * half : 3 * half + 3], half * width + column
                    score = simd.zeros(STATE_TILE)
                    if scored:
                        biases = bias.load(place * halves * width + own, STATE_TILE)
                        score = scores[row].load(own, STATE_TILE) + biases
                    largest = select(total > 0.0, largest, score)
                    best = maximum(score, largest)
                    fade, weight = simd.exp(largest - best), simd.exp(score - best)
                    total = simd.multiply_add(total, fade, weight)
                    sums = simd.multiply_add(x[row].load(own, STATE_TILE), weight, sums * fade)
                    for part, values in enumerate((best, total, sums), 3 * half):
                        run.after[part * padded + column] = values
                out[row][column] = sums / total
