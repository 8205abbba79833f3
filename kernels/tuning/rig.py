"""Checks and times candidates on one case. It runs in a worker, since any of them may fault or hang.

A matrix repeats a few random tiles, and the input a few rows. So they are made on the card, and the CPU knows
every result from one small product. The counts are prime, so that no two neighbours hold the same.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import DeviceError, DeviceMemoryError
from quantkit.kernels.backends import Choice
from quantkit.kernels.cuda import rowwise
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.gpu.choices import Choices
from quantkit.kernels.gpu.driver import DriverCallError
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows, blocks_for
from quantkit.kernels.gpu.matrix import TILE_ROWS, Gate, Input, Matrix, Norm, Shape
from quantkit.kernels.gpu.paths import FastPath
from quantkit.kernels.trials import error_limit, mismatch
from quantkit.kernels.triton import products as triton_products
from quantkit.kernels.tuning.attention_rig import AttentionRig
from quantkit.kernels.tuning.cases import AttentionCase, Case, Operands, choosing
from quantkit.kernels.tuning.timing import Outcome, Rig
from quantkit.reference.decode import decode
from quantkit.reference.formulas import GELU_GATED, SILU_GATED, compute
from quantkit.reference.samples import random_blocks

Floats: TypeAlias = NDArray[np.float32]

_DISTINCT_TOKENS = 19
_SAMPLED_ROWS = 5
_VALUES_AT_ONCE = 1 << 20
_SAMPLE_WEIGHTS, _MOST_COPIES = 1 << 27, 16  # a small matmul is repeated, or events could not resolve it


def contest(
    choice: Choice,
    avoided: frozenset[FastPath],
    case: Case | AttentionCase,
    candidate: Choices,
    rival: Choices | None,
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


@lru_cache(maxsize=1)
def _rig(choice: Choice, avoided: frozenset[FastPath], case: Case | AttentionCase) -> Rig:
    _rig.cache_clear()  # the last one's memory goes first
    opened = choice.open_gpu()
    backend = GpuBackend(opened.gpu.variant(avoided=avoided), opened.kernels)
    return _Rig(backend, case) if isinstance(case, Case) else AttentionRig(backend, case)


class _Rig(Rig):
    def __init__(self, backend: GpuBackend, case: Case) -> None:
        super().__init__(backend)
        gpu, shape, rng, self._case = backend.gpu, case.shape, np.random.default_rng(0), case
        tiles = next(n for n in (5, 7, 11, 13, 17) if shape.tiles % n)  # or all experts would be equal
        part = Shape(shape.ggml_type, tiles * TILE_ROWS, shape.columns)
        data = random_blocks(shape.ggml_type, part.rows, part.columns, rng, deviation=part.columns**-0.5)
        self._weights = decode(data, shape.ggml_type)
        self._values = rng.standard_normal((_DISTINCT_TOKENS, shape.columns), np.float32)
        self._bias = rng.uniform(-0.5, 0.5, shape.rows).astype(np.float32) * (shape.experts == 1)
        self._experts = rng.random((case.tokens, shape.experts)).argsort()[:, : case.pairs_per_token].ravel()
        self._inputs = blocks_for(case.count, case.pairs_per_input)
        self._x = self._input_rows(self._values)
        first = Matrix(shape, repeated(gpu, backend.matrix(data, part).data, shape.tiled_bytes))
        out = Rows(gpu.allocate(4 * case.count * shape.rows), shape.rows)
        bias, experts = Rows(gpu.upload(self._bias), 0), gpu.upload(self._experts.astype(np.int32))
        self._operands = Operands(first, Input(self._x), out, bias, experts)
        copies = min(_SAMPLE_WEIGHTS // (shape.experts * shape.rows * shape.columns), _MOST_COPIES)
        others = (Matrix(shape, repeated(gpu, first.data, first.data.size)) for _ in range(1, copies))
        self._matrices = [first, *others]

    def _input_rows(self, values: Floats) -> Rows:
        width = self._case.shape.columns
        return Rows(repeated(self._gpu, self._gpu.upload(values), 4 * self._inputs * width), width)

    def seems_right(self, choices: Choices) -> bool:
        backend = choosing(self._backend, choices)
        return self._is_right(backend, self._case.count, self._operands.x, self._values, is_whole=False)

    def is_wholly_right(self, choices: Choices) -> bool:
        """At both ends of the case's range, and with all that a model may have it do to its input."""
        backend, case = choosing(self._backend, choices), self._case
        return all(
            self._is_right(backend, count, *given, is_whole=True)
            for count in {case.least_count, case.count}
            for given in self._ways_in(fuses=backend.kernels.fuses(backend.gpu, case.shape, count))
        )

    def _ways_in(self, *, fuses: bool) -> Iterator[tuple[Input, Floats]]:
        """Each with the values that it comes to."""
        values = self._values
        yield self._operands.x, values
        if fuses:
            gain, gates = 1 + values[0] / 4, values[::-1]
            normed = values / np.sqrt(np.mean(values**2, axis=1, keepdims=True) + 3) * gain
            yield Input(self._x, norm=Norm(self._gpu.upload(gain), 3), scale=1.5), 1.5 * normed
            for formula in (SILU_GATED, GELU_GATED):
                gate = Gate(self._input_rows(gates), gelu=formula == GELU_GATED)
                yield Input(self._x, gate=gate), compute(formula, [gates, values], values.shape[1])

    def _is_right(self, backend: GpuBackend, count: int, x: Input, values: Floats, *, is_whole: bool) -> bool:
        gpu, case, out, products = self._gpu, self._case, self._operands.out, values @ self._weights.T
        for buffer in (out.buffer, *self._workspace.take(case.outline(backend, count).work_bytes + 1)):
            gpu.zero(buffer)  # what an earlier candidate left there could pass for a result
        gpu.run(case.launches(backend, replace(self._operands, x=x), count, self._workspace))
        step = max(1, _VALUES_AT_ONCE // out.stride) if is_whole else 1
        sampled = {(count - 1) * n // (_SAMPLED_ROWS - 1) for n in range(_SAMPLED_ROWS)}
        for first in range(0, count, step) if is_whole else sampled:
            pairs = np.arange(first, min(first + step, count))[:, None]
            got = gpu.download(out.from_row(first).buffer, (len(pairs), out.stride), np.float32)
            rows = self._experts[pairs] * case.shape.tiles * TILE_ROWS + np.arange(out.stride)
            want = products[pairs // case.pairs_per_input % _DISTINCT_TOKENS, rows % len(self._weights)]
            if mismatch(got, want + self._bias, error_limit([case.shape.ggml_type])):
                return False
        return True

    def _repeats(self, choices: Choices) -> list[list[Launch]]:
        case, backend = self._case, choosing(self._backend, choices)
        operands = (replace(self._operands, matrix=matrix) for matrix in self._matrices)
        return [
            [*self._preparation(choices), *case.launches(backend, each, case.count, self._workspace)]
            for each in operands
        ]

    def _preparation(self, choices: Choices) -> list[Launch]:
        """In a model, Triton's matmul costs one more launch than CUDA's, which share theirs with a norm."""
        if not choices.triton or self._backend.kernels is triton_products:
            return []
        copy = Rows(self._workspace.take(self._x.buffer.size)[0], self._x.stride)
        return [rowwise.pick(Output(self._inputs, copy.stride, copy), self._x)]


def repeated(gpu: Gpu, piece: Buffer, size: int) -> Buffer:
    """`size` bytes of `piece` over and over, doubled on the card."""
    whole, done = gpu.allocate(size), min(piece.size, size)
    gpu.copy(whole, piece.part(0, done))
    while done < size:
        more = min(done, size - done)
        gpu.copy(whole.part(done), whole.part(0, more))
        done += more
    return whole
