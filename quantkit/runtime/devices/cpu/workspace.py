"""The arrays that a CPU program works in. Their pages cost nothing until used, so planning makes them too."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.recording import Segment
from quantkit.graph.weights import Weights
from quantkit.kernels.cpu.bounds import rows_for
from quantkit.kernels.cpu.compiler.memory import GROUP, SUPER_BLOCK, float_rows, integer_rows, round_up
from quantkit.kernels.cpu.shapes import BATCH_TOKENS, Heads, partial_rows
from quantkit.reference.kv_cache import cache_formats
from quantkit.runtime.cache.step import PAGE
from quantkit.runtime.devices.buffers import Buffers
from quantkit.runtime.devices.cells import holds_cells, page_bytes
from quantkit.runtime.devices.cpu import sparse_arrays
from quantkit.runtime.devices.device import Capacity, Floats

Integers: TypeAlias = NDArray[np.int64]
Quantized: TypeAlias = NDArray[np.int32]


class AttentionArrays(NamedTuple):
    queries: Floats
    partial: Floats


class HeadArrays(NamedTuple):
    """Copies with each head padded to whole groups, made only where heads are not so already."""

    x: Floats | None
    quantized: Quantized | None
    out: Floats | None


class ExpertArrays(NamedTuple):
    """See `kernels/cpu/experts.py`. From `down` on, each has a row for each pair."""

    work: Floats
    weights: Floats
    choices: Integers
    batches: Integers
    sources: Integers
    starts: Integers
    down: Floats
    quantized: Quantized | None
    gate: Floats
    """The first projection, and then the activation."""
    up: Floats | None


def _cached_heads(cache: graph.CacheShape, capacity: Capacity) -> Heads:
    """Right in all that the layout of pages depends on."""
    sizes, is_latent = (cache.key_size, cache.value_size), not cache.value_size
    formats = cache_formats(capacity.key_type, capacity.value_type, *sizes, is_latent)
    return Heads(1, *sizes, PAGE, *formats, is_latent)


def heads_of(node: graph.Attention, capacity: Capacity) -> Heads:
    sizes = node.group, node.key_size, node.value_size, PAGE
    return Heads(*sizes, *capacity.formats(node), latent=not node.reads.value_size)


def cache_arrays(cache: graph.CacheShape, capacity: Capacity) -> list[tuple[int, int]]:
    """The rows and bytes of each. One page lies after another."""
    if holds_cells(cache):
        return [(capacity.pages_of(cache), size) for size in page_bytes(cache, capacity)]
    rows = capacity.pages_of(cache) * cache.kv_heads
    return [(rows, size) for size in _cached_heads(cache, capacity).page_bytes if size]


class Workspace:
    """Deals arrays to the nodes in order, reusing each once its last reader has run."""

    def __init__(
        self, weights: Weights, segments: Sequence[Segment], capacity: Capacity, has_amx: bool = False
    ) -> None:
        self.floats: dict[Node, Floats] = {}
        self.quantized: dict[Node, Quantized] = {}
        self.scratch: dict[Node, Any] = {}
        """What the node's entry in SCRATCH took."""
        self.multiplied: set[Node] = set()
        self.nbytes = 0
        """What a full step touches, if it needs one row of logits."""
        self.capacity, self._weights, self._buffers = capacity, weights, Buffers()
        self._readers: defaultdict[Node, list[str]] = defaultdict(list)
        self._has_amx = has_amx
        self._parts: defaultdict[Node, list[int]] = defaultdict(list)
        """The widths that a result is written or multiplied in, if not whole."""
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

    def take_quantized(
        self, names: Sequence[str], rows: int, width: int, kept: bool = False, parts: Sequence[int] = ()
    ) -> Any:
        """For those matrices to multiply. None, if all are plain."""
        types = [self._weights.form(name).ggml_type for name in names]
        if not any(each.is_quantized for each in types):
            return None
        make = rows_for(types, for_amx=self._has_amx and not any(part % SUPER_BLOCK for part in parts))
        return self.take(make, rows, width, kept)

    def _note(self, node: Node) -> None:
        self._uses.update(node.inputs)
        if isinstance(node, graph.Attention):
            self._parts[node].append(node.width // heads_of(node, self.capacity).pieces(node.kv_heads))
        if isinstance(node, graph.HeadMatmul):
            self._parts[node.x].append(node.x.width // node.heads)
        match node:
            case graph.HeadMatmul() if node.x.width // node.heads % GROUP:
                return
            case graph.Matmul() | graph.HeadMatmul():
                names = [node.weight]
            case graph.Experts():
                names = list(node.projections)
            case _:
                return
        self.multiplied.add(node.x)
        self._readers[node.x] += names

    def take(self, make: Callable[[int, int], Any], rows: int, width: int, kept: bool = False) -> Any:
        array = self._buffers.take(make, rows, width)
        touched, before = array.nbytes // rows if kept else array.nbytes, self._counted.get(id(array), 0)
        if touched > before:
            self.nbytes, self._counted[id(array)] = self.nbytes + touched - before, touched
        return array

    def _deal_result(self, node: Node, kept: bool) -> None:
        self.floats[node] = self.take(float_rows, self.capacity.rows, node.width, kept)
        quantized = self.take_quantized(
            self._readers[node], self.capacity.rows, node.width, kept, self._parts[node]
        )
        if quantized is not None:
            self.quantized[node] = quantized

    def _deal(self, node: Node, kept: bool) -> None:
        if isinstance(node, graph.Vector | graph.Columns):  # the source of a view is released with it
            return
        self._deal_result(node, kept)
        if scratch := SCRATCH.get(type(node)):
            self.scratch[node] = scratch(self, node)
            self._buffers.give_back(*self.scratch[node])
        self._release(node.inputs)

    def _release(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._uses[node] -= 1
            if self._uses[node]:
                continue
            if isinstance(node, graph.Columns):
                self._release([node.x])
            else:
                self._buffers.give_back(self.floats.get(node), self.quantized.get(node))


def _attention_arrays(space: Workspace, node: graph.Attention) -> AttentionArrays:
    heads, rows = heads_of(node, space.capacity), space.capacity.rows
    sizes = rows * heads.key_stride, partial_rows(rows) * heads.partial_stride
    return AttentionArrays(*(space.take(float_rows, node.kv_heads, heads.group * size) for size in sizes))


def _head_arrays(space: Workspace, node: graph.HeadMatmul) -> HeadArrays:
    x = quantized = out = None
    if node.x.width // node.heads % GROUP:
        shape = space.capacity.rows, node.heads * round_up(node.columns, GROUP)
        x = space.take(float_rows, *shape)
        quantized = space.take_quantized([node.weight], *shape)
    if (size := node.width // node.heads) % GROUP:
        out = space.take(float_rows, space.capacity.rows, node.heads * round_up(size, GROUP))
    return HeadArrays(x, quantized, out)


def _expert_arrays(space: Workspace, node: graph.Experts) -> ExpertArrays:
    rows, experts, used, take = space.capacity.rows, node.router.experts, node.router.used, space.take
    pairs, (first, *rest) = rows * used, node.projections.values()
    return ExpertArrays(
        work=take(float_rows, rows, 4 * round_up(experts, GROUP)),
        weights=take(float_rows, rows, used),
        choices=take(integer_rows, rows, used),
        batches=take(integer_rows, experts + pairs // BATCH_TOKENS, 3),
        sources=take(integer_rows, 1, pairs),
        starts=take(integer_rows, 1, experts),
        gate=take(float_rows, pairs, first),
        up=take(float_rows, pairs, rest[0]) if rest else None,
        quantized=space.take_quantized([node.down], pairs, node.inner_width),
        down=take(float_rows, pairs, node.width),
    )


SCRATCH: dict[type[Node], Callable[[Workspace, Any], Sequence[Any]]] = {
    graph.Attention: _attention_arrays,
    graph.HeadMatmul: _head_arrays,
    graph.Experts: _expert_arrays,
    **sparse_arrays.SCRATCH,
}
"""The arrays that a node needs only while it runs. Unlike its lowering, this needs no compiler."""
