"""Checks and times candidates on one case. It runs in a worker, since any of them may fault or hang.

A matrix repeats a few random tiles, and the input a few rows. So they are made on the card, and the CPU knows
every result from one small product. The counts are prime, so that no two neighbours hold the same.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from quantkit.errors import DeviceError, DeviceMemoryError
from quantkit.kernels.backends import Choice
from quantkit.kernels.cuda import rowwise
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.gpu.choices import Choices
from quantkit.kernels.gpu.driver import DriverCallError
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows, blocks_for
from quantkit.kernels.gpu.matrix import TILE_ROWS, Matrix, Shape
from quantkit.kernels.gpu.paths import FastPath
from quantkit.kernels.gpu.streams import seconds
from quantkit.kernels.trials import error_limit, mismatch
from quantkit.kernels.triton import products as triton_products
from quantkit.kernels.tuning.cases import Case, Operands, choosing
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks

MARGIN = 0.03
"""Of the time. A smaller gain may be the card's clock drifting."""

_SAMPLES = 7
_HOPELESS = 1.3
_DISTINCT_TOKENS = 19
_SAMPLED_ROWS = 5
_VALUES_AT_ONCE = 1 << 20
_SAMPLE_WEIGHTS, _MOST_COPIES = 1 << 27, 16  # a small matmul is repeated, or events could not resolve it


@dataclass(frozen=True)
class Outcome:
    seconds: float | None = None
    """Set if the candidate is right, and beats its rival."""
    finding: str | None = None
    is_broken: bool = False
    """Its kernel does not build, or spoils the process."""
    lacks_memory: bool = False


def contest(
    choice: Choice, avoided: frozenset[FastPath], case: Case, candidate: Choices, rival: Choices | None
) -> Outcome:
    try:
        outcome = _rig(choice, avoided, case).contest(candidate, rival)
    except DeviceMemoryError:
        outcome = Outcome(lacks_memory=True)
    except DriverCallError as error:
        outcome = Outcome(finding=f"failed with {error.cause}", is_broken=True)
    except DeviceError as error:
        outcome = Outcome(finding=f"could not be built ({str(error).rstrip('.')})", is_broken=True)
    if outcome.finding or outcome.lacks_memory:
        _rig.cache_clear()  # a wrong kernel may have written anywhere
    return outcome


def beats(ours: Callable[[], float], theirs: Callable[[], float]) -> bool:
    """Twice over, nearly all our samples must be under nearly all theirs. They alternate, as clocks drift."""
    for _ in range(2):
        times: list[tuple[float, float]] = []
        while len(times) < _SAMPLES:
            times.append((ours(), theirs()))
            own, others = map(sorted, zip(*times, strict=True))
            if len(times) > 1 and own[0] > _HOPELESS * others[-1]:
                return False
        if own[-2] >= (1 - MARGIN) * others[1]:
            return False
    return True


@lru_cache(maxsize=1)
def _rig(choice: Choice, avoided: frozenset[FastPath], case: Case) -> "_Rig":
    _rig.cache_clear()  # the last one's memory goes first
    backend = choice.open_gpu()
    return _Rig(GpuBackend(backend.gpu.variant(avoided=avoided), backend.kernels), case)


class _Rig:
    def __init__(self, backend: GpuBackend, case: Case) -> None:
        gpu, shape, rng = backend.gpu, case.shape, np.random.default_rng(0)
        self._backend, self._gpu, self._case = backend, gpu, case
        tiles = next(
            prime for prime in (5, 7, 11, 13, 17) if shape.tiles % prime
        )  # or experts would be equal
        part = Shape(shape.ggml_type, tiles * TILE_ROWS, shape.columns)
        data = random_blocks(shape.ggml_type, part.rows, part.columns, rng, deviation=part.columns**-0.5)
        x = rng.standard_normal((_DISTINCT_TOKENS, shape.columns), np.float32)
        self._products = x @ decode(data, shape.ggml_type).T
        self._bias = rng.uniform(-0.5, 0.5, shape.rows).astype(np.float32) * (shape.experts == 1)
        self._experts = rng.random((case.tokens, shape.experts)).argsort()[:, : case.pairs_per_token].ravel()
        inputs = blocks_for(case.count, case.pairs_per_input)
        self._operands = Operands(
            Matrix(shape, _repeated(gpu, backend.matrix(data, part).data, shape.tiled_bytes)),
            Rows(_repeated(gpu, gpu.upload(x), 4 * inputs * shape.columns), shape.columns),
            Rows(gpu.allocate(4 * case.count * shape.rows), shape.rows),
            Rows(gpu.upload(self._bias), 0),
            gpu.upload(self._experts.astype(np.int32)),
        )
        copies = min(_SAMPLE_WEIGHTS // (shape.experts * shape.rows * shape.columns), _MOST_COPIES)
        first = self._operands.matrix
        self._matrices = [first]
        self._matrices += [
            Matrix(shape, _repeated(gpu, first.data, first.data.size)) for _ in range(1, copies)
        ]
        self._evictor, self._workspace = gpu.allocate(2 * gpu.l2_bytes), Workspace(gpu)

    def contest(self, candidate: Choices, rival: Choices | None) -> Outcome:
        """Each is checked on some rows. A winner is checked on all, at both ends of the case's range."""
        case = self._case
        if finding := self._check(candidate, case.count, is_whole=False):
            return Outcome(finding=finding)
        timer = self._timer(candidate)
        if rival and not beats(timer, self._timer(rival)):
            return Outcome()
        if candidate != self._gpu.choices:
            for count in {case.least_count, case.count}:
                if finding := self._check(candidate, count, is_whole=True):
                    return Outcome(finding=finding)
        return Outcome(statistics.median(timer() for _ in range(_SAMPLES)))

    def _check(self, choices: Choices, count: int, *, is_whole: bool) -> str | None:
        gpu, case, backend, out = self._gpu, self._case, choosing(self._backend, choices), self._operands.out
        for buffer in (out.buffer, *self._workspace.take(case.outline(backend, count).work_bytes + 1)):
            gpu.zero(buffer)  # what an earlier candidate left there could pass for a result
        gpu.run(case.launches(backend, self._operands, count, self._workspace))
        step = max(1, _VALUES_AT_ONCE // out.stride) if is_whole else 1
        firsts = (
            range(0, count, step)
            if is_whole
            else np.unique(np.linspace(0, count - 1, _SAMPLED_ROWS, dtype=int))
        )
        for first in map(int, firsts):
            pairs = np.arange(first, min(first + step, count))[:, None]
            got = gpu.download(out.from_row(first).buffer, (len(pairs), out.stride), np.float32)
            rows = self._experts[pairs] * case.shape.tiles * TILE_ROWS + np.arange(out.stride)
            want = self._products[
                pairs // case.pairs_per_input % _DISTINCT_TOKENS, rows % self._products.shape[1]
            ]
            if mismatch(got, want + self._bias, error_limit([case.shape.ggml_type])):
                return "gave wrong values"
        return None

    def _timer(self, choices: Choices) -> Callable[[], float]:
        """Each call gives the seconds of one matmul, whose weights were not in L2."""
        gpu, case, backend = self._gpu, self._case, choosing(self._backend, choices)
        launches: list[Launch] = []
        for matrix in self._matrices:
            launches += self._preparation(choices)
            launches += case.launches(
                backend, replace(self._operands, matrix=matrix), case.count, self._workspace
            )
        gpu.load_all(launches)
        has_graphs = FastPath.GRAPHS not in gpu.avoided
        work = partial(gpu.replay, gpu.capture(launches)) if has_graphs else partial(gpu.run, launches)

        def sample() -> float:
            gpu.zero(self._evictor)  # this also keeps the card busy while the rest is queued
            return seconds(gpu, work) / len(self._matrices)

        return sample

    def _preparation(self, choices: Choices) -> list[Launch]:
        """In a model, Triton's matmul costs one more launch than CUDA's, which share theirs with a norm."""
        if not choices.triton or self._backend.kernels is triton_products:
            return []
        x = self._operands.x
        inputs = x.buffer.size // (4 * x.stride)
        (copy,) = self._workspace.take(x.buffer.size)
        return [rowwise.pick(Output(inputs, x.stride, Rows(copy, x.stride)), x)]


def _repeated(gpu: Gpu, piece: Buffer, size: int) -> Buffer:
    whole, done = gpu.allocate(size), min(piece.size, size)
    gpu.copy(whole, piece.part(0, done))
    while done < size:
        more = min(done, size - done)
        gpu.copy(whole.part(done), whole.part(0, more))
        done += more
    return whole
