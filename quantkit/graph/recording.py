"""An architecture's nodes, and how they fall into segments once layers and tensors have devices."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from quantkit import graph
from quantkit.graph.derived import source_of
from quantkit.graph.nodes import Node, Ops

_Place = TypeVar("_Place", bound=Hashable)


class Architecture(Protocol):
    layer_count: int
    width: int
    vocabulary: int

    def embed(self, ops: Ops) -> Node: ...

    def layer(self, ops: Ops, x: Node, index: int) -> Node: ...

    def head(self, ops: Ops, x: Node) -> Node: ...


@dataclass(frozen=True)
class Segment:
    """Nodes that run one after another on one device, with no transfer between them.

    They read each other, `inputs`, and the nodes and inputs of the device's earlier segments, which stay
    where they are. A node that is the same for every row (a Vector) is never transferred: each device that
    reads it has it among its own nodes.
    """

    inputs: tuple[Node, ...]
    """Nodes of any kind that ran elsewhere, or the caller's hidden states. They need only room."""
    nodes: tuple[Node, ...]
    outputs: tuple[Node, ...]
    """Those of `nodes` that another device or the caller reads."""
    kept: frozenset[Node] = frozenset()
    """The plan's nodes that have only the rows that need logits, which may be none."""


@dataclass
class _Draft(Generic[_Place]):
    place: _Place
    inputs: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


class Recording:
    """A *stage* is a layer's number. The head's is the layer count, and the embedding has the first stage."""

    def __init__(
        self, architecture: Architecture, ops: Ops, layers: range, *, embed: bool = True, head: bool = True
    ) -> None:
        self.layers, self.has_head, self.vocabulary = layers, head, architecture.vocabulary
        self.hidden = None if embed else graph.Hidden(architecture.width)
        x, ends = self.hidden or architecture.embed(ops), []
        for index in layers:
            x = architecture.layer(ops, x, index)
            ends.append(x.serial)
        self.output = architecture.head(ops, x) if head else x
        self.nodes = [node for node in graph.in_order(self.output) if node is not self.hidden]
        stages = [*layers, architecture.layer_count]
        self.stages = {node: stages[bisect_left(ends, node.serial)] for node in self.nodes}
        self.tensors = {node: name for node in self.nodes if (name := _leading_tensor(node))}
        """For each node that can run away from its layer, the tensor that it goes with."""
        self._inputs = {node: node.inputs for node in self.nodes}
        self._kept = frozenset(graph.logit_nodes(self.nodes))

    def cut(
        self, homes: Mapping[int, _Place], elsewhere: Mapping[str, _Place], shown: Iterable[Node] = ()
    ) -> list[tuple[_Place, Segment]]:
        """Segments in running order, given the place of each stage and of the tensors that lie apart.

        The nodes `shown` come to the host even if no other device reads them.
        """
        places: dict[Node, _Place] = {}
        drafts: list[_Draft[_Place]] = []
        present: defaultdict[_Place, set[Node]] = defaultdict(set)

        def add(node: Node, draft: _Draft[_Place], here: set[Node]) -> None:
            for source in self._inputs[node]:
                if source not in here and _follows_its_reader(source):
                    add(source, draft, here)
                elif source not in here:
                    draft.inputs.append(source)
                    here.add(source)
            draft.nodes.append(node)
            here.add(node)

        for node in self.nodes:
            if _follows_its_reader(node):
                continue
            place = homes[self.stages[node]]
            if node in self.tensors:
                place = elsewhere.get(self.tensors[node], place)
            elif isinstance(node, graph.Gated | graph.Scale):
                place = places.get(self._inputs[node][-1], place)
            places[node] = place
            if not drafts or drafts[-1].place != place:
                drafts.append(_Draft(place))
            add(node, drafts[-1], present[place])

        wanted = {self.output, *shown}.union(*(draft.inputs for draft in drafts))
        return [(draft.place, self._segment(draft, wanted)) for draft in drafts]

    def _segment(self, draft: _Draft[_Place], wanted: set[Node]) -> Segment:
        nodes = tuple(sorted(draft.nodes, key=lambda node: node.serial))
        return Segment(tuple(draft.inputs), nodes, tuple(filter(wanted.__contains__, nodes)), self._kept)


def _follows_its_reader(node: Node) -> bool:
    return isinstance(node, graph.Vector | graph.Columns)


def _leading_tensor(node: Node) -> str | None:
    """Norms of several heads stay with attention, and attention with its layer's KV cache."""
    if isinstance(node, graph.RmsNorm):
        return node.gain.weight if node.heads == 1 else None
    names = () if isinstance(node, graph.Vector) else node.weights
    return source_of(names[0]) if names else None
