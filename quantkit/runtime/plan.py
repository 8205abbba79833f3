"""A step's route through the devices."""

from collections.abc import Sequence
from typing import Protocol

from quantkit.errors import ArgumentError
from quantkit.runtime.device import Device, Floats, Segment, Taps
from quantkit.runtime.graph import Hidden, Node, Ops, in_order, logit_nodes, matrices_of
from quantkit.runtime.step import Step


class Architecture(Protocol):
    layer_count: int
    width: int
    vocabulary: int

    def embed(self, ops: Ops) -> Node: ...

    def layer(self, ops: Ops, x: Node, index: int) -> Node: ...

    def head(self, ops: Ops, x: Node) -> Node: ...


def record(architecture: Architecture, ops: Ops, layers: range, *, embed: bool, head: bool) -> list[Node]:
    x = architecture.embed(ops) if embed else Hidden(architecture.width)
    for index in layers:
        x = architecture.layer(ops, x, index)
    return in_order(architecture.head(ops, x) if head else x)


def _whole(nodes: list[Node]) -> Segment:
    inputs = tuple(node for node in nodes if isinstance(node, Hidden))
    own = tuple(node for node in nodes if not isinstance(node, Hidden))
    return Segment(inputs, own, (nodes[-1],), frozenset(logit_nodes(nodes)))


class Plan:
    """Runs consecutive ranges of layers, each on its device.

    Without `embed` it starts from hidden states, and without `head` it gives them in place of logits.
    """

    def __init__(
        self,
        architecture: Architecture,
        ops: Ops,
        placement: Sequence[tuple[Device, range]],
        *,
        embed: bool = True,
        head: bool = True,
        taps: Taps | None = None,
    ) -> None:
        self._taps = taps or {}
        self._hidden_width = None if embed else architecture.width
        self._devices = [device for device, _ in placement]
        self.rows = min(device.room.rows for device in self._devices)
        self._nodes = [
            record(
                architecture,
                ops,
                layers,
                embed=embed and index == 0,
                head=head and index == len(placement) - 1,
            )
            for index, (_, layers) in enumerate(placement)
        ]
        if strays := set(self._taps).difference(*(matrices_of(nodes) for nodes in self._nodes)):
            raise ArgumentError(f"No matmul in these layers uses {min(strays)}. Tap one that does.")
        self._compile()

    def _compile(self) -> None:
        self._programs = [
            device.load([_whole(nodes)], self._taps)
            for device, nodes in zip(self._devices, self._nodes, strict=True)
        ]
        self._revisions = [device.revision for device in self._devices]

    def run(self, step: Step, hidden: Floats | None = None) -> Floats:
        expected = None if self._hidden_width is None else (len(step.tokens), self._hidden_width)
        if (None if hidden is None else hidden.shape) != expected:
            raise ArgumentError(
                f"This plan takes {f'hidden states of shape {expected}' if expected else 'tokens alone'}."
            )
        if self._revisions != [device.revision for device in self._devices]:
            self._compile()
        if len(step.tokens) > self.rows:
            raise ArgumentError(f"A step has {len(step.tokens)} rows. Give 1 to {self.rows}.")
        for program in self._programs:
            program.begin(step)
            program.run(0, [] if hidden is None else [hidden])
            (hidden,) = program.fetch(0)
        assert hidden is not None
        return hidden
