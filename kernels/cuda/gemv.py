"""The matmul of a few tokens. `src/gemv.cu` has the method."""

from dataclasses import dataclass

from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.cuda.splits import Result, splits_for
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Argument, Buffer, Launch, Rows, blocks_for, strided
from quantkit.kernels.gpu.matrix import FEW_TOKENS, Input, Matrix, Shape, span_bytes
from quantkit.reference.types import GGMLType

TOKENS = (1, 2, 4, FEW_TOKENS)
# In the order of `Preparation` in src/gemv.cu.
PREPARATIONS = ("as it is", "norm", "silu gate", "gelu gate")


@dataclass(frozen=True)
class Schedule:
    kernel: CudaKernel
    warps: int
    splits: int


def kernel_for(ggml_type: GGMLType, tokens: int) -> CudaKernel:
    """The more threads a block may have, the fewer registers each gets."""
    size = next(size for size in TOKENS if size >= tokens)
    loaded = span_bytes(ggml_type)
    threads = 256 if size > 1 else 640 if loaded <= 160 else 384
    return CudaKernel.of("gemv", threads, ggml_type, tokens=size)


def schedule(gpu: Gpu, shape: Shape, tokens: int, pairs: int, may_split: bool) -> Schedule:
    kernel = kernel_for(shape.ggml_type, tokens)
    blocks = pairs * shape.tiles
    splits = splits_for(shape, blocks, int(gpu.choices.gemv_fill * gpu.processors)) if may_split else 1
    spans = blocks_for(shape.spans, splits)
    most = max(2, kernel.threads // 32 // blocks_for(blocks * splits, gpu.processors))
    return Schedule(kernel, blocks_for(spans, blocks_for(spans, min(most, gpu.choices.gemv_warps))), splits)


def launches(
    gpu: Gpu,
    matrix: Matrix,
    x: Input,
    count: int,
    out: Rows,
    addend: Rows | None,
    workspace: Workspace,
    experts: Buffer | None = None,
    pairs_per_input: int = 1,
) -> list[Launch]:
    """`count` is of tokens, or with `experts` of pairs."""
    shape, (tokens, pairs) = matrix.shape, (1, count) if experts else (count, 1)
    plan = schedule(gpu, shape, tokens, pairs, may_split=x.norm is None)
    result = Result(out, addend, count, shape.rows, plan.splits)
    (parts,) = workspace.take(result.part_bytes)
    blocks = pairs * plan.splits * shape.tiles
    arguments = (
        *result.arguments(parts),
        *_input_arguments(x),
        *(tokens, matrix.data, shape.rows, shape.columns, plan.splits, experts, pairs_per_input),
    )
    return [Launch(plan.kernel, blocks, *arguments, threads=32 * plan.warps), *result.finish(parts)]


def _input_arguments(x: Input) -> tuple[Argument, ...]:
    assert x.floats
    assert not (x.norm and x.gate)
    preparation, other = "as it is", x.floats
    if x.norm:
        preparation, other = "norm", Rows(x.norm.gain, 0)
    elif x.gate:
        preparation, other = "gelu gate" if x.gate.gelu else "silu gate", x.gate.floats
    factors = (float(x.norm.epsilon if x.norm else 0), float(x.scale))
    return (*strided(x.floats), PREPARATIONS.index(preparation), *strided(other), *factors)
