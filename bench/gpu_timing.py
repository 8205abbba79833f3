"""Checks and then times one kernel on the GPU. Each public function is a task for a worker.

Big matrices repeat a few random rows, so that they are made on the card and checked in full against a small
reference. The counts of those rows are prime, so that no tile or batch holds the same rows as its neighbour.
"""

import importlib
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.gpu_run import Card, Sizes
from quantkit.kernels.backends import Choice
from quantkit.kernels.cuda import gemv, products
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Buffer, Kernel, Launch, Rows, blocks_for
from quantkit.kernels.gpu.matrix import Input, Matrix, Shape
from quantkit.kernels.harness import gpu_backend
from quantkit.kernels.tuning.rig import repeated
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import GGMLType, type_named
from tests.kernels.harness import nmse

GEMM_TYPE = "Q4_K"

_DISTINCT_ROWS, _DISTINCT_TOKENS = 67, 19
_CHECKED_BYTES = 16 << 20
# Rounding both operands and the result to fp16 leaves about 1e-7, and cuBLAS may add its splits up in fp16.
_TORCH_NMSE = 1e-5


@dataclass(frozen=True)
class Timing:
    seconds: float
    """The median."""
    spread: float
    """From the fastest sample to the slowest, as a share of the median."""
    bytes: int

    @property
    def speed(self) -> float:
        return self.bytes / self.seconds


def compile_kernels(card: Card, backend: str, type_name: str) -> None:
    """Fill the cache, which several processes can do at once, while timing needs the card to itself."""
    ggml_type = type_named(type_name)
    kernels: list[Kernel] = [products.dequantize_kernel(ggml_type), gemv.kernel_for(ggml_type, 1)]
    if backend == "triton":
        from quantkit.kernels.triton import catalog

        kernels = [catalog.dequantize(ggml_type), catalog.gemv(ggml_type, 1)]
    with card.open(backend) as gpu:
        for kernel in kernels:
            kernel.build(gpu)


def time_copy(card: Card) -> Timing:
    """Counts the bytes read and those written."""
    size, piece = card.sizes.copy_bytes, np.random.default_rng(0).integers(256, size=4099, dtype=np.uint8)
    with card.open("cuda") as gpu, gpu:
        source, target = _repeated(gpu, piece, size), _poisoned(gpu, size)
        gpu.copy(target, source)
        end = gpu.download(target.part(size - len(piece)), piece.shape, np.uint8)
        assert np.array_equal(end, np.roll(piece, -size)), "the copy differs from its source"
        return _time(partial(gpu.copy, target, source), gpu.synchronize, card.sizes, 1, 2 * size)


def time_dequantize(card: Card, backend: str, type_name: str) -> Timing:
    """To f16. Counts the packed bytes read and the values written."""
    sizes, ggml_type = card.sizes, type_named(type_name)
    data = _packed_rows(ggml_type, sizes)
    want = decode(data, ggml_type).astype(np.float16).view(np.uint16)
    with card.open(backend) as gpu, gpu:
        device = Choice(backend, 0).open_gpu()
        matrices, out = (
            _matrices(device, data, ggml_type, sizes),
            _poisoned(gpu, 2 * sizes.rows * sizes.columns),
        )

        def check() -> None:
            _check_rows(gpu, out, want, lambda got: got == want[: got.shape[1]])

        work = [device.kernels.dequantize(gpu, matrix, out, "f16") for matrix in matrices]
        return time_graph(gpu, work, check, sizes, matrices[0].shape.file_bytes + out.size)


def time_matmul(card: Card, backend: str, type_name: str, tokens: int) -> Timing:
    """From float32 to float32, so the conversion of the activations is timed too. Counts the packed bytes."""
    sizes, ggml_type = card.sizes, type_named(type_name)
    data, x = _packed_rows(ggml_type, sizes), _activations(tokens, sizes)
    w, every_row = decode(data, ggml_type), np.arange(sizes.rows) % _DISTINCT_ROWS
    with card.open(backend) as gpu, gpu:
        want = (x.astype(np.float64) @ w.T)[:, every_row]
        limit = gpu_backend(backend).rounding(ggml_type, tokens).limit(x, w)[:, every_row]
        device, workspace = Choice(backend, 0).open_gpu(), Workspace(gpu)
        inputs = Input(Rows(_repeated(gpu, x, 4 * tokens * sizes.columns), sizes.columns))
        out = Rows(_poisoned(gpu, 4 * tokens * sizes.rows), sizes.rows)
        matrices = _matrices(device, data, ggml_type, sizes)

        def is_close(got: NDArray[np.float32]) -> Any:
            return np.abs(got - want[: got.shape[1]]) <= limit[: got.shape[1]]

        work = [
            device.kernels.matmul(gpu, matrix, inputs, tokens, out, None, workspace) for matrix in matrices
        ]
        check = partial(_check_rows, gpu, out.buffer, want.astype(np.float32), is_close)
        return time_graph(gpu, work, check, sizes, matrices[0].shape.file_bytes)


def torch_refusal(card: Card) -> str | None:
    if card.emulated:
        return "it cannot use the emulator."
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError) as error:
        return f"it does not load ({error})."
    if not torch.cuda.is_available():
        return f"version {torch.__version__} cannot use CUDA here."
    oldest = min(int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_"))
    return f"version {torch.__version__} has no kernels for this card." if card.capability < oldest else None


def time_torch(card: Card, tokens: int) -> Timing:
    """The same values as `time_matmul`, with weights, activations and result all in fp16."""
    torch, sizes, ggml_type = importlib.import_module("torch"), card.sizes, type_named(GEMM_TYPE)
    w, x = decode(_packed_rows(ggml_type, sizes), ggml_type), _activations(tokens, sizes)
    every_row, every_token = np.arange(sizes.rows) % len(w), np.arange(tokens) % len(x)

    def on_card(rows: NDArray[np.float32], numbers: NDArray[Any]) -> Any:
        return torch.from_numpy(rows).half().cuda()[torch.from_numpy(numbers).cuda()]

    inputs, size = on_card(x, every_token), 2 * sizes.rows * sizes.columns
    matrices = [on_card(w, every_row) for _ in range(blocks_for(sizes.cold_bytes, size))]
    out = inputs.new_empty((tokens, sizes.rows))

    def multiply() -> None:
        for matrix in matrices:
            torch.mm(inputs, matrix.t(), out=out)

    # A capture must be warmed up on a side stream, where cuBLAS then sets itself up.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        multiply()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        multiply()
    out.fill_(math.nan)
    graph.replay()
    want = (x.astype(np.float64) @ w.T)[np.ix_(every_token, every_row)]
    error = nmse(out.float().cpu().numpy(), want)
    assert error < _TORCH_NMSE, f"torch's product has an NMSE of {error:.2g}"
    return _time(graph.replay, torch.cuda.synchronize, sizes, len(matrices), size)


def _packed_rows(ggml_type: GGMLType, sizes: Sizes) -> NDArray[np.uint8]:
    return random_blocks(ggml_type, _DISTINCT_ROWS, sizes.columns, np.random.default_rng(0))


def _activations(tokens: int, sizes: Sizes) -> NDArray[np.float32]:
    shape = (min(tokens, _DISTINCT_TOKENS), sizes.columns)
    return np.random.default_rng(1).standard_normal(shape, dtype=np.float32)


def _repeated(gpu: Gpu, piece: NDArray[Any], size: int) -> Buffer:
    return repeated(gpu, gpu.upload(piece), size)


def _poisoned(gpu: Gpu, size: int) -> Buffer:
    """NaN in every float type. Fresh memory may hold the right answers of the kernel before."""
    return _repeated(gpu, np.full(1 << 16, 0xFF, np.uint8), size)


def _matrices(device: GpuBackend, data: NDArray[np.uint8], ggml_type: GGMLType, sizes: Sizes) -> list[Matrix]:
    """Enough copies that each has left L2 when its turn comes again."""
    shape = Shape(ggml_type, sizes.rows, sizes.columns)
    packed = _repeated(device.gpu, data, shape.file_bytes)
    return [device.matrix(packed, shape) for _ in range(blocks_for(sizes.cold_bytes, packed.size))]


def _check_rows(gpu: Gpu, out: Buffer, want: NDArray[Any], is_right: Callable[[NDArray[Any]], Any]) -> None:
    """`out` should be `want` over and over. `is_right` is given [repeats, rows, columns] of it at a time."""
    row_bytes, done = want[0].nbytes, 0
    while left := out.size // row_bytes - done:
        repeats = min(left // len(want), blocks_for(_CHECKED_BYTES, want.nbytes))
        shape = (max(repeats, 1), min(left, len(want)), want.shape[1])
        got = gpu.download(out.part(done * row_bytes), shape, want.dtype)
        if not (right := is_right(got)).all():
            repeat, row, column = np.argwhere(~right)[0]
            raise AssertionError(
                f"the result at [{done + repeat * len(want) + row}, {column}] is {got[repeat, row, column]}, "
                f"and should be {want[row, column]}"
            )
        done += shape[0] * shape[1]


def time_graph(
    gpu: Gpu, work: list[list[Launch]], check: Callable[[], None], sizes: Sizes, size: int
) -> Timing:
    """The check is of the very graph that is timed."""
    graph = gpu.capture([launch for launches in work for launch in launches])
    gpu.replay(graph)
    check()
    return _time(partial(gpu.replay, graph), gpu.synchronize, sizes, len(work), size)


def _time(
    queue: Callable[[], object], wait: Callable[[], object], sizes: Sizes, uses: int, size: int
) -> Timing:
    """Time one of the `uses` that `queue` holds. Finding how many calls fill a sample warms the card up."""

    def seconds_of(count: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            queue()
        wait()
        return time.perf_counter() - start

    count = 1
    while sizes.sample_seconds and seconds_of(count) < sizes.sample_seconds:
        count *= 2
    samples = [seconds_of(count) / (count * uses) for _ in range(sizes.samples)]
    median = statistics.median(samples)
    return Timing(median, (max(samples) - min(samples)) / median, size)
