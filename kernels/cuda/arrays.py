"""A GPU backend's operations on whole arrays, which are uploaded for the call if they are not there."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError
from quantkit.kernels.cuda.upload import Packed, place
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Buffer, Rows
from quantkit.kernels.gpu.matrix import (
    GPU_TYPES,
    OUTPUT_BYTES,
    Input,
    Matrix,
    MatrixKernels,
    Shape,
    span_values,
)
from quantkit.reference.decode import decode
from quantkit.reference.types import TYPES_BY_NAME, GGMLType

_VALUES_PER_PASS = 1 << 25


def on_gpu_type(data: NDArray[np.uint8], ggml_type: GGMLType) -> tuple[NDArray[np.uint8], GGMLType]:
    """F64 and the integer types have no GPU kernels; the host casts them to F32."""
    if ggml_type in GPU_TYPES:
        return data, ggml_type
    return decode(data, ggml_type).view(np.uint8), TYPES_BY_NAME["F32"]


class GpuBackend:
    def __init__(self, gpu: Gpu, kernels: MatrixKernels) -> None:
        self.gpu = gpu
        self.kernels = kernels

    def matrix(self, data: Packed, shape: Shape) -> Matrix:
        matrix = Matrix(shape, self.gpu.allocate(shape.tiled_bytes, "the weights"))
        place(self.gpu, matrix.data, data, shape, Workspace(self.gpu))
        return matrix

    def dequantize(self, data: NDArray[np.uint8], ggml_type: GGMLType, dtype: str = "f32") -> NDArray[Any]:
        """f16 and bf16 come as their bits."""
        data, ggml_type = on_gpu_type(data, ggml_type)
        shape = (*data.shape[:-1], ggml_type.columns(data.shape[-1]))
        flat, values = (
            data.reshape(-1),
            np.empty(math.prod(shape), np.float32 if dtype == "f32" else np.uint16),
        )
        for first in range(0, len(values), _VALUES_PER_PASS):
            part = values[first : first + _VALUES_PER_PASS]
            packed = flat[ggml_type.row_bytes(first) : ggml_type.row_bytes(first + len(part))]
            out = self.gpu.allocate(part.nbytes)
            self.dequantize_into(out, self.gpu.upload(packed), ggml_type, dtype)
            part[:] = self.gpu.download(out, part.shape, part.dtype)
        return values.reshape(shape)

    def dequantize_into(self, out: Buffer, data: Buffer, ggml_type: GGMLType, dtype: str = "f32") -> None:
        """Rows do not matter here, so each span is made a row: no shape then wastes a tile on padding."""
        count, width = ggml_type.columns(data.size), span_values(ggml_type)
        whole = count - count % width
        for first, rows, columns in ((0, whole // width, width), (whole, 1, count - whole)):
            if rows * columns:
                shape = Shape(ggml_type, rows, columns)
                matrix = self.matrix(data.part(ggml_type.row_bytes(first), shape.file_bytes), shape)
                part = out.part(first * OUTPUT_BYTES[dtype], rows * columns * OUTPUT_BYTES[dtype])
                self.gpu.run(self.kernels.dequantize(self.gpu, matrix, part, dtype))

    def gather(
        self, numbers: NDArray[np.int64], data: NDArray[np.uint8], ggml_type: GGMLType
    ) -> NDArray[np.float32]:
        matrix = self._matrix_of(data, ggml_type)
        shape = (len(numbers), matrix.shape.columns)
        out, indices = self._rows(*shape), self._indices(numbers, len(data))
        self.gpu.run(self.kernels.gather(self.gpu, matrix, indices, len(numbers), out))
        return self.gpu.download(out.buffer, shape, np.float32)

    def matmul(
        self, x: NDArray[np.float32], data: NDArray[np.uint8], ggml_type: GGMLType
    ) -> NDArray[np.float32]:
        out = self._rows(len(x), len(data))
        self.matmul_into(out.buffer, self.gpu.upload(x), len(x), self._matrix_of(data, ggml_type))
        return self.gpu.download(out.buffer, (len(x), len(data)), np.float32)

    def matmul_into(self, out: Buffer, x: Buffer, tokens: int, matrix: Matrix) -> None:
        inputs, outputs = Input(Rows(x, matrix.shape.columns)), Rows(out, matrix.shape.rows)
        self.gpu.run(
            self.kernels.matmul(self.gpu, matrix, inputs, tokens, outputs, None, Workspace(self.gpu))
        )

    def expert_matmul(
        self, x: NDArray[np.float32], data: NDArray[np.uint8], ggml_type: GGMLType, experts: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        """Give [tokens, used, rows] for `experts` [tokens, used] and `data` [experts, rows, row_bytes].

        `x` is [tokens, columns], or [tokens, used, columns] if each expert has its own input.
        """
        matrix, out = self._matrix_of(data, ggml_type), self._rows(experts.size, data.shape[1])
        inputs, indices = Input(Rows(self.gpu.upload(x), x.shape[-1])), self._indices(experts, len(data))
        pairs = (experts.size, experts.shape[1] if x.ndim == 2 else 1)
        self.gpu.run(
            self.kernels.expert_matmul(self.gpu, matrix, inputs, indices, *pairs, out, Workspace(self.gpu))
        )
        return self.gpu.download(out.buffer, (*experts.shape, data.shape[1]), np.float32)

    def _matrix_of(self, data: NDArray[np.uint8], ggml_type: GGMLType) -> Matrix:
        data, ggml_type = on_gpu_type(data, ggml_type)
        *experts, rows, row_bytes = data.shape
        return self.matrix(
            data.reshape(-1, row_bytes), Shape(ggml_type, rows, ggml_type.columns(row_bytes), *experts)
        )

    def _rows(self, count: int, width: int) -> Rows:
        return Rows(self.gpu.allocate(4 * count * width, "the result"), width)

    def _indices(self, numbers: NDArray[np.int64], limit: int) -> Buffer:
        if numbers.min() < 0 or numbers.max() >= limit:
            raise ArgumentError(f"An index is outside the weights. Use indices from 0 to {limit - 1:,}.")
        return self.gpu.upload(numbers.astype(np.int32))
