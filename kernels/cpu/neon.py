"""The products of `matmul.py` on Arm with `sdot`, in the registers of `neon_cells.py`.

One      A tile is unpacked four rows at a time, as eight would not fit in the registers. `smmla` would be
         half idle, so it is not used.
Many     Eight rows by four tokens are eight cells of float sums and eight of integer ones, which leaves half
         of the registers for operands. The panel has signed codes, in the order that its cells take them.
Same     Integer sums are exact and the float steps never differ, so all ways give the same bits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np

from quantkit.kernels.cpu.activations import Activations
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, in_batches, loop, when
from quantkit.kernels.cpu.compiler.memory import GROUP, X_BLOCK_WORDS
from quantkit.kernels.cpu.compiler.values import Index, Pointer, Rows, Value, concatenate, minimum, target
from quantkit.kernels.cpu.neon_cells import (
    LANES,
    Squares,
    Strips,
    Sum,
    barrier,
    empty_dot,
    hidden,
    quads,
    signed,
)
from quantkit.kernels.cpu.tiles import Tile
from quantkit.kernels.cpu.unpack import CODINGS, Coding, Group
from quantkit.kernels.cpu.unpack.blocks import Block, block_values
from quantkit.reference.types import GGMLType

_HALVES = 2
_TOKENS_AT_ONCE = (4, 2)
_PANEL_BYTES = 24 << 10


def multiply(
    out: Rows,
    x: Callable[[Value], Pointer],
    tokens: Value,
    tile: Callable[[Value], Tile],
    tiles: int,
    blocks: Value,
    ggml_type: GGMLType,
    scratch: Pointer,
) -> None:
    with when(tokens.equals(1)):
        for index in loop(0, tiles):
            _multiply_one(out[0] + index * target().lanes, x(tokens - 1), tile(index), blocks, ggml_type)
    with when(tokens > 1):
        _multiply_many(out, x, tokens, tile, blocks, _Panel(scratch, ggml_type, tiles))


def _stride(ggml_type: GGMLType) -> int:
    return X_BLOCK_WORDS if ggml_type.is_quantized else GROUP


class _Half(Block):
    """Four rows of a tile's eight."""

    def __init__(self, whole: Block, index: int) -> None:
        super().__init__(whole.ggml_type)
        self._whole, self._index = whole, index

    def read(self, offset: int, size: int) -> Value:
        return self._whole.read(offset, size).split(LANES)[self._index]


def _groups(weights: Tile, block: Value, ggml_type: GGMLType) -> Iterator[tuple[int, int, Group]]:
    """Each (half, index, group) of a block, while later weights are prefetched."""
    coding = CODINGS[ggml_type.name]
    count = block_values(ggml_type) // coding.size
    for half in range(_HALVES):
        for index, group in enumerate(coding.unpack(_Half(weights.block(block), half))):
            weights.prefetch(block, half * count + index, _HALVES * count)
            yield half, index, group


def _multiply_one(out: Pointer, x: Pointer, weights: Tile, blocks: Value, ggml_type: GGMLType) -> None:
    coding, x_blocks = CODINGS[ggml_type.name], block_values(ggml_type) // GROUP
    sums = [Sum(Variable(simd.zeros(LANES))) for _ in range(_HALVES)]
    for block in loop(0, blocks):
        for half, index, group in _groups(weights, block, ggml_type):
            x_block, first = divmod(index * coding.size, GROUP)
            _add_group(
                sums[half], group, x + (block * x_blocks + x_block) * _stride(ggml_type), first, coding
            )
            if x_blocks > 1 and (
                index % 2 or coding.largest != 15
            ):  # two groups of nibbles share their bytes
                sums[half].settle()
    for half, cell in enumerate(sums):
        out[half * LANES] = cell.total.get()


def _add_group(cell: Sum, group: Group, x_block: Pointer, first: int, coding: Coding) -> None:
    x, shape, dot, zero = Activations(x_block, first, coding.size), Strips(), empty_dot(coding), coding.zero
    if 0 < zero < 128:  # the codes fit in a signed byte, and this is cheaper than taking it off each word
        dot, zero = x.minus_sum_times(zero).split(LANES)[0], 0
    inputs = (word for quad in quads(x_block, first, coding) for word in shape.inputs([quad]))
    for word, repeated in zip(group.words, inputs, strict=True):
        dot = shape.add(dot, signed(word, zero), repeated)
    cell.add(dot, group.scale, None if group.scale is None or not x.ends_block else x.scale())
    if group.offset is not None:
        cell.add_product(group.offset, x.scaled_sum())


class _Panel:
    """Registers in the order [tile][group][line][cell]. The lines are each step, the scale and the offset."""

    def __init__(self, scratch: Pointer, ggml_type: GGMLType, tiles: int) -> None:
        self.ggml_type, self.tiles, self.coding = ggml_type, tiles, CODINGS[ggml_type.name]
        self.shape = Squares() if target().has_i8mm and ggml_type.is_quantized else Strips()
        self.cells = target().lanes // self.shape.rows
        lines = self.coding.word_count // self.shape.tokens + ggml_type.is_quantized + self.coding.has_offset
        self._start, self._group_words = scratch.view(np.float32), lines * self.cells * LANES
        self._groups_per_block = block_values(ggml_type) // self.coding.size
        self.capacity = _PANEL_BYTES // (4 * tiles * self._groups_per_block * self._group_words)

    def _start_of(self, tile: Index, group: Index) -> Pointer:
        return self._start + (tile * (self.capacity * self._groups_per_block) + group) * self._group_words

    def fill(self, tile: Value, source: Tile, first_block: Value, blocks: Value) -> None:
        for block in loop(0, blocks):
            for half, index, group in _groups(source, first_block + block, self.ggml_type):
                lines = self.shape.weights([signed(word, self.coding.zero) for word in group.words])
                lines += [self.shape.by_row(each) for each in (group.scale, group.offset) if each is not None]
                start = self._start_of(tile, block * self._groups_per_block + index)
                for line, registers in enumerate(lines):
                    for cell, register in enumerate(registers, half * len(registers)):
                        start[(line * self.cells + cell) * LANES] = register.view(np.float32)
                barrier()

    def lines(self, tile: Value, group: Value) -> Iterator[list[Value]]:
        start, size = self._start_of(tile, group), self.cells * LANES
        for line in range(0, self._group_words, size):
            yield [start.load(at, LANES) for at in range(line, line + size, LANES)]


def _multiply_many(
    out: Rows,
    x: Callable[[Value], Pointer],
    tokens: Value,
    tile: Callable[[Value], Tile],
    blocks: Value,
    panel: _Panel,
) -> None:
    stride, x_per_block = _stride(panel.ggml_type), block_values(panel.ggml_type) // GROUP
    for token in loop(0, tokens):
        out[token][0] = simd.zeros(panel.tiles * target().lanes)
    for first_block in loop(0, blocks, panel.capacity):
        count = minimum(blocks - first_block, panel.capacity)
        for index in loop(0, panel.tiles):
            panel.fill(index, tile(index), first_block, count)
        for token, size in in_batches(0, tokens + 1, _TOKENS_AT_ONCE):
            numbers = [minimum(token + i, tokens - 1) for i in range(size)]  # the last may repeat
            sources = [x(number) + first_block * x_per_block * stride for number in numbers]
            for index in loop(0, panel.tiles):
                # Left to itself, LLVM would step one index, and add it to each address for every load.
                cursors = [Variable(source.address()) for source in sources]
                with _in_registers(
                    [out[number] + index * target().lanes for number in numbers], panel
                ) as sums:
                    for x_block in loop(0, count * x_per_block):
                        inputs = [Pointer.at(cursor.get(), sources[0].dtype) for cursor in cursors]
                        for first in range(0, GROUP, panel.coding.size):
                            group = x_block * (GROUP // panel.coding.size) + first // panel.coding.size
                            _add_lines(sums, panel.lines(index, group), inputs, first, panel)
                        for cursor, source in zip(cursors, inputs, strict=True):
                            cursor.set(hidden((source + stride).address()))


def _teams(pointers: list[Pointer], shape: Strips) -> list[list[Pointer]]:
    """The tokens that share a cell."""
    return [pointers[first : first + shape.tokens] for first in range(0, len(pointers), shape.tokens)]


@contextmanager
def _in_registers(outs: list[Pointer], panel: _Panel) -> Iterator[list[list[Sum]]]:
    """The sums of one tile, as [team][cell]."""
    rows, teams = panel.shape.rows, _teams(outs, panel.shape)
    places = [[[out + cell * rows for out in team] for cell in range(panel.cells)] for team in teams]
    sums = [[Sum(Variable(concatenate([at.load(0, rows) for at in own]))) for own in row] for row in places]
    yield sums
    for own, cell in zip(chain(*places), chain(*sums), strict=True):
        for at, part in zip(own, cell.total.get().split(rows), strict=True):
            at[0] = part


def _add_lines(
    sums: list[list[Sum]], lines: Iterator[list[Value]], x_blocks: list[Pointer], first: int, panel: _Panel
) -> None:
    """One group of each token, which starts at value `first` of its block."""
    shape, coding, teams = panel.shape, panel.coding, _teams(x_blocks, panel.shape)
    dots = [[empty_dot(coding) for _ in row] for row in sums]
    loads = [zip(*(quads(x, first, coding) for x in team), strict=True) for team in teams]
    for loaded in zip(*loads, strict=True):
        for inputs in zip(*map(shape.inputs, loaded), strict=True):
            weights = next(lines)
            added = [
                [shape.add(dot, word, x) for dot, word in zip(row, weights, strict=True)]
                for row, x in zip(dots, inputs, strict=True)
            ]
            dots = [list(map(simd.in_turn, row)) for row in added]
    parts = [[Activations(x, first, coding.size) for x in team] for team in teams]
    scales = next(lines, None)
    for row, own, team in zip(sums, dots, parts, strict=True):
        x_scale = shape.by_token([x.scale() for x in team]) if scales and team[0].ends_block else None
        for index, (cell, dot) in enumerate(zip(row, own, strict=True)):
            cell.add(dot, scales[index] if scales else None, x_scale)
    for cell in chain(*sums):
        cell.settle()
    for offsets in lines:
        for row, team in zip(sums, parts, strict=True):
            x_sum = shape.by_token([x.scaled_sum() for x in team])
            for cell, offset in zip(row, offsets, strict=True):
                cell.add_product(offset, x_sum)
        for cell in chain(*sums):
            cell.settle()
