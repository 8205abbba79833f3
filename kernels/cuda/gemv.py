"""The matmul of a few tokens. `src/gemv.cu` has the method."""

from dataclasses import dataclass

from quantkit.kernels.cuda import rowwise
from quantkit.kernels.cuda.quantized import Output, quantized_bytes
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.cuda.splits import Result, splits_for
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Argument, Buffer, Launch, Rows, blocks_for, strided
from quantkit.kernels.gpu.matrix import FEW_TOKENS, Input, Matrix, Shape, span_bytes
from quantkit.reference.types import GGMLType

TOKENS = (1, 2, 4, FEW_TOKENS)
# In the order of `Preparation` in src/gemv.cu.
PREPARATIONS = ("as it is", "norm", "silu gate", "gelu gate", "copy")
FORMAT = "int8"
"""Of the activations that it copies."""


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


def fuses(gpu: Gpu, shape: Shape) -> bool:
    """Whether each block takes floats. Quantized activations are by default made once, before it."""
    return gpu.choices.gemv_fuses or not shape.ggml_type.is_quantized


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
    """`count` is of tokens, or with `experts` of pairs. More than a few tokens take turns."""
    shape, inputs = matrix.shape, blocks_for(count, pairs_per_input)
    copies = not (fuses(gpu, shape) or x.norm or x.gate)
    scratch_bytes = (
        quantized_bytes(FORMAT, inputs, shape.columns) if copies and FORMAT not in x.prepared else 0
    )
    turns = []
    for first in range(0, 1 if experts else count, FEW_TOKENS):
        tokens, pairs = (1, count) if experts else (min(count - first, FEW_TOKENS), 1)
        plan = schedule(gpu, shape, tokens, pairs, may_split=x.norm is None)
        targets = out.from_row(first), addend and addend.from_row(first)
        turns.append((first, tokens, pairs, plan, Result(*targets, tokens * pairs, shape.rows, plan.splits)))
    parts, scratch = workspace.take(max(turn[-1].part_bytes for turn in turns), scratch_bytes)
    made, blocks = [], None
    if copies:
        blocks = Rows(x.prepared.get(FORMAT, scratch), quantized_bytes(FORMAT, 1, shape.columns) // 4)
    if scratch_bytes:
        assert x.floats
        made.append(rowwise.pick(Output(inputs, shape.columns, None, FORMAT, scratch), x.floats))
    for first, tokens, pairs, plan, result in turns:
        arguments = (
            *result.arguments(parts),
            *_input_arguments(x, blocks, first),
            *(tokens, matrix.data, shape.rows, shape.columns, plan.splits, experts, pairs_per_input),
        )
        grid = pairs * plan.splits * shape.tiles
        made += [Launch(plan.kernel, grid, *arguments, threads=32 * plan.warps), *result.finish(parts)]
    return made


def _input_arguments(x: Input, blocks: Rows | None, first: int) -> tuple[Argument, ...]:
    rows = blocks or x.floats
    assert rows
    assert not (x.norm and x.gate)
    preparation, other = "copy" if blocks else "as it is", rows
    if x.norm:
        preparation, other = "norm", Rows(x.norm.gain, 0)
    elif x.gate:
        preparation, other = "gelu gate" if x.gate.gelu else "silu gate", x.gate.floats
    factors = (float(x.norm.epsilon if x.norm else 0), float(x.scale))
    own, others = strided(rows.from_row(first)), strided(other.from_row(first))
    return (*own, PREPARATIONS.index(preparation), *others, *factors)
