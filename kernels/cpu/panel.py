"""Unpacked weights in a thread's scratch, small enough to stay in the first-level cache."""

from collections.abc import Callable

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import loop
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Index, Pointer, Value, target
from quantkit.kernels.cpu.tiles import Tile
from quantkit.kernels.cpu.unpack import CODINGS, Group
from quantkit.kernels.cpu.unpack.blocks import block_values
from quantkit.reference.types import GGMLType

PANEL_BYTES = 24 << 10


class Panel:
    """Vectors in the order [group][tile][words, scale, offset]. Past PANEL_BYTES are the blocks' units."""

    def __init__(self, scratch: Pointer, ggml_type: GGMLType, tiles: int = 1) -> None:
        self.coding = CODINGS[ggml_type.name]
        self._start = scratch.view(np.float32)
        self._tiles = tiles
        self._quantized = ggml_type.is_quantized
        self._vectors = self.coding.word_count + self._quantized + self.coding.has_offset
        self._groups_per_block = block_values(ggml_type) // self.coding.size

    @property
    def capacity(self) -> int:
        """In blocks."""
        return PANEL_BYTES // (self._groups_per_block * self._tiles * self._vectors * 4 * target().lanes)

    def start_of(self, group: Index, tile: Index) -> Pointer:
        return self._start + (group * self._tiles + tile) * (self._vectors * target().lanes)

    def fill(
        self,
        source: Tile,
        first_block: Index,
        blocks: Index,
        tile: Index = 0,
        prepare: Callable[[Group], Group] = lambda group: group,
    ) -> None:
        for block in loop(0, blocks):
            for index, group in enumerate(
                map(prepare, self.coding.unpack(source.block(block + first_block)))
            ):
                source.prefetch(block + first_block, index, self._groups_per_block)
                start = self.start_of(block * self._groups_per_block + index, tile)
                factors = [factor for factor in (group.scale, group.offset) if factor is not None]
                for position, vector in enumerate([*group.words, *factors]):
                    start[position * target().lanes] = vector.view(np.float32)
                simd.in_turn(vector)  # or LLVM would unpack far ahead, and spill
            if group.unit is not None:
                self._unit_place(block, tile)[0] = group.unit

    def _unit_place(self, block: Index, tile: Index) -> Pointer:
        return self._start + PANEL_BYTES // 4 + (block * self._tiles + tile) * target().lanes

    def units(self, block: Index) -> list[Value]:
        """Of each tile."""
        return [self._unit_place(block, tile).load(0, target().lanes) for tile in range(self._tiles)]

    def groups(self, x_block: Index) -> list[list[Group]]:
        """Those of 32 columns, as [part][tile]."""
        parts = GROUP // self.coding.size
        return [
            [self._group(x_block * parts + part, tile) for tile in range(self._tiles)]
            for part in range(parts)
        ]

    def _group(self, index: Index, tile: int) -> Group:
        start, lanes, count = self.start_of(index, tile), target().lanes, self.coding.word_count
        words = start.view(np.uint32) if self._quantized or self.coding.in_pairs else start
        factors = [start.load(position * lanes, lanes) for position in range(count, self._vectors)]
        return Group((words.load(position * lanes, lanes) for position in range(count)), *factors)

    def write_row(self, out: Pointer, lane: Value) -> None:
        """Write the float32 weights of one lane of the first block, with the reference's bits."""
        coding, lanes = self.coding, target().lanes
        for index in loop(0, self._groups_per_block):
            start = self.start_of(index, 0) + lane
            if coding.in_pairs:
                for position in loop(0, GROUP // 2):
                    pair = start[position * lanes].view(np.uint16)
                    out[2 * position] = (pair.astype(np.uint32) << 16).view(np.float32)
                continue
            if not self._quantized:
                for position in loop(0, GROUP):
                    out[position] = start[position * lanes]
                continue
            words = Value.from_lanes([start[position * lanes] for position in range(coding.word_count)])
            codes = words.view(np.uint8).astype(np.int32) - coding.zero
            weights = codes.astype(np.float32) * start[coding.word_count * lanes]
            if coding.has_offset:
                weights += start[(coding.word_count + 1) * lanes]
            out[index * coding.size] = weights
