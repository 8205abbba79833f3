"""The cuda backend's `MatrixKernels`: which kernel serves a shape."""

from quantkit.kernels.cuda import gemm, gemv
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows, blocks_for, strided
from quantkit.kernels.gpu.matrix import OUTPUT_BYTES, Input, Matrix, Shape
from quantkit.kernels.gpu.paths import takes_gemv
from quantkit.reference.types import GGMLType


def dequantize_kernel(ggml_type: GGMLType) -> CudaKernel:
    return CudaKernel.of("dequantize", 128, ggml_type)


def gather_kernel(ggml_type: GGMLType) -> CudaKernel:
    return CudaKernel("gather", 32, ggml_type)


def _is_gemv(gpu: Gpu, shape: Shape, tokens: int) -> bool:
    return takes_gemv(gpu.avoided, gpu.choices.is_few(tokens, shape.experts))


def fuses(gpu: Gpu, shape: Shape, tokens: int) -> bool:
    return _is_gemv(gpu, shape, tokens) and gemv.fuses(gpu, shape)


def input_format(gpu: Gpu, shape: Shape, tokens: int) -> str | None:
    if not _is_gemv(gpu, shape, tokens):
        return gemm.input_format(gpu, shape, tokens)
    return None if gemv.fuses(gpu, shape) else gemv.FORMAT


def dequantize(gpu: Gpu, matrix: Matrix, out: Buffer, dtype: str) -> list[Launch]:
    shape, kernel = matrix.shape, dequantize_kernel(matrix.shape.ggml_type)
    blocks, kind = (
        blocks_for(shape.tiles * shape.spans, kernel.threads // 32),
        list(OUTPUT_BYTES).index(dtype),
    )
    return [Launch(kernel, blocks, out, kind, matrix.data, shape.rows, shape.columns)]


def gather(gpu: Gpu, matrix: Matrix, numbers: Buffer, count: int, out: Rows) -> list[Launch]:
    shape, kernel = matrix.shape, gather_kernel(matrix.shape.ggml_type)
    blocks = blocks_for(count * shape.spans, kernel.threads)
    return [Launch(kernel, blocks, *strided(out), numbers, count, matrix.data, shape.columns)]


def matmul(
    gpu: Gpu, matrix: Matrix, x: Input, tokens: int, out: Rows, addend: Rows | None, workspace: Workspace
) -> list[Launch]:
    if not _is_gemv(gpu, matrix.shape, tokens):
        return gemm.launches(gpu, matrix, x, tokens, out, addend, workspace)
    return gemv.launches(gpu, matrix, x, tokens, out, addend, workspace)


def expert_matmul(
    gpu: Gpu,
    matrix: Matrix,
    x: Input,
    experts: Buffer,
    pairs: int,
    pairs_per_input: int,
    out: Rows,
    workspace: Workspace,
) -> list[Launch]:
    if not _is_gemv(gpu, matrix.shape, pairs):
        return gemm.expert_launches(gpu, matrix, x, pairs, out, workspace, experts, pairs_per_input)
    return gemv.launches(gpu, matrix, x, pairs, out, None, workspace, experts, pairs_per_input)
