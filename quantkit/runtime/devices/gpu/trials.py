"""Derives a GPU's trials from the nodes that it is to run, so a new operation or architecture needs no entry.

Each distinct node becomes a miniature with random weights, which goes through the real lowering and through
the reference device.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.recording import Segment
from quantkit.graph.rope import NO_ROPE
from quantkit.graph.sparse import Pool, StoreCells
from quantkit.graph.weights import Form, Weight, Weights
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.cuda.attention import SHORT_CONTEXT
from quantkit.kernels.gpu.launch import Kernel
from quantkit.kernels.gpu.matrix import FEW_TOKENS
from quantkit.kernels.trials import (
    ROW_COUNTS,
    at_both_sizes,
    error_limit,
    mismatch,
)
from quantkit.reference.samples import random_blocks
from quantkit.runtime.cache.step import CPU_ROWS, GPU_ROWS, NO_SLOT, PAGE, Span, Step, pages_for, step_of
from quantkit.runtime.devices.device import Capacity, Floats, Program
from quantkit.runtime.devices.gpu.device import GpuDevice
from quantkit.runtime.devices.gpu.recurrent import Recurrent
from quantkit.runtime.devices.gpu.sketches import LONG_CONTEXT, VOCABULARY, Sketch, Sketcher
from quantkit.runtime.devices.gpu.trial_cells import off_ties
from quantkit.runtime.devices.reference.device import ReferenceDevice

_FEW_ROWS = 13
_SPAN = 21
_SEQUENCES = FEW_TOKENS + 2
# (sequence, first position, rows). A new cache holds zeros on every device, so positions may be skipped.
_CACHE_STEPS = (
    [(0, 0, 37)],
    [(0, 37, 1)],
    [(0, SHORT_CONTEXT - 6, 35), (1, 0, 2)],  # enough rows for wgmma
    [(0, LONG_CONTEXT, 1)],
    [(0, LONG_CONTEXT + 1, 2)],
    [(1, 2, 1), (0, LONG_CONTEXT + 3, 1)],
    [(1, 3, 1), *((sequence, 1, 1) for sequence in range(2, _SEQUENCES))],  # with rows of padding
)
# For each sequence, its runs as (rows, source slot, target slot). Graphs are replayed with other slots.
_STATE_STEPS = (
    [[(20, NO_SLOT, 0), (17, 0, 1)]],
    [[(1, 1, 1)]],
    [[(1, 0, 2)]],
    [[(1, 2, 2)], [(1, 1, 1)]],
    [[(1, 0, 1)], [(1, NO_SLOT, 2)]],
    [[(2, 1, 1), (1, 1, 0)], [(3, 2, 2)]],
    [[(1, slot, slot)] for slot in range(3)],
)


@dataclass(frozen=True)
class NodeTrial:
    sketch: Sketch
    capacity: Capacity

    def __str__(self) -> str:
        names = []
        for sketch in self.sketch.walk():
            if sketch is self.sketch or sketch.kind is graph.Attention:
                types = "/".join(dict.fromkeys(form.ggml_type.name for form in sketch.matrices))
                name = re.sub(r"\B([A-Z])", r" \1", sketch.kind.__name__).lower()
                names.append(f"{types} {name}".strip())
        return " and ".join(names)

    def run(self, backend: GpuBackend, rng: np.random.Generator) -> str | None:
        model = Miniature(self.sketch, rng)
        limit = error_limit(form.ggml_type for sketch in self.sketch.walk() for form in sketch.matrices)
        tried: set[tuple[frozenset[Kernel], bool]] = set()
        for sized in at_both_sizes(backend):
            program = GpuDevice(model, self.capacity, sized).load([model.segment], {})
            reference = ReferenceDevice(model, self.capacity).load([model.segment], {})
            for step in _state_steps() if model.has_state else _steps(self.capacity, model.has_cache, rng):
                way = program.kernels_of(step), len(step.tokens) > FEW_TOKENS
                if way in tried and not (model.has_cache or model.has_state):
                    continue
                tried.add(way)
                inputs = model.inputs(step, self.capacity)
                got, want = (_result(each, step, inputs) for each in (program, reference))
                if finding := mismatch(got, want, limit):
                    return finding
        return None


def trials_of(
    nodes: Collection[Node], head_norms: Collection[Node], form: Callable[[str], Form], capacity: Capacity
) -> list[NodeTrial]:
    """`head_norms` are those that attention applies itself."""
    sketcher, found = Sketcher(set(nodes), head_norms, cache(form)), dict[Sketch, None]()
    for node in nodes:
        if not isinstance(node, graph.Vector | graph.Columns | StoreCells) and node not in head_norms:
            found |= dict.fromkeys(sketcher.sketches(node))
    return [NodeTrial(sketch, _capacity_for(sketch, capacity)) for sketch in found]


def _capacity_for(sketch: Sketch, capacity: Capacity) -> Capacity:
    """Only products change their kernels with the count of rows."""
    if any(part.kind in (graph.Attention, StoreCells) for part in sketch.walk()):
        pages = pages_for(LONG_CONTEXT) + _SEQUENCES - 1
        return replace(capacity, page_count=pages, rows=PAGE, state_slots=1, window_page_count=pages + 1)
    if issubclass(sketch.kind, Recurrent | Pool):
        return Capacity(len(_STATE_STEPS[-1]), PAGE, state_slots=len(_STATE_STEPS[-1]))
    if sketch.matrices and sketch.kind is not graph.Embedding:
        return Capacity(1, CPU_ROWS if capacity.rows <= CPU_ROWS else GPU_ROWS)
    return Capacity(1, _FEW_ROWS)


class Miniature(Weights):
    """A sketch's nodes, with random weights and inputs."""

    def __init__(self, sketch: Sketch, rng: np.random.Generator) -> None:
        self._rng = rng
        self._weights: dict[str, Weight] = {}
        self._writers: list[Node] = []
        output = self._made(sketch)
        everything = [node for end in (*self._writers, output) for node in graph.in_order(end)]
        inputs = tuple(node for node in everything if isinstance(node, graph.Hidden))
        nodes = [node for node in everything if node not in inputs]
        self.segment = Segment(inputs, tuple(nodes), (output,), frozenset(graph.logit_nodes(nodes)))
        self.has_cache = any(node.cache for node in nodes)
        self.has_state = any(node.state for node in nodes)
        self._offsets = {source: offset for node in nodes for source, offset in _offsets(node).items()}

    def _made(self, sketch: Sketch) -> Any:
        parts = {}
        if sketch.kind is graph.Attention and (source := dict(sketch.parts)["source"]):
            self._writers.append(_writer_of(source))
        for name, part in sketch.parts:
            if isinstance(part, Sketch):
                part = self._made(part)
            elif name == "operands":
                part = tuple(self._made(each) if isinstance(each, Sketch) else each for each in part)
            elif isinstance(part, Form):
                part = self._new_weight(part, sketch.kind is graph.Vector)
            parts[name] = np.array(part) if name == "frequencies" else part
        return sketch.kind(**parts)

    def _new_weight(self, form: Form, is_vector: bool) -> str:
        if is_vector:
            data = self._rng.uniform(0.5, 1.0, form.shape).astype(np.float32).view(np.uint8)
        else:
            is_integer = form.ggml_type.layout.kind == "i"
            deviation = 1.0 if is_integer else 1 / math.sqrt(form.columns)
            data = random_blocks(form.ggml_type, *form.shape, self._rng, deviation=deviation)
        self._weights[name := f"weight {len(self._weights)}"] = Weight(data, form.ggml_type)
        return name

    def form(self, name: str) -> Form:
        return Form(self._weights[name].ggml_type, *self._weights[name].shape)

    def read(self, name: str) -> Weight:
        return self._weights[name]

    def inputs(self, step: Step, capacity: Capacity) -> list[Floats]:
        drawn = {
            node: self._rng.standard_normal((len(step.tokens), node.width), np.float32)
            + self._offsets.get(node, np.float32(0))
            for node in self.segment.inputs
        }
        for node in self.segment.nodes:
            if isinstance(node, graph.Attention):
                drawn |= off_ties(node, drawn, step, self, capacity)
        return list(drawn.values())


def _writer_of(cache: graph.CacheShape) -> Node:
    q, k, v = (graph.Hidden(cache.kv_heads * n) for n in (cache.key_size, cache.key_size, cache.value_size))
    return graph.Attention(v.width, q, k, v, cache.layer, cache.kv_heads, NO_ROPE, 1.0, cache.window)


def _offsets(node: Node) -> dict[Node, Floats]:
    """What to add to its random inputs. Rates of decay and of learning must keep their sign."""
    match node:
        case graph.Experts():
            return {node.logits: _favouring(node.router)}
        case graph.DeltaRule():
            rates = [node.log_decay, node.beta]
        case graph.Mamba2():
            rates = [node.dt]
        case _:
            return {}
    return {rate.inputs[0]: np.full(rate.width, 4, np.float32) for rate in rates}


def _favouring(router: graph.Router) -> Floats:
    """Logits that choose among a few experts from first to last, which is all that the CPU then decodes."""
    offsets = np.full(router.experts, -8, np.float32)
    offsets[np.linspace(0, router.experts - 1, router.used + 4).astype(int)] = 0
    return offsets


def _steps(capacity: Capacity, has_cache: bool, rng: np.random.Generator) -> Iterable[Step]:
    pages = np.zeros((_SEQUENCES, capacity.page_count), np.int64)
    pages[0] = np.arange(capacity.page_count)[::-1]
    pages[1:, 0] = np.arange(_SEQUENCES - 1)  # which the first sequence never reaches
    for runs in _CACHE_STEPS if has_cache else ([(0, 0, n)] for n in _row_counts(capacity.rows)):
        places = np.array([(owner, first + row) for owner, first, rows in runs for row in range(rows)])
        sequences, positions = places.T if has_cache else (places[:, 0], places[:, 1] % PAGE)
        tokens, kept = rng.integers(0, VOCABULARY, len(places)), rng.permutation(len(places))
        step = Step(tokens, positions, sequences, pages[: sequences.max() + 1], kept)
        yield _with_images(replace(step, window_pages=step.pages + 1), runs, rng) if has_cache else step


def _with_images(step: Step, runs: list[tuple[int, int, int]], rng: np.random.Generator) -> Step:
    """Each run is cut into spans, and a row's later coordinates are not its position."""
    spans = [
        (first + start, first + min(start + _SPAN, rows))
        for _, first, rows in runs
        for start in (row - row % _SPAN for row in range(rows))
    ]
    coordinates = np.column_stack([step.positions, rng.integers(0, LONG_CONTEXT, (len(spans), 3))])
    return replace(step, spans=np.array(spans), coordinates=coordinates)


def _state_steps() -> Iterable[Step]:
    for number, sequences in enumerate(_STATE_STEPS):  # as a position, for the nodes that pool
        spans = [
            Span([0] * sum(run[0] for run in runs), number, np.zeros(1, np.int64), runs) for runs in sequences
        ]
        yield step_of(spans, [])


def _row_counts(most: int) -> list[int]:
    return [*(count for count in ROW_COUNTS if count < most), most]


def _result(program: Program, step: Step, inputs: list[Floats]) -> Floats:
    program.begin(step)
    program.run(0, inputs)
    return program.fetch(0)[0]
