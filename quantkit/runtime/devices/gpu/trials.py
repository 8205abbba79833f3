"""Derives a GPU's trials from the nodes that it is to run, so a new operation or architecture needs no entry.

Each distinct node becomes a miniature with random weights. It keeps what kernels are compiled for (types,
heads, the count of experts), and goes through the real lowering and through the reference device.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.recording import Segment
from quantkit.graph.rope import Rope
from quantkit.graph.weights import Form, Weight, Weights
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.cuda.attention import SHORT_CONTEXT
from quantkit.kernels.gpu.launch import Kernel
from quantkit.kernels.gpu.matrix import FEW_TOKENS, TILE_ROWS
from quantkit.kernels.trials import (
    ROW_COUNTS,
    SMALL_COLUMNS,
    SMALL_ROWS,
    at_both_sizes,
    error_limit,
    mismatch,
)
from quantkit.reference.formulas import SCALED
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import TYPES_BY_NAME
from quantkit.runtime.cache.step import CPU_ROWS, GPU_ROWS, PAGE, Step, pages_for
from quantkit.runtime.devices.device import Capacity, Floats, Program
from quantkit.runtime.devices.gpu.device import GpuDevice
from quantkit.runtime.devices.reference import ReferenceDevice

_TOKENS = 96
_FEW_ROWS = 13
_SCALES = ("gate_scale", "up_scale", "down_scale")
_LONG = SHORT_CONTEXT + 30
# (sequence, first position, rows). A new cache holds zeros on every device, so positions may be skipped.
_CACHE_STEPS = (
    [(0, 0, 37)],
    [(0, 37, 1)],
    [(0, SHORT_CONTEXT - 6, 11), (1, 0, 2)],
    [(0, _LONG, 1)],
    [(0, _LONG + 1, 2)],
    [(1, 2, 1), (0, _LONG + 3, 1)],
)


class Sketch(NamedTuple):
    """A node or its RoPE, by value. Its fields hold sketches in place of nodes, and forms of weights."""

    kind: type
    parts: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, kind: type, **parts: Any) -> "Sketch":
        return cls(kind, tuple(parts.items()))

    def walk(self) -> Iterator["Sketch"]:
        for _, part in self.parts:
            for each in part if type(part) is tuple else (part,):
                if isinstance(each, Sketch):
                    yield from each.walk()
        yield self

    @property
    def matrices(self) -> list[Form]:
        return [part for _, part in self.parts if isinstance(part, Form) and self.kind is not graph.Vector]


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
        model = _Miniature(self.sketch, rng)
        limit = error_limit(form.ggml_type for sketch in self.sketch.walk() for form in sketch.matrices)
        tried: set[tuple[frozenset[Kernel], bool]] = set()
        for sized in at_both_sizes(backend):
            program = GpuDevice(model, self.capacity, sized).load([model.segment], {})
            reference = ReferenceDevice(model, self.capacity).load([model.segment], {})
            for step in _steps(self.capacity, model.has_cache, rng):
                way = program.kernels_of(step), len(step.tokens) > FEW_TOKENS
                if way in tried and not model.has_cache:
                    continue
                tried.add(way)
                inputs = model.inputs(len(step.tokens))
                got, want = (_result(each, step, inputs) for each in (program, reference))
                if finding := mismatch(got, want, limit):
                    return finding
        return None


def trials_of(
    nodes: Collection[Node], head_norms: Collection[Node], form: Callable[[str], Form], capacity: Capacity
) -> list[NodeTrial]:
    """`head_norms` are those that attention applies itself."""
    sketcher, found = _Sketcher(set(nodes), head_norms, cache(form)), dict[Sketch, None]()
    for node in nodes:
        if not isinstance(node, graph.Vector | graph.Columns) and node not in head_norms:
            found |= dict.fromkeys(sketcher.sketches(node))
    return [NodeTrial(sketch, _room_for(sketch, capacity)) for sketch in found]


def _room_for(sketch: Sketch, capacity: Capacity) -> Capacity:
    """Only products change their kernels with the count of rows."""
    if any(part.kind is graph.Attention for part in sketch.walk()):
        return replace(capacity, page_count=pages_for(_LONG) + 1, rows=PAGE)
    if sketch.matrices and sketch.kind is not graph.Embedding:
        return Capacity(1, CPU_ROWS if capacity.rows <= CPU_ROWS else GPU_ROWS)
    return Capacity(1, _FEW_ROWS)


class _Sketcher:
    def __init__(self, nodes: set[Node], head_norms: Collection[Node], form: Callable[[str], Form]) -> None:
        self._nodes, self._head_norms, self._form = nodes, head_norms, form

    def sketches(self, node: Node) -> Iterator[Sketch]:
        if not isinstance(node, graph.Matmul | graph.Experts):
            yield self._alone(node, _small_columns(node.width) if _is_elastic(node) else node.width)
            return
        # The node before a product is part of it: one does the other's work, or writes in its format.
        x = node.x
        is_joined = x in self._nodes and not x.weights and not isinstance(x, graph.Columns)
        columns = (
            _small_columns(x.width) if isinstance(node, graph.Matmul) else self._least(*node.projections)
        )
        if is_joined and _is_elastic(x):
            yield self._product(node, self._alone(x, columns), columns)
            return
        yield self._product(node, Sketch.of(graph.Hidden, width=columns), columns)
        if is_joined:
            yield self._product(node, self._alone(x, x.width), x.width)

    def _product(self, node: graph.Matmul | graph.Experts, x: Sketch, columns: int) -> Sketch:
        if isinstance(node, graph.Matmul):
            width = _small_rows(node.width)
            weight, scale = self._resized(node.weight, width, columns), 1.0 if node.scale == 1 else 0.75
            return self._sketch(node, width, x=x, weight=weight, scale=scale)
        experts, width, inner = node.router.experts, 2 * TILE_ROWS, self._least(node.down)
        return self._sketch(
            node,
            width,
            x=x,
            logits=Sketch.of(graph.Hidden, width=experts),
            bias=node.bias and self._input(node.bias, experts),
            router=replace(node.router, scale=2.0),
            gate=node.gate and self._resized(node.gate, experts * inner, columns),
            up=self._resized(
                node.up, experts * inner * node.projections[node.up] // node.inner_width, columns
            ),
            **{role: self._input(scale, experts) for role in _SCALES if (scale := getattr(node, role))},
            down=self._resized(node.down, experts * width, inner),
            inner_width=inner,
        )

    def _alone(self, node: Node, width: int) -> Sketch:
        match node:
            case graph.Embedding():
                width = _small_columns(width)
                return self._sketch(node, width, weight=self._resized(node.weight, _TOKENS, width))
            case graph.HeadMatmul():
                width, columns = node.heads * TILE_ROWS, self._least(node.weight)
                x = Sketch.of(
                    graph.Hidden, width=node.heads * (columns + node.x.width // node.heads - node.columns)
                )
                return self._sketch(
                    node, width, x=x, weight=self._resized(node.weight, width, columns), columns=columns
                )
            case graph.Attention():
                window = node.window and min(node.window, _LONG - 20)
                return self._sketch(node, width, layer=0, scale=node.key_size**-0.5, window=window)
        return self._sketch(node, width)

    def _sketch(self, node: Node, width: int, **changed: Any) -> Sketch:
        """Inputs as wide as the node get its new width. What is not named here keeps its real size."""

        def resized(source: Node, role: str = "") -> Sketch:
            return self._input(source, width if source.width == node.width else source.width, role)

        parts = {"width": width, **changed}
        for name, value in vars(node).items():
            if name in parts or name == "serial":
                continue
            if isinstance(value, Node):
                value = resized(value, name)
            elif name == "operands":
                value = tuple(resized(each) if isinstance(each, Node) else each for each in value)
            elif isinstance(value, Rope):
                value = _rope_sketch(value)
            elif isinstance(value, str):
                value = self._form(value)
            parts[name] = value
        return Sketch.of(type(node), **parts)

    def _input(self, node: Node, width: int, role: str = "") -> Sketch:
        """A kernel writes it, so that the next one can start early. A large addend would hide errors."""
        if isinstance(node, graph.Vector):
            return Sketch.of(graph.Vector, width=width, weight=Form(TYPES_BY_NAME["F32"], 1, width))
        if node in self._head_norms:
            return self._sketch(node, width)
        x, factor = Sketch.of(graph.Hidden, width=width), 0.25 if role == "addend" else 1.25
        return Sketch.of(graph.Elementwise, width=width, operands=(x, factor), formula=SCALED)

    def _resized(self, name: str, rows: int, columns: int) -> Form:
        return Form(self._form(name).ggml_type, rows, columns)

    def _least(self, *names: str) -> int:
        """Columns for a stack of many matrices."""
        return max(128, *(self._form(name).ggml_type.block_size for name in names))


def _rope_sketch(rope: Rope) -> Sketch:
    parts = {field.name: getattr(rope, field.name) for field in fields(rope)}
    return Sketch.of(Rope, **parts | {"frequencies": tuple(rope.frequencies.tolist())})


def _is_elastic(node: Node) -> bool:
    """Whether it means the same at any width."""
    if isinstance(node, graph.Rowwise):
        return node.heads == 1
    has_sizes = any(
        type(value) is int for name, value in vars(node).items() if name not in ("width", "serial")
    )
    return not (has_sizes or node.weights) and all(source.width == node.width for source in node.inputs)


def _small_columns(count: int) -> int:
    """Whole blocks stay whole, and a ragged end stays. Never fewer: short sums round less evenly."""
    return SMALL_COLUMNS - -count % 256


def _small_rows(count: int) -> int:
    """Never fewer: the error of a few values says little."""
    return SMALL_ROWS - -count % TILE_ROWS


class _Miniature(Weights):
    """A sketch's nodes, with random weights and inputs."""

    def __init__(self, sketch: Sketch, rng: np.random.Generator) -> None:
        self._rng = rng
        self._weights: dict[str, Weight] = {}
        output = self._made(sketch)
        everything = graph.in_order(output)
        inputs = tuple(node for node in everything if isinstance(node, graph.Hidden))
        nodes = [node for node in everything if node not in inputs]
        self.segment = Segment(inputs, tuple(nodes), (output,), frozenset(graph.logit_nodes(nodes)))
        self.has_cache = any(node.cache for node in nodes)
        self._offsets = {
            node.logits: _favouring(node.router) for node in nodes if isinstance(node, graph.Experts)
        }

    def _made(self, sketch: Sketch) -> Any:
        parts = {}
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

    def inputs(self, rows: int) -> list[Floats]:
        return [
            self._rng.standard_normal((rows, node.width), np.float32) + self._offsets.get(node, np.float32(0))
            for node in self.segment.inputs
        ]


def _favouring(router: graph.Router) -> Floats:
    """Logits that choose among a few experts from first to last, which is all that the CPU then decodes."""
    offsets = np.full(router.experts, -8, np.float32)
    offsets[np.linspace(0, router.experts - 1, router.used + 4).astype(int)] = 0
    return offsets


def _steps(capacity: Capacity, has_cache: bool, rng: np.random.Generator) -> Iterable[Step]:
    pages = np.zeros((2, capacity.page_count), np.int64)
    pages[0] = np.arange(capacity.page_count)[
        ::-1
    ]  # the second sequence has page 0, which the first never reaches
    for runs in _CACHE_STEPS if has_cache else ([(0, 0, n)] for n in _row_counts(capacity.rows)):
        places = np.array([(owner, first + row) for owner, first, rows in runs for row in range(rows)])
        sequences, positions = places.T if has_cache else (places[:, 0], places[:, 1] % PAGE)
        tokens, kept = rng.integers(0, _TOKENS, len(places)), rng.permutation(len(places))
        yield Step(tokens, positions, sequences, pages[: sequences.max() + 1], kept)


def _row_counts(most: int) -> list[int]:
    return [*(count for count in ROW_COUNTS if count < most), most]


def _result(program: Program, step: Step, inputs: list[Floats]) -> Floats:
    program.begin(step)
    program.run(0, inputs)
    return program.fetch(0)[0]
