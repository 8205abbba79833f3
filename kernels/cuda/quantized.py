"""Activations in the forms that the matmuls take. `src/quantized.cuh` has the layouts."""

from dataclasses import dataclass

from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.launch import Argument, Buffer, Launch, Rows, blocks_for, strided

# The 32-bit words for 32 values, in the order of `Format` in src/quantized.cuh.
FORMATS = {None: 0, "int8": 12, "int8 as f16": 20, "f16": 20, "bf16": 20, "f32": 36, "panels": 16}

_PADDING = 256
_PANEL_ROWS = 256


def format_number(name: str | None) -> int:
    return list(FORMATS).index(name)


def quantized_bytes(name: str, rows: int, width: int) -> int:
    if name == "panels":
        rows = blocks_for(rows, _PANEL_ROWS) * _PANEL_ROWS
    return rows * blocks_for(width, _PADDING) * _PADDING // 32 * 4 * FORMATS[name]


@dataclass(frozen=True)
class Output:
    """Of a row-wise kernel. Quantized activations save the matmul after it a launch."""

    rows: int
    width: int
    floats: Rows | None
    format: str | None = None
    quantized: Buffer | None = None

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return (*strided(self.floats), self.quantized, format_number(self.format), self.width)

    def written_by(self, kernel: CudaKernel, *inputs: Argument) -> Launch:
        """With a thread to each 4 columns."""
        padding = _PADDING if self.format else 128
        threads = self.rows * blocks_for(self.width, padding) * padding // 4
        return Launch(kernel, blocks_for(threads, kernel.threads), *self.arguments, self.rows, *inputs)
