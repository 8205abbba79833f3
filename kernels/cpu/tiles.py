"""Reads a tile of packed rows so that each vector lane holds one row.

Why      A dot product then needs no horizontal sum, and one instruction decodes the scales of all rows.
Tiled    Weights reordered once by `repack`, at the file's size. A tile holds the first block of all its rows,
         then the second, and so on. Inside, each field is cut into units of up to 4 bytes, and the same unit
         of all rows is adjacent: one load fetches it.
Mapped   The file's own layout. Loads take 16 bytes of each row and transpose them, which costs a few shuffles
         and no memory. Lanes past the last row repeat it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache

import numpy as np

from quantkit.kernels.cpu import simd
from quantkit.kernels.cpu.flow import loop
from quantkit.kernels.cpu.jit import Job, kernel
from quantkit.kernels.cpu.memory import GROUP
from quantkit.kernels.cpu.values import Index, Pointer, Value, concatenate, minimum, target
from quantkit.reference.types import GGMLType

_WINDOW = 16
_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class Field:
    offset: int
    size: int
    unit: int


def block_values(ggml_type: GGMLType) -> int:
    """Plain types have no blocks of their own, so they are read one group at a time."""
    return max(ggml_type.block_size, GROUP)


def block_bytes(ggml_type: GGMLType) -> int:
    return ggml_type.row_bytes(block_values(ggml_type))


@cache
def _fields(ggml_type: GGMLType) -> dict[str, Field]:
    if ggml_type.layout.fields is None:
        return {"values": Field(0, block_bytes(ggml_type), ggml_type.block_bytes)}
    return {
        name: Field(offset, dtype.itemsize, math.gcd(dtype.itemsize, 4))
        for name, (dtype, offset, *_) in ggml_type.layout.fields.items()
    }


class Block(ABC):
    """One block of every row of a tile."""

    def __init__(self, ggml_type: GGMLType) -> None:
        self.ggml_type = ggml_type

    @abstractmethod
    def _read(self, offset: int, size: int) -> Value: ...

    def unit(self, name: str, index: int = 0) -> Value:
        """Unsigned: a 32-bit word of the field, or all of it if it is shorter, or one plain value."""
        field = _fields(self.ggml_type)[name]
        assert index * field.unit < field.size
        return self._read(field.offset + index * field.unit, field.unit)

    def words(self, name: str, first: int, count: int) -> list[Value]:
        return [self.unit(name, first + index) for index in range(count)]

    def half(self, name: str) -> Value:
        return simd.from_half(self.unit(name))


class _TiledBlock(Block):
    def __init__(self, ggml_type: GGMLType, start: Pointer) -> None:
        super().__init__(ggml_type)
        self._start = start

    def _read(self, offset: int, size: int) -> Value:
        return (self._start + offset * target().lanes).view(f"u{size}").load(0, target().lanes)


class _MappedBlock(Block):
    def __init__(self, ggml_type: GGMLType, rows: list[Pointer]) -> None:
        super().__init__(ggml_type)
        self._rows = rows
        self._words: dict[int, Value] = {}

    def _read(self, offset: int, size: int) -> Value:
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
        self._start = data + index * lanes * self._row_bytes
        numbers = [] if tiled else [minimum(index * lanes + lane, rows - 1) for lane in range(lanes)]
        self._rows = [data + number * self._row_bytes for number in numbers]

    def block(self, index: Index) -> Block:
        offset = index * block_bytes(self._type)
        if self._tiled:
            return _TiledBlock(self._type, self._start + offset * target().lanes)
        return _MappedBlock(self._type, [row + offset for row in self._rows])

    def prefetch(self, index: Index, part: int = 0, parts: int = 1) -> None:
        """Ask for a block's worth of later weights. Called part by part, it does not flood the load queue."""
        size = block_bytes(self._type) * target().lanes
        lines = -(-size // simd.CACHE_LINE)
        first, stop = (lines * cut // parts * simd.CACHE_LINE for cut in (part, part + 1))
        ahead = _PREFETCH_BYTES if self._tiled else self._row_bytes * target().lanes
        simd.prefetch(self._start + index * size, ahead + first, stop - first)


@kernel("tiles")
def repack(
    job: Job, tiles: Pointer, data: Pointer, rows: Value, blocks: Value, *, ggml_type: GGMLType
) -> None:
    """One job reorders one tile."""
    lanes = target().lanes
    tile = Tile(data, rows, blocks, job.index, ggml_type, tiled=False)
    for index in loop(0, blocks):
        block = tile.block(index)
        tile.prefetch(index)
        start = tiles + (job.index * blocks + index) * (block_bytes(ggml_type) * lanes)
        for name, field in _fields(ggml_type).items():
            units = (start + field.offset * lanes).view(f"u{field.unit}")
            for unit in range(field.size // field.unit):
                units[unit * lanes] = block.unit(name, unit)
