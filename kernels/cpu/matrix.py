"""A stack of weight matrices as the kernels take it: in the file's layout, or reordered into tiles."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.common.recoded_types import RECODED_TYPES
from quantkit.kernels.cpu import matmul, tiles
from quantkit.kernels.cpu.compiler.jit import Call
from quantkit.kernels.cpu.compiler.memory import GROUP, aligned_zeros, round_up, tiled_bytes, zero_rows
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.dequantize import gather_rows
from quantkit.kernels.cpu.parallel.machine import usable_cores
from quantkit.kernels.cpu.parallel.placement import first_touch
from quantkit.kernels.cpu.parallel.program import run_once
from quantkit.kernels.cpu.shapes import Batches
from quantkit.kernels.cpu.unpack.blocks import block_values
from quantkit.reference.types import GGMLType

_REPACK_BYTES = 32 << 20  # the most that is in memory twice
_cores = cache(usable_cores)


@dataclass(frozen=True)
class Matrix:
    data: NDArray[np.uint8]
    """One row for each matrix of the stack: an expert, a head, or the only one."""
    ggml_type: GGMLType
    rows: int
    """Of each matrix."""
    columns: int
    tiled: bool = False

    @classmethod
    def of(cls, data: NDArray[np.uint8], ggml_type: GGMLType, count: int = 1) -> "Matrix":
        """Use [rows, row_bytes] in place. Only plain rows that end inside a group are copied, to pad them."""
        columns = ggml_type.columns(data.shape[1])
        if padding := ggml_type.row_bytes(round_up(columns, GROUP)) - data.shape[1]:
            data = np.pad(data, ((0, 0), (0, padding)))
        return cls(np.ascontiguousarray(data).reshape(count, -1), ggml_type, len(data) // count, columns)

    @property
    def _blocks(self) -> int:
        return round_up(self.columns, GROUP) // block_values(self.ggml_type)

    @property
    def jobs(self) -> int:
        """Of a matmul, for each batch."""
        return -(-self.rows // (matmul.TILES_PER_JOB * current_target().lanes))

    def repacked(
        self,
        threads: int,
        into: NDArray[np.uint8] | None = None,
        consumed: Callable[[int], None] | None = None,
        *,
        recode: bool = False,
    ) -> "Matrix":
        """Reorder into tiles, telling `consumed` how many bytes of the source are done with."""
        stored = RECODED_TYPES[self.ggml_type.name] if recode else self.ggml_type
        shape = len(self.data), tiled_bytes(stored, self.rows, self.columns)
        into = aligned_zeros(shape, np.uint8) if into is None else into.reshape(shape)
        job_rows = matmul.TILES_PER_JOB * current_target().lanes
        first_touch(into, self.jobs, shape[1] // round_up(self.rows, GROUP) * job_rows, threads)
        row_bytes = self.data.shape[1] // self.rows
        step = round_up(_REPACK_BYTES // row_bytes + 1, GROUP)
        runs = (
            len(self.data) if self.rows % GROUP else 1
        )  # with no padding between them, a stack is one matrix
        for run, (out, data) in enumerate(
            zip(into.reshape(runs, -1), self.data.reshape(runs, -1), strict=True)
        ):
            for start in range(0, len(data), step * row_bytes):
                rows = min(step, (len(data) - start) // row_bytes)
                ends = out[start // self.ggml_type.block_bytes * stored.block_bytes :], data[start:]
                call = tiles.repack(*ends, rows, self._blocks, ggml_type=self.ggml_type, recode=recode)
                run_once(call, round_up(rows, GROUP) // current_target().lanes, threads)
                if consumed:
                    consumed(run * len(data) + start + rows * row_bytes)
        return replace(self, data=into, ggml_type=stored, tiled=True)

    def multiply(
        self,
        out: NDArray[np.float32],
        x: NDArray[Any],
        batches: Batches,
        *,
        addend: NDArray[np.float32] | None = None,
        scale: float = 1.0,
        head_stride: int = 0,
    ) -> Call:
        """With `head_stride`, each matrix reads that much further into x, and writes beside the last."""
        if addend is None:
            addend = zero_rows(out)
        shape = self.rows, self._blocks, self.jobs
        steps = head_stride // GROUP, round_up(self.rows, GROUP) if head_stride else 0
        inputs = addend, float(scale), x, batches.sources, batches.table, self.data
        constants = {"ggml_type": self.ggml_type, "tiled": self.tiled, "cores": _cores()}
        return matmul.matmul(out, *inputs, *shape, *steps, **constants)

    def gather(self, out: NDArray[np.float32], numbers: NDArray[np.int64]) -> Call:
        return gather_rows(
            out, numbers, self.data[0], self._blocks, ggml_type=self.ggml_type, tiled=self.tiled
        )
