"""A weight matrix as the kernels take it: in the file's layout, or reordered into tiles."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu import matmul, tiles
from quantkit.kernels.cpu.blocks import block_values
from quantkit.kernels.cpu.dequantize import gather_rows
from quantkit.kernels.cpu.jit import Call
from quantkit.kernels.cpu.memory import GROUP, aligned_zeros, round_up
from quantkit.kernels.cpu.program import run_once
from quantkit.kernels.cpu.target import current_target
from quantkit.reference.types import GGMLType

_REPACK_BYTES = 32 << 20  # the most that is in memory twice


def tiled_bytes(ggml_type: GGMLType, rows: int, columns: int) -> int:
    return round_up(round_up(rows, GROUP) * ggml_type.row_bytes(round_up(columns, GROUP)), 128)


@dataclass(frozen=True)
class Matrix:
    data: NDArray[np.uint8]
    ggml_type: GGMLType
    rows: int
    columns: int
    tiled: bool = False

    @classmethod
    def of(cls, data: NDArray[np.uint8], ggml_type: GGMLType) -> "Matrix":
        """Use [rows, row_bytes] in place. Only plain rows that end inside a group are copied, to pad them."""
        columns = ggml_type.columns(data.shape[1])
        if padding := ggml_type.row_bytes(round_up(columns, GROUP)) - data.shape[1]:
            data = np.pad(data, ((0, 0), (0, padding)))
        return cls(np.ascontiguousarray(data).reshape(-1), ggml_type, len(data), columns)

    @property
    def _blocks(self) -> int:
        return round_up(self.columns, GROUP) // block_values(self.ggml_type)

    @property
    def jobs(self) -> int:
        """Of a matmul, for each block of tokens."""
        return -(-self.rows // (matmul.TILES_PER_JOB * current_target().lanes))

    def repacked(
        self,
        threads: int,
        into: NDArray[np.uint8] | None = None,
        consumed: Callable[[int], None] | None = None,
    ) -> "Matrix":
        """Reorder into tiles, telling `consumed` how many bytes of the source are done with."""
        if into is None:
            into = aligned_zeros((tiled_bytes(self.ggml_type, self.rows, self.columns),), np.uint8)
        row_bytes = len(self.data) // self.rows
        step = round_up(_REPACK_BYTES // row_bytes + 1, GROUP)
        for first in range(0, self.rows, step):
            start, rows = first * row_bytes, min(step, self.rows - first)
            call = tiles.repack(into[start:], self.data[start:], rows, self._blocks, ggml_type=self.ggml_type)
            run_once(call, round_up(rows, GROUP) // current_target().lanes, threads)
            if consumed:
                consumed(start + rows * row_bytes)
        return replace(self, data=into, tiled=True)

    def multiply(
        self,
        out: NDArray[np.float32],
        addend: NDArray[np.float32] | None,
        x: NDArray[Any],
        tokens: NDArray[np.int64],
    ) -> Call:
        if addend is None:
            addend = np.broadcast_to(np.zeros(out.shape[1], np.float32), out.shape)
        shape = (self.rows, self._blocks, self.jobs)
        return matmul.matmul(
            out, addend, x, tokens, self.data, *shape, ggml_type=self.ggml_type, tiled=self.tiled
        )

    def gather(self, out: NDArray[np.float32], numbers: NDArray[np.int64]) -> Call:
        return gather_rows(out, numbers, self.data, self._blocks, ggml_type=self.ggml_type, tiled=self.tiled)
