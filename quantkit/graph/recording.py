"""An architecture's nodes, and how they fall into segments once layers and tensors have devices."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from quantkit import graph
from quantkit.errors import UnsupportedError
from quantkit.graph.derived import source_of
from quantkit.graph.fusion import fuse
from quantkit.graph.narrowing import narrowed
from quantkit.graph.nodes import Node
from quantkit.graph.offload import ChosenExperts, with_cached_experts
from quantkit.graph.ops import Ops
from quantkit.reference.formulas import Call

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
    streamed: frozenset[Node] = frozenset()
    """Those of `nodes` whose matrices the device does not hold, and gets from the CPU in each step."""
    cached: frozenset[Node] = frozenset()
    """The `Experts` among `nodes` that compute only what the device has in its cache."""
    logits: Node | None = None
    """The result of the plan, if that has a head."""


@dataclass
class _Draft(Generic[_Place]):
    place: _Place
    inputs: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


class Recording:
    """The nodes after fusion, which leaves the norms with the gains `shown` as they are.

    A *stage* is a layer's number. The head's is the layer count, and the embedding has the first stage.
    With `narrow`, layers may be left only the rows that need logits (see `narrowing.py`).
    """

    def __init__(
        self,
        architecture: Architecture,
        ops: Ops,
        layers: range,
        *,
        embed: bool = True,
        head: bool = True,
        shown: Collection[str] = (),
        narrow: bool = False,
    ) -> None:
        self.layers, self.has_head, self.vocabulary = layers, head, architecture.vocabulary
        self.hidden = None if embed else graph.Hidden(architecture.width)
        states = [self.hidden or architecture.embed(ops)]
        for index in layers:
            states.append(architecture.layer(ops, states[-1], index))
        self._ends, self._head_stage = [x.serial for x in states[1:]], architecture.layer_count
        output = architecture.head(ops, states[-1]) if head else states[-1]
        new = narrowed(output) if narrow else {}
        self._index(fuse(new.get(output, output), [new.get(x, x) for x in states], shown))

    def with_cached_experts(self, slots: Mapping[str, int]) -> "Recording":
        """See `offload.py`. The cached part stays with its layer, and the rest goes with its tensors."""
        if not slots:
            return self
        other = copy(self)
        other._index(*with_cached_experts(self.output, slots))
        return other

    def _index(self, output: Node, cached: frozenset[Node] = frozenset()) -> None:
        self.output, self._cached = output, cached
        everything = graph.in_order(self.output)
        self.inputs = [node for node in everything if isinstance(node, graph.Input)]
        self.nodes = [node for node in everything if not isinstance(node, graph.Hidden | graph.Input)]
        stages = [*self.layers, self._head_stage]
        self.stages = {node: stages[bisect_left(self._ends, node.serial)] for node in self.nodes}
        self.tensors = {
            node: name for node in self.nodes if (name := _leading_tensor(node)) and node not in cached
        }
        """For each node that can run away from its layer, the tensor that it goes with."""
        self._keepers = _keepers(self.nodes)
        self.tied_layers = {
            layer
            for reader, keeper in self._keepers.items()
            for layer in range(self.stages[keeper] + 1, self.stages[reader] + 1)
        }
        """Those that cannot be recorded without the layer before, because of a shared KV cache."""
        self._inputs = {node: node.inputs for node in self.nodes}
        self._kept = frozenset(graph.logit_nodes(self.nodes))
        _check_logit_rows(self._kept)

    def cut(
        self,
        homes: Mapping[int, _Place],
        elsewhere: Mapping[str, _Place],
        shown: Iterable[Node] = (),
        streamed: Mapping[str, _Place] | None = None,
    ) -> list[tuple[_Place, Segment]]:
        """Segments in running order, given the place of each stage and of the tensors that lie apart.

        The nodes `shown` come to the host even if no other device reads them. Products by the tensors in
        `streamed` run in those places instead, with the row-wise nodes that follow them.
        """
        places = self._places(homes, elsewhere)
        moved = self._moved(places, streamed) if streamed else {}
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

        for node, place in (places | moved).items():
            # A choice of experts goes to the CPU at once, and the GPU goes on with its own part.
            if not drafts or drafts[-1].place != place or isinstance(drafts[-1].nodes[-1], ChosenExperts):
                drafts.append(_Draft(place))
            add(node, drafts[-1], present[place])

        wanted = {self.output, *shown}.union(*(draft.inputs for draft in drafts))
        return [(draft.place, self._segment(draft, wanted, moved)) for draft in drafts]

    def _places(self, homes: Mapping[int, _Place], elsewhere: Mapping[str, _Place]) -> dict[Node, _Place]:
        places: dict[Node, _Place] = {}
        for node in self.nodes:
            if _follows_its_reader(node):
                continue
            place = homes[self.stages[node]]
            if node in self._keepers:
                place = places[self._keepers[node]]
            elif node in self.tensors:
                place = elsewhere.get(self.tensors[node], place)
            elif isinstance(node, graph.Elementwise) and not _is_sum(node):
                place = next((places[x] for x in reversed(self._inputs[node]) if x in places), place)
            places[node] = place
        return places

    def can_stream(self, node: Node) -> bool:
        """What has only the rows that need logits is not worth it."""
        is_product = isinstance(node, graph.Matmul | graph.Experts)
        return is_product and node not in self._kept and self.stages[node] != self._head_stage

    def _moved(self, places: Mapping[Node, _Place], streamed: Mapping[str, _Place]) -> dict[Node, _Place]:
        moved: dict[Node, _Place] = {}
        for node, place in places.items():
            if self.can_stream(node) and self.tensors[node] in streamed:
                moved[node] = streamed[self.tensors[node]]
            elif isinstance(node, graph.Rowwise | graph.Hadamard) and node not in self._kept:
                sources = (x.x if isinstance(x, graph.Columns) else x for x in self._inputs[node])
                if followed := [x for x in sources if x in moved and places[x] == place]:
                    moved[node] = moved[followed[-1]]
        return moved

    def _segment(self, draft: _Draft[_Place], wanted: set[Node], moved: Collection[Node]) -> Segment:
        nodes = tuple(sorted(draft.nodes, key=lambda node: node.serial))
        outputs = tuple(filter(wanted.__contains__, nodes))
        streamed = frozenset(node for node in nodes if node in moved and node.matrices)
        offloaded = streamed, self._cached.intersection(nodes)
        logits = self.output if self.has_head else None
        return Segment(tuple(draft.inputs), nodes, outputs, self._kept, *offloaded, logits)


def _keepers(nodes: list[Node]) -> dict[Node, Node]:
    """For each attention that shares a cache, the node that writes it."""
    writers: dict[graph.CacheShape, Node] = {}
    keepers: dict[Node, Node] = {}
    for node in nodes:
        if node.cache:
            writers[node.cache] = node
        elif isinstance(node, graph.Attention):
            if node.reads not in writers:
                raise UnsupportedError(
                    f"This model's later layers read the KV cache of layer {node.layer}, and cannot run "
                    "apart from it. Give them all to one rank."
                )
            keepers[node] = writers[node.reads]
    return keepers


def _follows_its_reader(node: Node) -> bool:
    return isinstance(node, graph.Vector | graph.Columns)


def _is_sum(node: graph.Elementwise) -> bool:
    """A sum stays with the layer's residual. Any other formula goes to where its operands are."""
    return isinstance(node.formula, Call) and node.formula.primitive == "add"


def _check_logit_rows(kept: frozenset[Node]) -> None:
    for node in kept:
        has_all_rows = [x not in kept for x in node.inputs if not isinstance(x, graph.Vector)]
        if node.cache or node.state or any(has_all_rows) != isinstance(node, graph.LogitRows):
            raise ValueError(f"{type(node).__name__} needs every row of the step, but follows logit_rows.")


def _leading_tensor(node: Node) -> str | None:
    """Norms of several heads stay with their layer, as do attention and recurrent nodes with their memory."""
    if isinstance(node, graph.Rowwise):
        gains = (x.weight for x in node.inputs if isinstance(x, graph.Vector) and x.width == node.width)
        return next(gains, None) if node.formula.norm and node.heads == 1 else None
    names = () if isinstance(node, graph.Vector) else node.weights
    return source_of(names[0]) if names else None
