"""The operations of a step. An architecture records them once through `Ops`; each device runs them its way.

A node stands for float32 [rows of the step, width]. Weights are named, never held, so a device owns them.
Where a node has heads, they are equal runs of consecutive columns. Any node may feed any other.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeAlias

from quantkit.graph.weights import Form
from quantkit.reference import formulas
from quantkit.reference.formulas import Formula, Number, Read

Operand: TypeAlias = "Node | float"

_SERIALS = itertools.count(step=8)  # with room for the nodes that later passes put in between


@dataclass(frozen=True)
class CacheShape:
    """What a layer keeps of each position: for each KV head, a key and a value."""

    layer: int
    kv_heads: int
    key_size: int
    value_size: int
    """0 where the values are part of the keys."""
    window: int | None = None
    """Nothing older is ever read."""
    ratio: int = 1
    """So many positions share a cell, which lies in the page of the last of them."""
    kind: str = "attention"
    """With the layer, it names the cache."""

    def cells_in(self, page_positions: int) -> int:
        return -(-page_positions // self.ratio)


@dataclass(frozen=True)
class StateShape:
    """What a recurrent node keeps for each sequence, whatever its length: so many float32 values."""

    layer: int
    kind: str
    """With the layer, it names the state."""
    values: int


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    width: int
    serial: int = field(kw_only=True, default_factory=lambda: next(_SERIALS))
    """Its place in the running order. A node that fusion makes has that of the last one it replaces."""

    @property
    def inputs(self) -> "list[Node]":
        return [value for value in vars(self).values() if isinstance(value, Node)]

    @property
    def weights(self) -> tuple[str, ...]:
        """The weights that this node itself names. `derived.tensor_of` gives their shapes and types."""
        return tuple(value for value in vars(self).values() if isinstance(value, str))

    @property
    def matrices(self) -> dict[str, int]:
        """Those of its weights that it multiplies by, and how many equal matrices each stacks."""
        return {}

    @property
    def cache(self) -> CacheShape | None:
        return None

    @property
    def state(self) -> StateShape | None:
        return None

    def traffic(self, form: Callable[[str], Form], cell_bytes: int, cached: int) -> float:
        """The bytes that it moves to decode a token, after `cached` others that each left `cell_bytes`."""
        state_bytes = 4 * self.state.values if self.state else 0
        return sum(form(name).nbytes for name in self.weights) + 2 * state_bytes

    def reading(self, new: Mapping["Node", "Node"]) -> "Node":
        """The same operation, with other nodes in the place of those inputs."""
        changes: dict[str, Any] = {
            k: new[v] for k, v in vars(self).items() if isinstance(v, Node) and v in new
        }
        return replace(self, **changes) if changes else self

    def __add__(self, other: Operand) -> "Node":
        return elementwise(Formula.__add__, self, other)

    def __mul__(self, other: Operand) -> "Node":
        return self if other == 1 else elementwise(Formula.__mul__, self, other)


@dataclass(frozen=True, eq=False, repr=False)
class Hidden(Node):
    """The hidden states that the caller or the previous segment supplies."""


@dataclass(frozen=True, eq=False, repr=False)
class Embedding(Node):
    weight: str

    def traffic(self, form: Callable[[str], Form], cell_bytes: int, cached: int) -> float:
        return form(self.weight).nbytes / form(self.weight).rows


@dataclass(frozen=True, eq=False, repr=False)
class Vector(Node):
    """A weight of any shape, flattened, which is the same for every row."""

    weight: str


@dataclass(frozen=True, eq=False, repr=False)
class Columns(Node):
    """`x[:, first : first + width]`, as a view."""

    x: Node
    first: int


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Node):
    """Computes a formula of its operands. It may hold a norm of each of its heads."""

    operands: tuple[Operand, ...]
    formula: Formula
    heads: int = 1

    @property
    def inputs(self) -> list[Node]:
        return [operand for operand in self.operands if isinstance(operand, Node)]

    def reading(self, new: Mapping[Node, Node]) -> Node:
        return replace(
            self, operands=tuple(new.get(o, o) if isinstance(o, Node) else o for o in self.operands)
        )


@dataclass(frozen=True, eq=False, repr=False)
class RmsNorm(Node):
    """Norms each head alone. It is a formula too, but one that matmuls and attention can apply themselves."""

    x: Node
    gain: Vector
    epsilon: float
    groups: int = 1
    """The heads that the gain spans: one, so that all share it, or all."""

    @property
    def heads(self) -> int:
        return self.width // self.gain.width * self.groups

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.x, self.gain, float(self.epsilon)

    @property
    def formula(self) -> Formula:
        return _NORM if self.gain.width == self.width else _NORM_WITH_SHARED_GAIN


_NORM = formulas.rms_norm(Read(0), Read(1), Number(2))
_NORM_WITH_SHARED_GAIN = formulas.rms_norm(Read(0), Read(1, stride=0), Number(2))

Rowwise = Elementwise | RmsNorm
"""The nodes that have `operands`, a `formula` and `heads`, which is all that a backend needs of them."""


def elementwise(function: Callable[..., Formula], *operands: Operand) -> Elementwise:
    """An operand that is narrower than the widest has one value for each head, or one for the row."""
    widths = {operand.width for operand in operands if isinstance(operand, Node)}
    width, heads = max(widths), max(widths - {max(widths)}, default=1)
    if width % heads or widths - {1, heads, width}:
        raise ValueError(f"Operands of widths {sorted(widths)} do not have the same heads.")
    reads = [
        (Read(index) if each.width == width else Read(index, int(each.width > 1), 0))
        if isinstance(each, Node)
        else Number(index)
        for index, each in enumerate(operands)
    ]
    own = tuple(each if isinstance(each, Node) else float(each) for each in operands)
    return Elementwise(width, own, _traced(function, *reads), heads)


@cache
def _traced(function: Callable[..., Formula], *reads: Read) -> Formula:
    return function(*reads)


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Node):
    """`scale * x @ weight.T + addend`. Fusion fills in the last two."""

    x: Node
    weight: str
    addend: Node | None = None
    scale: float = 1.0

    @property
    def matrices(self) -> dict[str, int]:
        return {self.weight: 1}


@dataclass(frozen=True, eq=False, repr=False)
class HeadMatmul(Node):
    """Multiplies the first `columns` values of each head of x by that head's own matrix.

    The weight is [heads, width / heads, columns], like experts that are all always chosen.
    """

    x: Node
    weight: str
    heads: int
    columns: int

    @property
    def matrices(self) -> dict[str, int]:
        return {self.weight: self.heads}


@dataclass(frozen=True, eq=False, repr=False)
class Join(Node):
    """Each head is that of `front`, filled up to `width / heads` with the last values of `back`'s."""

    front: Node
    back: Node
    heads: int


@dataclass(frozen=True, eq=False, repr=False)
class LogitRows(Node):
    """Keeps only the rows that need logits. Whatever follows runs on those."""

    x: Node


def in_order(output: Node) -> list[Node]:
    """The nodes that `output` depends on, and itself, as they were recorded."""
    found, pending = {output}, [output]
    while pending:
        fresh = set(pending.pop().inputs) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda node: node.serial)


def logit_nodes(nodes: list[Node]) -> set[Node]:
    """Those that run only on the rows that need logits."""
    found: set[Node] = set()
    for node in nodes:
        if isinstance(node, LogitRows) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found
