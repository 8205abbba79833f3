"""Derives the cases to tune from a GPU's share of a model, and takes the quick part at a first run."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from quantkit import graph
from quantkit.errors import ArgumentError, DeviceError
from quantkit.graph.weights import Weights
from quantkit.kernels.backends import Choice
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.cuda.attention_kernels import Heads
from quantkit.kernels.gpu.choices import Choices
from quantkit.kernels.gpu.matrix import FEW_TOKENS, TILE_ROWS, MatrixKernels, Shape
from quantkit.kernels.tuning.cases import AttentionCase, Case
from quantkit.kernels.tuning.results import Result, Results
from quantkit.kernels.tuning.search import Search
from quantkit.kernels.tuning.tuned import TunedKernels
from quantkit.runtime.devices.gpu.layout import GpuLayout
from quantkit.runtime.devices.gpu.memory import scratch_bytes
from quantkit.runtime.devices.gpu.trials import trials_of

QUICK_SECONDS = 4.0

_LOG = logging.getLogger("quantkit")
_MODES = ("quick", "cached", "off")
_QUICK_TOKENS = (1, 16, 512)  # decoding, a server's step, and a prompt
_ATTENTION_ROWS, _ATTENTION_CONTEXT = (1, 256), 4096


def _mode() -> str:
    setting = os.environ.get("QUANTKIT_TUNE", "")
    if (mode := setting.strip().lower() or _MODES[0]) not in (*_MODES, "0", "1"):
        raise ArgumentError(f"QUANTKIT_TUNE is {setting!r}. Set it to quick, cached or off.")
    return {"0": "off", "1": "quick"}.get(mode, mode)


def cases_of(weights: Weights, layout: GpuLayout) -> list[Case]:
    """For 1, 2, 4, ... tokens. The shapes with most weights come first."""
    sizes, found = Counter[Shape](), dict[Shape, Case]()
    for largest in _products(weights, layout):
        shape = largest.shape
        if shape.rows >= TILE_ROWS:  # fewer have too few results to check, and take no time
            sizes[shape] += shape.tiled_bytes * largest.pairs_per_token // shape.experts
            # Where two nodes share a shape, the one with more inputs needs more workspace.
            found[shape] = max(found.get(shape, largest), largest, key=lambda c: c.count / c.pairs_per_input)
    return [
        Case(shape, 1 << power, found[shape].pairs_per_token, found[shape].pairs_per_input)
        for shape, _ in sizes.most_common()
        for power in range((found[shape].tokens - 1).bit_length() + 1)
    ]


def _products(weights: Weights, layout: GpuLayout) -> Iterator[Case]:
    """Each at its most tokens. Steps that keep the logits of many rows are rare."""
    for node, stacks in layout.stacks.items():
        shapes, tokens = [stack.shape(weights) for stack in stacks], layout.buffer_rows(node, FEW_TOKENS + 1)
        match node:
            case graph.Matmul() if node is layout.fused_projections[node][0]:
                yield Case(shapes[0], tokens)
            case graph.HeadMatmul():
                yield Case(shapes[0], tokens, node.heads)
            case graph.Experts(router=router):
                yield from (Case(shape, tokens, router.used, router.used) for shape in shapes[:-1])
                yield Case(shapes[-1], tokens, router.used)


def attention_cases(weights: Weights, layout: GpuLayout) -> list[AttentionCase]:
    cases = []
    for heads, node in {heads: node for node, heads in layout.heads.items()}.items():
        (trial,) = trials_of([node], layout.head_norms, weights.form, layout.capacity)
        cases += [AttentionCase(heads, rows, _ATTENTION_CONTEXT, trial) for rows in _ATTENTION_ROWS]
    return cases


def _tune_quickly(choice: Choice, backend: GpuBackend, cases: Sequence[Case], room: int) -> None:
    """Only with kernels that the defaults need too, and only once: later runs must round as this one does."""
    results = Results(backend.gpu, choice.backend)
    new = [
        case for tokens in _QUICK_TOKENS for case in cases if case.tokens == tokens and not results.get(case)
    ]
    if not new:
        return
    with suppress(OSError, DeviceError):  # the defaults will do
        for case in new:
            results.put(case, Result(str(case)))
        _LOG.info("Tuning kernels for %s, once. `quantkit tune` tries more.", backend.gpu)
        kernels = {kernel for case in cases for kernel in case.outline(backend).kernels}
        with closing(Search(choice, backend, room, QUICK_SECONDS, kernels)) as search:
            for case in new:
                if not search.is_over:
                    results.put(case, search.run(case))


class Tuner:
    """Gives one device the kernels for its programs. A winner must fit the workspace of each."""

    def __init__(self, choice: Choice, *, may_take_triton: bool) -> None:
        self._choice, self._mode = choice, _mode()
        self._may_take_triton = may_take_triton or choice.backend == "triton"
        self._cases: dict[Case, None] = {}
        self._rooms: list[int] = []

    def kernels(self, backend: GpuBackend, weights: Weights, layout: GpuLayout) -> MatrixKernels:
        if self._mode == "off":
            return backend.kernels
        if cases := cases_of(weights, layout):
            self._rooms.append(scratch_bytes(layout))
            if self._mode == "quick" and not self._cases:  # later programs would each add their seconds
                _tune_quickly(self._choice, backend, cases, self._rooms[0])
            self._cases |= dict.fromkeys(cases)
        results, winners = Results(backend.gpu, self._choice.backend), {}
        for case in self._cases:
            if (result := results.get(case)) and (best := result.best(may_take_triton=self._may_take_triton)):
                winners[case] = best[0]
        return TunedKernels(backend.kernels, winners, min(self._rooms)) if winners else backend.kernels

    def attention_winners(
        self, backend: GpuBackend, weights: Weights, layout: GpuLayout
    ) -> dict[tuple[Heads, bool], Choices]:
        """Only `quantkit tune` finds these. Every candidate fits `Heads.scratch_bytes`."""
        if self._mode == "off":
            return {}
        results = Results(backend.gpu, self._choice.backend)
        return {
            (case.heads, case.rows == 1): best[0]
            for case in attention_cases(weights, layout)
            if (result := results.get(case)) and (best := result.best())
        }
