"""Shrinks nodes for their trials, and keeps what kernels are compiled for: types, heads and formulas."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.rope import Rope
from quantkit.graph.sparse import Indexer, Pool, SparseAttention, StoreCells
from quantkit.graph.streams import StreamWeights
from quantkit.graph.weights import Form
from quantkit.kernels.cuda.attention import SHORT_CONTEXT
from quantkit.kernels.gpu.matrix import TILE_ROWS
from quantkit.kernels.trials import (
    SMALL_COLUMNS,
    SMALL_ROWS,
)
from quantkit.reference.formulas import SCALED
from quantkit.reference.types import TYPES_BY_NAME
from quantkit.runtime.devices.gpu.recurrent import Recurrent

VOCABULARY = 96
LONG_CONTEXT = SHORT_CONTEXT + 30

_CHOSEN, _HEADS, _STREAM_COLUMNS = (
    5,
    5,
    72,
)  # few enough to choose among a trial's blocks, and not to saturate
_SOFT_CAP = 3.0  # low enough to bend random scores
_SCALES = ("gate_scale", "up_scale", "down_scale")
# By an input's role. A large addend would hide errors, and so would a state that fades at once.
# Mamba-2's `a` is positive here, as all Vectors are, so `dt` has the minus sign.
_FACTORS = {"addend": 0.25, "beta": 0.125, "log_decay": -0.02, "dt": -0.02, "chosen": 8.0}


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


class Sketcher:
    def __init__(self, nodes: set[Node], head_norms: Collection[Node], form: Callable[[str], Form]) -> None:
        self._nodes, self._head_norms, self._form = nodes, head_norms, form

    def sketches(self, node: Node) -> Iterator[Sketch]:
        if not isinstance(node, graph.Matmul | graph.Experts):
            yield self._alone(node, _small_columns(node.width) if _is_elastic(node) else node.width)
            return
        # The node before a product is part of it: one does the other's work, or writes in its format.
        x = node.x
        is_joined = x in self._nodes and not x.weights and not isinstance(x, graph.Columns | Recurrent)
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
        experts, width, inner = (
            node.router.experts,
            2 * TILE_ROWS,
            max(self._least(node.down), node.down_block),
        )
        tables = {"gate_bias": inner, "up_bias": inner, "down_bias": width} | dict.fromkeys(_SCALES, 1)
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
            **self._inputs(node, **{role: experts * n for role, n in tables.items() if getattr(node, role)}),
            down=self._resized(node.down, experts * width, inner),
            down_signs=node.down_signs and self._input(node.down_signs, inner),
            inner_width=inner,
        )

    def _alone(self, node: Node, width: int) -> Sketch:
        match node:
            case graph.Embedding():
                width = _small_columns(width)
                return self._sketch(node, width, weight=self._resized(node.weight, VOCABULARY, width))
            case graph.HeadMatmul():
                width, columns = node.heads * TILE_ROWS, self._least(node.weight)
                x = Sketch.of(
                    graph.Hidden, width=node.heads * (columns + node.x.width // node.heads - node.columns)
                )
                return self._sketch(
                    node, width, x=x, weight=self._resized(node.weight, width, columns), columns=columns
                )
            case graph.Attention():
                window = node.window and min(node.window, LONG_CONTEXT - 20)
                source = node.source and replace(node.source, layer=0, window=window)
                scores = {"scale": node.key_size**-0.5, "soft_cap": node.soft_cap and _SOFT_CAP}
                return self._sketch(node, width, layer=0, window=window, source=source, **scores)
            case graph.CausalConv():
                width, taps = _small_columns(width), node.kernel.width // node.width
                return self._sketch(node, width, kernel=self._input(node.kernel, taps * width), layer=0)
            case graph.DeltaRule():
                groups, heads = _few_heads(node.key_heads, node.heads)
                width, keys = heads * node.value_size, groups * node.key_size
                decays = heads * node.log_decay.width // node.heads
                inputs = self._inputs(node, q=keys, k=keys, v=width, log_decay=decays, beta=heads)
                return self._sketch(node, width, **inputs, key_heads=groups, layer=0)
            case graph.Mamba2():
                groups, heads = _few_heads(node.groups, node.heads)
                width, keys = heads * node.head_size, groups * node.state_size
                inputs = self._inputs(node, x=width, b=keys, c=keys, dt=heads, a=heads, d=heads)
                return self._sketch(node, width, **inputs, groups=groups, layer=0)
            case StreamWeights():
                inputs = self._inputs(node, x=_STREAM_COLUMNS, matrix=width * _STREAM_COLUMNS)
                return self._sketch(node, width, **inputs)
            case Pool():
                return self._sketch(node, width, layer=0)
            case Indexer():
                inputs = self._inputs(
                    node, q=node.q.width, **({"factors": node.heads} if node.factors else {})
                )
                return self._sketch(node, _CHOSEN, **inputs)
            case SparseAttention():
                heads = min(node.heads, _HEADS * node.stored.kv_heads)
                widths = {"q": heads * node.stored.key_size, "chosen": _CHOSEN, "sinks": heads}
                inputs = self._inputs(node, **{role: n for role, n in widths.items() if getattr(node, role)})
                return self._sketch(node, heads * width // node.heads, **inputs)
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
        """A kernel writes it, so that the next one can start early."""
        if isinstance(node, graph.Vector):
            return Sketch.of(graph.Vector, width=width, weight=Form(TYPES_BY_NAME["F32"], 1, width))
        if isinstance(node, StoreCells):
            return self._sketch(node, node.width, layer=0)
        if node in self._head_norms:
            return self._sketch(node, width)
        x, factor = Sketch.of(graph.Hidden, width=width), _FACTORS.get(role, 1.25)
        return Sketch.of(graph.Elementwise, width=width, operands=(x, factor), formula=SCALED)

    def _inputs(self, node: Node, **widths: int) -> dict[str, Sketch]:
        return {role: self._input(getattr(node, role), width, role) for role, width in widths.items()}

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
        return node.heads == 1 and all(source.width in (1, node.width) for source in node.inputs)
    has_sizes = any(
        type(value) is int for name, value in vars(node).items() if name not in ("width", "serial")
    )
    return not (has_sizes or node.weights) and all(source.width == node.width for source in node.inputs)


def _few_heads(groups: int, heads: int) -> tuple[int, int]:
    """Enough to show which heads share their keys."""
    return min(groups, 2), min(groups, 2) * min(heads // groups, 2)


def _small_columns(count: int) -> int:
    """Whole blocks stay whole, and a ragged end stays. Never fewer: short sums round less evenly."""
    return SMALL_COLUMNS - -count % 256


def _small_rows(count: int) -> int:
    """Never fewer: the error of a few values says little."""
    return SMALL_ROWS - -count % TILE_ROWS
