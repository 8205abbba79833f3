"""The matmul of many tokens. `src/gemm.cu` has the method for any card, and `src/wgmma.cu` that of 9.0."""

from dataclasses import dataclass

from quantkit.kernels.cuda import routing, rowwise
from quantkit.kernels.cuda.quantized import Output, format_number, quantized_bytes
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.cuda.splits import Result, splits_for
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows, blocks_for
from quantkit.kernels.gpu.matrix import Input, Matrix, Shape, span_values
from quantkit.kernels.gpu.paths import FastPath
from quantkit.reference.types import GGMLType

WGMMA_BATCHES = (64, 128, 256)
GROUPED_WGMMA_BATCHES = WGMMA_BATCHES[:2]

_BAND_ROWS = 128
_16_BIT_FORMATS = {"F16": ("f16", 70), "F8_E4M3": ("f16", 70), "BF16": ("bf16", 80)}
_WGMMA_STAGES = {64: 8, 128: 6, 256: 4}
_STEP_CYCLES = {64: 450, 128: 620, 256: 1100}


@dataclass(frozen=True)
class Schedule:
    kernel: CudaKernel
    batch: int
    splits: int


def mma_format(ggml_type: GGMLType, architecture: int) -> str:
    if ggml_type.is_quantized:
        return "int8 as f16" if 70 <= architecture < 75 else "int8"
    form, first_with_tensor_cores = _16_BIT_FORMATS.get(ggml_type.name, ("f32", 0))
    return form if architecture >= first_with_tensor_cores else "f32"


def mma_batches(ggml_type: GGMLType, architecture: int) -> tuple[int, int]:
    """The tokens that a block takes, for few and for many. Shared memory holds fewer in float32."""
    return 16, 32 if mma_format(ggml_type, architecture) == "f32" else 64


def mma_kernel(ggml_type: GGMLType, batch: int, architecture: int) -> CudaKernel:
    number = format_number(mma_format(ggml_type, architecture))
    is_light = batch <= 16 and ggml_type.is_quantized and architecture >= 75
    return CudaKernel.of("gemm", _BAND_ROWS, ggml_type, tokens=batch, format=number, light=is_light)


def has_wgmma(ggml_type: GGMLType, architecture: int) -> bool:
    """bf16 would lose bits of F16 and F32."""
    return architecture == 90 and ggml_type.name not in ("F16", "F32")


def wgmma_kernel(
    ggml_type: GGMLType, batch: int, most_stages: int = 8, *, grouped: bool = False
) -> CudaKernel:
    """The sums of the largest batch leave registers for only one warpgroup to fill the stages."""
    fillers = 2 if batch < 256 and span_values(ggml_type) > 64 else 1
    shared = min(_WGMMA_STAGES[batch], most_stages) * 128 * (_BAND_ROWS + batch) + 1024
    constants = {"tokens": batch, "grouped": grouped, "dynamic_shared": shared}
    return CudaKernel.of("wgmma", 128 * (2 + fillers), ggml_type, **constants)


def allows_wgmma(gpu: Gpu) -> bool:
    return gpu.capability == gpu.architecture == 90 and FastPath.WGMMA not in gpu.avoided


def takes_wgmma(gpu: Gpu, shape: Shape, tokens: int) -> bool:
    """For experts, count the pairs."""
    least = gpu.choices.wgmma_pairs * shape.experts if shape.experts > 1 else gpu.choices.wgmma_tokens
    return allows_wgmma(gpu) and has_wgmma(shape.ggml_type, gpu.architecture) and tokens >= least


def input_format(gpu: Gpu, shape: Shape, tokens: int) -> str:
    return "panels" if takes_wgmma(gpu, shape, tokens) else mma_format(shape.ggml_type, gpu.architecture)


def _mma_batch(gpu: Gpu, shape: Shape, tokens: int) -> int:
    small, large = mma_batches(shape.ggml_type, gpu.architecture)
    return min(gpu.choices.gemm_batch, large) or (large if 2 * tokens > large else small)


def mma_schedule(gpu: Gpu, shape: Shape, batch: int, batches: int) -> Schedule:
    blocks = batches * blocks_for(shape.rows, _BAND_ROWS)
    splits = splits_for(
        shape, blocks, int((2 if batch <= 16 else 1) * gpu.choices.gemm_fill * gpu.processors)
    )
    return Schedule(mma_kernel(shape.ggml_type, batch, gpu.architecture), batch, splits)


def _likely_batches(shape: Shape, tokens: int, batch: int) -> int:
    """Each expert has one at least, and leaves its last about half empty."""
    if shape.experts == 1:
        return blocks_for(tokens, batch)
    return max(shape.experts, tokens // batch + shape.experts // 2)


def wgmma_schedule(gpu: Gpu, shape: Shape, tokens: int, grouped: bool) -> Schedule:
    """Blocks run in waves, and a part-filled wave takes as long as a full one. So estimate each choice."""

    def cycles(choice: tuple[int, int]) -> float:
        batch, splits = choice
        units = _likely_batches(shape, tokens, batch) * blocks_for(shape.rows, _BAND_ROWS) * splits
        unit = blocks_for(shape.columns, 256 * splits) * 4 * _STEP_CYCLES[batch] + 25 * batch
        adding = 4000 + splits * tokens * shape.rows / 400 if splits > 1 else 0
        return blocks_for(units, gpu.processors) * unit + adding

    chosen, most = gpu.choices, splits_for(shape, 1, 8)
    known = GROUPED_WGMMA_BATCHES if grouped else WGMMA_BATCHES
    batches = [min(chosen.wgmma_batch, known[-1])] if chosen.wgmma_batch else known
    counts = [min(chosen.wgmma_splits, most)] if chosen.wgmma_splits else range(1, most + 1)
    batch, splits = min(((batch, splits) for batch in batches for splits in counts), key=cycles)
    return Schedule(wgmma_kernel(shape.ggml_type, batch, chosen.wgmma_stages, grouped=grouped), batch, splits)


def _schedule(gpu: Gpu, shape: Shape, tokens: int, *, grouped: bool) -> Schedule:
    if takes_wgmma(gpu, shape, tokens):
        return wgmma_schedule(gpu, shape, tokens, grouped)
    batch = _mma_batch(gpu, shape, tokens // shape.experts)
    return mma_schedule(gpu, shape, batch, routing.batch_limit(tokens, shape.experts, batch))


def _blocks(gpu: Gpu, shape: Shape, plan: Schedule, batches: int) -> int:
    """Those of wgmma stay on their processors."""
    units = batches * blocks_for(shape.rows, _BAND_ROWS) * plan.splits
    return min(units, gpu.processors) if plan.kernel.name == "wgmma" else units


def launches(
    gpu: Gpu, matrix: Matrix, x: Input, tokens: int, out: Rows, addend: Rows | None, workspace: Workspace
) -> list[Launch]:
    shape, plan = matrix.shape, _schedule(gpu, matrix.shape, tokens, grouped=False)
    quantized = _Quantized(x, input_format(gpu, shape, tokens), tokens, shape.columns)
    result, batches = Result(out, addend, tokens, shape.rows, plan.splits), blocks_for(tokens, plan.batch)
    parts, scratch = workspace.take(result.part_bytes, quantized.scratch_bytes)
    arguments = (
        *result.arguments(parts),
        quantized.found_in(scratch),
        tokens,
        *_weights(matrix),
        plan.splits,
    )
    product = Launch(plan.kernel, _blocks(gpu, shape, plan, batches), *arguments, batches, None, None, 1)
    return [*quantized.write(scratch), product, *result.finish(parts)]


def expert_launches(
    gpu: Gpu,
    matrix: Matrix,
    x: Input,
    pairs: int,
    out: Rows,
    workspace: Workspace,
    experts: Buffer,
    pairs_per_input: int,
) -> list[Launch]:
    shape, plan = matrix.shape, _schedule(gpu, matrix.shape, pairs, grouped=True)
    limit, form = routing.batch_limit(pairs, shape.experts, plan.batch), input_format(gpu, shape, pairs)
    quantized = _Quantized(x, form, blocks_for(pairs, pairs_per_input), shape.columns)
    result = Result(out, None, pairs, shape.rows, plan.splits)
    parts, scratch, order, batches = workspace.take(
        result.part_bytes, quantized.scratch_bytes, 4 * pairs, 12 * limit
    )
    blocks = _blocks(gpu, shape, plan, limit)
    arguments = (*result.arguments(parts), quantized.found_in(scratch), pairs, *_weights(matrix), plan.splits)
    return [
        routing.group_pairs(experts, pairs, shape.experts, plan.batch, order, batches),
        *quantized.write(scratch),
        Launch(plan.kernel, blocks, *arguments, limit, batches, order, pairs_per_input),
        *result.finish(parts),
    ]


def _weights(matrix: Matrix) -> tuple[Buffer, int, int]:
    return matrix.data, matrix.shape.rows, matrix.shape.columns


class _Quantized:
    """The input in the format that a kernel takes: as it was prepared, or else converted into scratch."""

    def __init__(self, x: Input, form: str, rows: int, width: int) -> None:
        assert (x.norm, x.gate, x.scale) == (None, None, 1)
        self._x, self._form, self._rows, self._width = x, form, rows, width
        self.scratch_bytes = 0 if form in x.prepared else quantized_bytes(form, rows, width)

    def found_in(self, scratch: Buffer) -> Buffer:
        return self._x.prepared.get(self._form, scratch)

    def write(self, scratch: Buffer) -> list[Launch]:
        if not self.scratch_bytes:
            return []
        assert self._x.floats
        return [rowwise.pick(Output(self._rows, self._width, None, self._form, scratch), self._x.floats)]
