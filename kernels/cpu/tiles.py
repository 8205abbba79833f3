"""Reads a tile of packed rows so that each vector lane holds one row.

Why      A dot product then needs no horizontal sum, and one instruction decodes the scales of all rows.
Tiled    Weights reordered once by `repack`, at the file's size. A tile holds the first block of all its rows,
         then the second, and so on. Inside, the same unit of all rows is adjacent, so one load fetches it,
         and units lie in the order that they are first read: the hardware prefetches only a steady stream.
Mapped   The file's own layout. Loads take 16 bytes of each row and transpose them, which costs a few shuffles
         and no memory. Lanes past the last row repeat it.
"""

from functools import cache
from itertools import accumulate

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from quantkit.kernels.common.recoded_types import RECODED_TYPES
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import loop
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.target import Target
from quantkit.kernels.cpu.compiler.values import (
    Index,
    Pointer,
    Value,
    concatenate,
    constant,
    minimum,
    target,
    tracing,
)
from quantkit.kernels.cpu.unpack import CODINGS
from quantkit.kernels.cpu.unpack.blocks import Block, block_bytes
from quantkit.kernels.cpu.unpack.lattices import LATTICES
from quantkit.kernels.cpu.unpack.recoded import recoded_units
from quantkit.reference.types import GGMLType

_WINDOW = 16
_PAGE, _STREAMS = 4096, 4


def _prefetch_distance() -> int:
    """As measured. Zen 4 prefetches well by itself, and Zen 3 gains most at 2 KB."""
    return {"znver4": 512, "znver5": 8192}.get(target().cpu, 2048)


class _Rehearsal(Block):
    """Notes the order in which units are read."""

    def __init__(self, ggml_type: GGMLType) -> None:
        super().__init__(ggml_type)
        self.sizes: dict[int, int] = {}

    def read(self, offset: int, size: int) -> Value:
        self.sizes.setdefault(offset, size)
        return constant(0, f"u{size}").broadcast(target().lanes)


@cache
def _places(ggml_type: GGMLType, cpu: Target) -> dict[tuple[int, int], int]:
    """For each (offset, size) that the type's unpack function reads, how many bytes it has read before."""
    rehearsal = _Rehearsal(ggml_type)
    with tracing(
        ir.IRBuilder(
            ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "rehearsal").append_basic_block()
        ),
        cpu,
    ):
        for group in CODINGS[ggml_type.name].unpack(rehearsal):
            list(group.words)
    return dict(zip(rehearsal.sizes.items(), accumulate(rehearsal.sizes.values(), initial=0), strict=False))


def byte_places(ggml_type: GGMLType, cpu: Target) -> NDArray[np.int32]:
    """For each byte of a block, where a tile has that of its first row, and how far on the next row's is.

    That distance is 0 for a byte that is not kept.
    """
    table = np.zeros((block_bytes(ggml_type), 2), np.int32)
    for (offset, size), place in _places(ggml_type, cpu).items():
        table[offset : offset + size] = [(place * cpu.lanes + byte, size) for byte in range(size)]
    return table


class _TiledBlock(Block):
    def __init__(self, ggml_type: GGMLType, start: Pointer) -> None:
        super().__init__(ggml_type)
        self._start = start

    def read(self, offset: int, size: int) -> Value:
        return self.at(offset, size).load(0, target().lanes)

    def at(self, offset: int, size: int) -> Pointer:
        place = _places(self.ggml_type, target())[offset, size]
        return (self._start + place * target().lanes).view(f"u{size}")

    def write(self, name: str, index: int, unit: Value) -> None:
        assert self.ggml_type.layout.fields
        size = unit.dtype.itemsize
        self.at(self.ggml_type.layout.fields[name][1] + index * size, size)[0] = unit


class _MappedBlock(Block):
    def __init__(self, ggml_type: GGMLType, rows: list[Pointer]) -> None:
        super().__init__(ggml_type)
        self._rows = rows
        self._words: dict[int, Value] = {}

    def read(self, offset: int, size: int) -> Value:
        if size == 8:
            low, high = (self._word(offset + part).astype(np.uint64) for part in (0, 4))
            return low | high << 32
        start = min(offset - offset % 4 if size < 4 else offset, block_bytes(self.ggml_type) - 4)
        return (self._word(start) >> 8 * (offset - start)).astype(f"u{size}")

    def _word(self, offset: int) -> Value:
        if offset not in self._words:
            start = offset
            while start + _WINDOW > block_bytes(self.ggml_type):  # the block may be the last of its array
                start -= 4
            pieces = [(row + start).view(np.uint32).load(0, 4) for row in self._rows]
            words = simd.transpose_quads([concatenate(pieces[first::4]) for first in range(4)])
            self._words.update(zip(range(start, start + _WINDOW, 4), words, strict=True))
        return self._words[offset]


class Tile:
    """Tile number `index` of a matrix of `rows` rows, each of `blocks` blocks."""

    def __init__(
        self, data: Pointer, rows: Value, blocks: Index, index: Value, ggml_type: GGMLType, tiled: bool
    ) -> None:
        lanes = target().lanes
        self._type, self._tiled = ggml_type, tiled
        self._row_bytes = blocks * block_bytes(ggml_type)
        self._block_bytes = lanes * block_bytes(ggml_type)  # of all the rows
        self._start = data + index * lanes * self._row_bytes
        numbers = [] if tiled else [minimum(index * lanes + lane, rows - 1) for lane in range(lanes)]
        self._rows = [data + number * self._row_bytes for number in numbers]

    def block(self, index: Index) -> Block:
        offset = index * block_bytes(self._type)
        if self._tiled:
            return _TiledBlock(self._type, self._start + offset * target().lanes)
        return _MappedBlock(self._type, [row + offset for row in self._rows])

    def start_of(self, index: Index) -> Pointer:
        """Of a block, if tiled. Else of as large a share of the tile's rows."""
        return self._start + index * self._block_bytes

    def prefetch(self, index: Index, part: int = 0, parts: int = 1) -> None:
        """Ask for a block's worth of later weights. Called part by part, it does not flood the load queue."""
        first, stop = simd.share_of_lines(self._block_bytes, part, parts)
        # Mapped rows are read side by side, so whole tiles are fetched: too much for the first level.
        ahead, level = (_prefetch_distance(), 1) if self._tiled else (2 * self._row_bytes * target().lanes, 2)
        simd.prefetch(self.start_of(index), ahead + first, stop - first, level=level)

    def stream(self, index: Index, part: int, parts: int) -> None:
        """Like `prefetch`, where memory sets the speed.

        Xeons with AMX read four pages side by side a third faster than one, so they get the lines of the
        next four pages in turns.
        """
        if not (self._tiled and target().has_amx):
            self.prefetch(index, part, parts)
            return
        span, line = _STREAMS * _PAGE, simd.CACHE_LINE
        for offset in range(*simd.share_of_lines(self._block_bytes, part, parts), line):
            later = self.start_of(index).address() + (span + offset)
            page, place = later // line % _STREAMS, later % span // (_STREAMS * line)
            simd.prefetch(Pointer.at((later & -span) + page * _PAGE + place * line, np.uint8), 0)


@kernel("tiles")
def repack(
    job: Job, tiles: Pointer, data: Pointer, rows: Value, blocks: Value, *, ggml_type: GGMLType, recode: bool
) -> None:
    """One job reorders one tile. To `recode` is to give it the type that `recoded_types.py` names."""
    stored = RECODED_TYPES[ggml_type.name] if recode else ggml_type
    tile = Tile(data, rows, blocks, job.index, ggml_type, tiled=False)
    for index in loop(0, blocks):
        block = tile.block(index)
        tile.prefetch(index)
        start = tiles + (job.index * blocks + index) * (block_bytes(stored) * target().lanes)
        copy = _TiledBlock(stored, start)
        if recode:
            for name, number, unit in recoded_units(LATTICES[ggml_type.name], block):
                copy.write(name, number, unit)
        else:
            for offset, size in _places(ggml_type, target()):
                copy.at(offset, size)[0] = block.read(offset, size)
