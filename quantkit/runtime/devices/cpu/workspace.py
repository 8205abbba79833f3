"""The arrays that a CPU program works in. Their pages cost nothing until used, so planning makes them too."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.recording import Segment
from quantkit.graph.weights import Weights
from quantkit.kernels.cpu.compiler.memory import GROUP, float_rows, integer_rows, record_rows, round_up
from quantkit.kernels.cpu.shapes import BATCH_TOKENS, Heads, partial_rows
from quantkit.runtime.cache.step import PAGE
from quantkit.runtime.devices.buffers import Buffers
from quantkit.runtime.devices.device import Capacity, Floats

Integers: TypeAlias = NDArray[np.int64]
Records: TypeAlias = NDArray[np.int32]


class AttentionArrays(NamedTuple):
    queries: Floats
    partial: Floats


class HeadArrays(NamedTuple):
    """Copies with each head padded to whole groups, made only where heads are not so already."""

    x: Floats | None
    records: Records | None
    out: Floats | None


class ExpertArrays(NamedTuple):
    """See `kernels/cpu/experts.py`. From `gate` on, each has a row for each pair."""

    work: Floats
    weights: Floats
    choices: Integers
    batches: Integers
    sources: Integers
    starts: Integers
    gate: Floats
    up: Floats
    records: Records | None
    down: Floats


def heads_of(node: graph.Attention, capacity: Capacity) -> Heads:
    quantized_keys, quantized_values = (kind == "q8_0" for kind in (capacity.key_type, capacity.value_type))
    sizes = node.group, node.key_size, node.value_size, PAGE
    return Heads(*sizes, quantized_keys, quantized_values, latent=node.v is None)


def stacks_of(node: Node) -> dict[str, int]:
    """The weights that a node multiplies by, and how many matrices each holds."""
    match node:
        case graph.Matmul():
            return {node.weight: 1}
        case graph.HeadMatmul():
            return {node.weight: node.heads}
        case graph.Experts():
            return dict.fromkeys((node.gate, node.up, node.down), node.router.experts)
    return {}


class Workspace:
    """Deals arrays to the nodes in order, reusing each once its last reader has run."""

    def __init__(self, weights: Weights, segments: Sequence[Segment], capacity: Capacity) -> None:
        self.floats: dict[Node, Floats] = {}
        self.records: dict[Node, Records] = {}
        self.attention: dict[Node, AttentionArrays] = {}
        self.heads: dict[Node, HeadArrays] = {}
        self.experts: dict[Node, ExpertArrays] = {}
        self.multiplied: set[Node] = set()
        self.nbytes = 0
        """What a full step touches, if it needs one row of logits."""
        self._weights, self._capacity, self._buffers = weights, capacity, Buffers()
        self._quantized: set[Node] = set()
        self._counted: dict[int, int] = {}
        self._uses = Counter(node for segment in segments for node in segment.outputs)
        for node in (node for segment in segments for node in segment.nodes):
            self._note(node)
        for segment in segments:
            for node in segment.inputs:
                self._deal_result(node, node in segment.kept)
            for node in segment.nodes:
                self._deal(node, node in segment.kept)
            self._release(segment.outputs)

    def _is_quantized(self, name: str) -> bool:
        return self._weights.form(name).ggml_type.is_quantized

    def _note(self, node: Node) -> None:
        self._uses.update(node.inputs)
        match node:
            case graph.HeadMatmul() if node.x.width // node.heads % GROUP:
                return
            case graph.Matmul() | graph.HeadMatmul():
                names = [node.weight]
            case graph.Experts():
                names = [node.gate, node.up]
            case _:
                return
        self.multiplied.add(node.x)
        if any(map(self._is_quantized, names)):
            self._quantized.add(node.x)

    def _take(self, make: Callable[[int, int], Any], rows: int, width: int, kept: bool = False) -> Any:
        array = self._buffers.take(make, rows, width)
        touched, before = array.nbytes // rows if kept else array.nbytes, self._counted.get(id(array), 0)
        if touched > before:
            self.nbytes, self._counted[id(array)] = self.nbytes + touched - before, touched
        return array

    def _deal_result(self, node: Node, kept: bool) -> None:
        self.floats[node] = self._take(float_rows, self._capacity.rows, node.width, kept)
        if node in self._quantized:
            self.records[node] = self._take(record_rows, self._capacity.rows, node.width, kept)

    def _deal(self, node: Node, kept: bool) -> None:
        if isinstance(node, graph.Vector):
            return
        if isinstance(node, graph.Columns):  # its source is released with it
            self.floats[node] = self.floats[node.x][:, node.first :]
            return
        self._deal_result(node, kept)
        match node:
            case graph.Attention():
                self._buffers.give_back(*self.attention.setdefault(node, self._attention_arrays(node)))
            case graph.HeadMatmul():
                self._buffers.give_back(*self.heads.setdefault(node, self._head_arrays(node)))
            case graph.Experts():
                self._buffers.give_back(*self.experts.setdefault(node, self._expert_arrays(node)))
        self._release(node.inputs)

    def _release(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._uses[node] -= 1
            if self._uses[node]:
                continue
            if isinstance(node, graph.Columns):
                self._release([node.x])
            else:
                self._buffers.give_back(self.floats.get(node), self.records.get(node))

    def _attention_arrays(self, node: graph.Attention) -> AttentionArrays:
        heads, rows = heads_of(node, self._capacity), self._capacity.rows
        sizes = rows * heads.key_stride, partial_rows(rows) * heads.partial_stride
        return AttentionArrays(*(self._take(float_rows, node.kv_heads, heads.group * size) for size in sizes))

    def _head_arrays(self, node: graph.HeadMatmul) -> HeadArrays:
        x = records = out = None
        if node.x.width // node.heads % GROUP:
            shape = self._capacity.rows, node.heads * round_up(node.columns, GROUP)
            x = self._take(float_rows, *shape)
            records = self._take(record_rows, *shape) if self._is_quantized(node.weight) else None
        if (size := node.width // node.heads) % GROUP:
            out = self._take(float_rows, self._capacity.rows, node.heads * round_up(size, GROUP))
        return HeadArrays(x, records, out)

    def _expert_arrays(self, node: graph.Experts) -> ExpertArrays:
        rows, experts, used = self._capacity.rows, node.router.experts, node.router.used
        pairs = rows * used
        return ExpertArrays(
            work=self._take(float_rows, rows, 4 * round_up(experts, GROUP)),
            weights=self._take(float_rows, rows, used),
            choices=self._take(integer_rows, rows, used),
            batches=self._take(integer_rows, experts + pairs // BATCH_TOKENS, 3),
            sources=self._take(integer_rows, 1, pairs),
            starts=self._take(integer_rows, 1, experts),
            gate=self._take(float_rows, pairs, node.inner_width),
            up=self._take(float_rows, pairs, node.inner_width),
            records=self._take(record_rows, pairs, node.inner_width)
            if self._is_quantized(node.down)
            else None,
            down=self._take(float_rows, pairs, node.width),
        )
