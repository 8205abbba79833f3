"""How a GPU holds its segments' weights and values, as far as the headers settle it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.recording import Segment
from quantkit.graph.sparse import Pool, StoreCells
from quantkit.graph.weights import Weights
from quantkit.kernels.cuda.attention_kernels import Heads
from quantkit.kernels.gpu.matrix import FEW_TOKENS, GPU_TYPES, TILE_ROWS, Shape
from quantkit.reference.types import TYPES_BY_NAME
from quantkit.runtime.cache.step import CPU_ROWS, GPU_ROWS, PAGE
from quantkit.runtime.devices.cells import holds_cells, page_bytes
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.views import View

Names: TypeAlias = tuple[str, ...]

_SOME_LOGIT_ROWS = 128


class Stack(NamedTuple):
    """Matrices that lie one under another, as one, to share a launch. Experts are stacked each by itself."""

    names: Names
    experts: int = 1

    def shape(self, weights: Weights) -> Shape:
        forms = [weights.form(name) for name in self.names]
        ggml_type = forms[0].ggml_type if forms[0].ggml_type in GPU_TYPES else TYPES_BY_NAME["F32"]
        return Shape(
            ggml_type, sum(form.rows for form in forms) // self.experts, forms[0].columns, self.experts
        )


def stacks_of(weights: Weights, node: Node) -> list[Stack]:
    match node:
        case graph.Embedding():
            return [Stack((node.weight,))]
        case graph.Experts(gate=str() as gate) if (
            weights.form(gate).ggml_type == weights.form(node.up).ggml_type
            and node.inner_width % TILE_ROWS == 0
        ):
            return [Stack(names, node.router.experts) for names in ((gate, node.up), (node.down,))]
    return [Stack((name,), count) for name, count in node.matrices.items()]


def _cached_heads(cache: graph.CacheShape, capacity: Capacity) -> Heads:
    """Right in all that the layout of pages depends on."""
    heads = Heads(cache.kv_heads, 1, cache.key_size, cache.value_size, PAGE, latent=not cache.value_size)
    return replace(heads, key_type=capacity.key_type, value_type=capacity.value_type)


def cache_sizes(cache: graph.CacheShape, capacity: Capacity) -> list[int]:
    """The bytes of each of its allocations. One page lies after another."""
    if holds_cells(cache):
        return [capacity.pages_of(cache) * size for size in page_bytes(cache, capacity)]
    return _cached_heads(cache, capacity).cache_bytes(capacity.pages_of(cache))


class GpuLayout:
    def __init__(self, weights: Weights, segments: Sequence[Segment], capacity: Capacity) -> None:
        self.segments, self.capacity = segments, capacity
        self.nodes = [node for segment in segments for node in segment.nodes]
        self.kept = frozenset().union(*(segment.kept for segment in segments))
        self.outputs = {node for segment in segments for node in segment.outputs}
        self.streamed = frozenset().union(*(segment.streamed for segment in segments))
        apart = self.streamed.union(*(segment.cached for segment in segments))
        self.offloaded = {node: stacks_of(weights, node) for node in self.nodes if node in apart}
        """The nodes whose matrices the CPU holds. They have no `stacks` or `fused_projections`."""
        self.users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for source in node.inputs:
                self.users[source].append(node)
        self.fused_projections: dict[Node, list[graph.Matmul]] = {}
        """For each Matmul, those that share its launch."""
        for segment in segments:
            self._fuse_projections(weights, segment)
        self.stacks = {node: stacks for node in self.nodes if (stacks := self._own_stacks(weights, node))}
        self.vectors: dict[Names, int] = {
            (n.weight,): n.width for n in self.nodes if isinstance(n, graph.Vector)
        }
        for members in self.fused_projections.values():
            if biases := self.biases(members):
                self.vectors[biases] = sum(node.width for node in members)
        self.head_norms = {n for n in self.nodes if isinstance(n, graph.RmsNorm) and self._is_head_norm(n)}
        """Those that attention applies itself."""
        self.heads = {node: self._heads(node) for node in self.nodes if isinstance(node, graph.Attention)}
        self.views: dict[Node, View] = {
            node: View.of(node, capacity, node in self.kept) for node in self.heads
        }
        for node in self.nodes:
            if isinstance(node, Pool | StoreCells):
                self.views[node] = View(windowed=bool(node.cache and capacity.is_windowed(node.cache)))
        self.caches = {node.cache: cache_sizes(node.cache, capacity) for node in self.nodes if node.cache}

    def _fuse_projections(self, weights: Weights, segment: Segment) -> None:
        """Matrices of one type with one input, such as Q, K and V. Their results are strided."""
        found: defaultdict[object, list[graph.Matmul]] = defaultdict(list)
        for node in segment.nodes:
            if isinstance(node, graph.Matmul) and node not in self.offloaded:
                is_alone = (
                    node.width % TILE_ROWS != 0
                    or node in self.outputs
                    or not isinstance(node.addend, graph.Vector | None)
                    or any(isinstance(user, graph.HeadMatmul) for user in self.users[node])
                )
                kind = (node.x, weights.form(node.weight).ggml_type, node.scale, node.addend is None)
                self.fused_projections[node] = found[node if is_alone else kind]
                self.fused_projections[node].append(node)

    @staticmethod
    def biases(members: list[graph.Matmul]) -> Names:
        return tuple(node.addend.weight for node in members if isinstance(node.addend, graph.Vector))

    def _own_stacks(self, weights: Weights, node: Node) -> list[Stack]:
        if members := self.fused_projections.get(node):
            return [Stack(tuple(member.weight for member in members))]
        return [] if node in self.offloaded else stacks_of(weights, node)

    def _is_head_norm(self, node: graph.RmsNorm) -> bool:
        return (
            node not in self.outputs
            and node.groups == 1
            and all(
                isinstance(user, graph.Attention) and node is not user.v and user.key_size == node.gain.width
                for user in self.users[node]
            )
        )

    def _heads(self, node: graph.Attention) -> Heads:
        count = 2 * len(node.rope.frequencies)
        first = node.key_size - count if node.rope.last else 0
        return replace(
            _cached_heads(node.reads, self.capacity),
            group=node.group,
            value_size=node.value_size,
            rotated=range(first, first + count),
            neox=node.rope.neox,
            normed=node.q in self.head_norms or node.k in self.head_norms,
            window=node.window,
            axes=bool(node.rope.axes),
            capped=bool(node.soft_cap),
            shared=node.source is not None,
        )

    def buffer_rows(self, node: Node, kept_rows: int) -> int:
        """The rows that a node's buffer holds. Room for many logits is large, and taken only if asked for."""
        more = (CPU_ROWS, GPU_ROWS) if self.capacity.rows > GPU_ROWS else ()
        sizes = (FEW_TOKENS, _SOME_LOGIT_ROWS, *more) if node in self.kept else ()
        return min([self.capacity.rows, *(size for size in sizes if size >= kept_rows)])

    def lifetimes(self, is_passed_on: Callable[[Node], bool]) -> Iterator[tuple[int, Node, list[Node]]]:
        """(segment, node, the nodes whose values it is the last to read), in order, inputs included.

        A node that is passed on holds no values: its users read its inputs.
        """
        arriving = {node for segment in self.segments for node in segment.inputs}
        passed: dict[Node, list[Node]] = {}
        reads: dict[Node, list[Node]] = {}
        for node in self.nodes:
            sources = [found for source in node.inputs for found in passed.get(source, [source])]
            (passed if is_passed_on(node) else reads)[node] = sources
        uses = Counter(source for sources in reads.values() for source in sources)
        fetched = [[s for n in part.outputs for s in passed.get(n, [n])] for part in self.segments]
        for sources in fetched:
            uses.update(sources)
        for index, segment in enumerate(self.segments):
            order = (*segment.inputs, *segment.nodes)
            for node in order:
                sources = [] if node in arriving else reads.get(node, [])
                sources = sources + fetched[index] if node is order[-1] else sources
                uses.subtract(sources)
                yield index, node, [source for source in dict.fromkeys(sources) if not uses[source]]
