"""The cuda backend's `MatrixKernels`: which kernel serves a shape."""

from dataclasses import replace

from quantkit.kernels.cuda import gemm, gemv
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows, blocks_for, strided
from quantkit.kernels.gpu.matrix import FEW_TOKENS, OUTPUT_BYTES, Input, Matrix, Shape
from quantkit.kernels.gpu.paths import takes_gemv
from quantkit.reference.types import GGMLType


def dequantize_kernel(ggml_type: GGMLType) -> CudaKernel:
    return CudaKernel.of("dequantize", 128, ggml_type)


def gather_kernel(ggml_type: GGMLType) -> CudaKernel:
    return CudaKernel("gather", 32, ggml_type)


def fuses(gpu: Gpu, shape: Shape, tokens: int) -> bool:
    """The GEMV does."""
    return takes_gemv(gpu.avoided, gpu.choices.is_few(tokens, shape.experts))


def input_format(gpu: Gpu, shape: Shape, tokens: int) -> str | None:
    return None if fuses(gpu, shape, tokens) else gemm.input_format(gpu, shape, tokens)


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
    if not fuses(gpu, matrix.shape, tokens):
        return gemm.launches(gpu, matrix, x, tokens, out, addend, workspace)
    launches = gemv.launches(gpu, matrix, x, min(tokens, FEW_TOKENS), out, addend, workspace)
    for first in range(FEW_TOKENS, tokens, FEW_TOKENS):  # where the GEMM is avoided, or slower
        gate = x.gate and replace(x.gate, floats=x.gate.floats.from_row(first))
        part = replace(x, floats=x.floats and x.floats.from_row(first), gate=gate)
        results = out.from_row(first), addend and addend.from_row(first)
        launches += gemv.launches(gpu, matrix, part, min(tokens - first, FEW_TOKENS), *results, workspace)
    return launches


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
    if not fuses(gpu, matrix.shape, pairs):
        return gemm.expert_launches(gpu, matrix, x, pairs, out, workspace, experts, pairs_per_input)
    return gemv.launches(gpu, matrix, x, pairs, out, None, workspace, experts, pairs_per_input)
