"""The cuda backend's `MatrixKernels`: which kernel serves a shape, and how its work is split."""

from quantkit.kernels.cuda import routing, rowwise
from quantkit.kernels.cuda.gpu import Gpu, Workspace
from quantkit.kernels.cuda.launch import Argument, Buffer, Launch, Rows, blocks_for
from quantkit.kernels.cuda.matrix import (
    COLUMNS_PER_SPLIT,
    FEW_TOKENS,
    OUTPUT_BYTES,
    Input,
    Matrix,
    Shape,
    chunk_values,
)
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.reference.types import GGMLType

TILED = True

GEMV_TOKENS = (1, 2, 4, FEW_TOKENS)
REDUCE = CudaKernel("reduce", 256)

_THREADS = 128
_GEMM_TILES = _THREADS // 32


def dequantize_kernel(ggml_type: GGMLType) -> CudaKernel:
    return CudaKernel("dequantize", _THREADS, ggml_type)


def gather_kernel(ggml_type: GGMLType) -> CudaKernel:
    return CudaKernel("gather", 32, ggml_type)


def gemv_kernel(ggml_type: GGMLType, tokens: int) -> CudaKernel:
    return CudaKernel.of("gemv", 256, ggml_type, tokens=next(size for size in GEMV_TOKENS if size >= tokens))


def gemm_kernel(ggml_type: GGMLType, batch: int, architecture: int) -> CudaKernel:
    number = rowwise.format_number(_gemm_format(ggml_type, architecture))
    return CudaKernel.of("gemm", _THREADS, ggml_type, tokens=batch, format=number)


def _gemv_format(ggml_type: GGMLType) -> str:
    return "int8" if ggml_type.is_quantized else "f32"


def _gemm_format(ggml_type: GGMLType, architecture: int) -> str:
    if ggml_type.is_quantized:
        return "int8 as f16" if 70 <= architecture < 75 else "int8"
    first_with_tensor_cores = {"F16": 70, "BF16": 80}.get(ggml_type.name)
    return (
        ggml_type.name.lower()
        if first_with_tensor_cores and architecture >= first_with_tensor_cores
        else "f32"
    )


def gemm_batches(ggml_type: GGMLType, architecture: int) -> tuple[int, int]:
    """The tokens that a block takes, for few and for many. Shared memory holds fewer in float32."""
    return 16, 32 if _gemm_format(ggml_type, architecture) == "f32" else 64


def _batch_for(gpu: Gpu, shape: Shape, tokens: int) -> int:
    small, large = gemm_batches(shape.ggml_type, gpu.architecture)
    return large if 2 * tokens > large else small


def fuses(gpu: Gpu, shape: Shape, tokens: int) -> bool:
    return False


def input_format(gpu: Gpu, shape: Shape, tokens: int) -> str:
    return (
        _gemv_format(shape.ggml_type)
        if tokens <= FEW_TOKENS
        else _gemm_format(shape.ggml_type, gpu.architecture)
    )


def dequantize(gpu: Gpu, matrix: Matrix, out: Buffer, dtype: str) -> list[Launch]:
    shape, kind = matrix.shape, list(OUTPUT_BYTES).index(dtype)
    blocks = blocks_for(shape.tiles * shape.chunks, _THREADS // 32)
    kernel = dequantize_kernel(shape.ggml_type)
    return [Launch(kernel, blocks, out, kind, matrix.data, shape.rows, shape.columns, shape.chunks)]


def gather(gpu: Gpu, matrix: Matrix, numbers: Buffer, count: int, out: Rows) -> list[Launch]:
    shape, kernel = matrix.shape, gather_kernel(matrix.shape.ggml_type)
    blocks = blocks_for(count * shape.chunks, kernel.threads)
    return [
        Launch(
            kernel, blocks, *rowwise.strided(out), numbers, count, matrix.data, shape.columns, shape.chunks
        )
    ]


def matmul(
    gpu: Gpu, matrix: Matrix, x: Input, tokens: int, out: Rows, addend: Rows | None, workspace: Workspace
) -> list[Launch]:
    shape = matrix.shape
    product = _Product(matrix, x, tokens, input_format(gpu, shape, tokens), out, tokens, addend, workspace)
    if tokens <= FEW_TOKENS:
        product.reserve(shape.tiles, gpu.processors)
        return product.launches(gemv_kernel(shape.ggml_type, tokens), tokens, None, 1)
    batch = _batch_for(gpu, shape, tokens)
    batches = blocks_for(tokens, batch)
    product.reserve(batches * blocks_for(shape.tiles, _GEMM_TILES), 2 * gpu.processors)
    return product.launches(
        gemm_kernel(shape.ggml_type, batch, gpu.architecture), tokens, batches, None, None, 1
    )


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
    shape, inputs = matrix.shape, blocks_for(pairs, pairs_per_input)
    if not routing.is_worth_grouping(pairs, shape.experts):
        product = _Product(matrix, x, inputs, _gemv_format(shape.ggml_type), out, pairs, None, workspace)
        product.reserve(pairs * shape.tiles, gpu.processors)
        return product.launches(gemv_kernel(shape.ggml_type, 1), 1, experts, pairs_per_input)
    batch = _batch_for(gpu, shape, pairs // shape.experts)
    limit = routing.batch_limit(pairs, shape.experts, batch)
    product = _Product(
        matrix, x, inputs, _gemm_format(shape.ggml_type, gpu.architecture), out, pairs, None, workspace
    )
    order, batches = product.reserve(
        limit * blocks_for(shape.tiles, _GEMM_TILES), 2 * gpu.processors, 4 * pairs, 12 * limit
    )
    kernel = gemm_kernel(shape.ggml_type, batch, gpu.architecture)
    return [
        routing.group_pairs(experts, pairs, shape.experts, batch, order, batches),
        *product.launches(kernel, pairs, limit, batches, order, pairs_per_input),
    ]


class _Product:
    """What the GEMV and the GEMM share: records before the kernel, and a sum of its splits after it."""

    def __init__(
        self,
        matrix: Matrix,
        x: Input,
        inputs: int,
        form: str,
        out: Rows,
        outputs: int,
        addend: Rows | None,
        workspace: Workspace,
    ) -> None:
        self._matrix, self._x, self._inputs, self._form = matrix, x, inputs, form
        self._out, self._outputs, self._addend, self._workspace = out, outputs, addend, workspace

    def reserve(self, blocks: int, wanted_blocks: int, *extra_sizes: int) -> list[Buffer]:
        """Split the columns if `blocks` would leave the card idle, and take the scratch that is needed."""
        shape = self._matrix.shape
        most = shape.columns // max(COLUMNS_PER_SPLIT, chunk_values(shape.ggml_type))
        self._blocks, self._splits = blocks, max(1, min(wanted_blocks // blocks, most))
        part_bytes = 4 * self._splits * self._outputs * shape.rows if self._splits > 1 else 0
        record_bytes = (
            0
            if self._form in self._x.prepared
            else rowwise.record_bytes(self._form, self._inputs, shape.columns)
        )
        self._parts, self._records, *extras = self._workspace.take(part_bytes, record_bytes, *extra_sizes)
        return extras

    def launches(self, kernel: CudaKernel, tokens: int, *rest: Argument) -> list[Launch]:
        shape, splits, records = self._matrix.shape, self._splits, self._x.prepared.get(self._form)
        before, after, out, addend = [], [], rowwise.strided(self._out), rowwise.strided(self._addend)
        if records is None:
            records = self._records
            before = [
                rowwise.pick(
                    rowwise.Output(self._inputs, shape.columns, None, self._form, records), self._x.floats
                )
            ]
        size = self._outputs * shape.rows
        if splits > 1:
            after = [
                Launch(
                    REDUCE,
                    blocks_for(size, REDUCE.threads),
                    *out,
                    *addend,
                    self._parts,
                    self._outputs,
                    shape.rows,
                    splits,
                )
            ]
            out, addend = (self._parts, shape.rows), (None, 0)
        weights = (self._matrix.data, shape.rows, shape.columns)
        return [
            *before,
            Launch(
                kernel, self._blocks * splits, *out, size, *addend, records, tokens, *weights, splits, *rest
            ),
            *after,
        ]
