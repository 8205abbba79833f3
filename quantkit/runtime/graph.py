"""The operations of a step. An architecture records them once through `Ops`; each device runs them its way.

A node stands for float32 [rows of the step, width]. Weights are named, never held, so a device owns them.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from quantkit.errors import FormatError
from quantkit.format import GGUFFile
from quantkit.runtime.rope import Rope

_SERIALS = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    width: int
    serial: int = field(init=False, default_factory=lambda: next(_SERIALS))

    @property
    def inputs(self) -> "list[Node]":
        return [value for value in vars(self).values() if isinstance(value, Node)]

    def __add__(self, other: "Node") -> "Node":
        assert self.width == other.width
        for product, addend in ((other, self), (self, other)):
            if isinstance(product, Matmul) and product.addend is None:
                return replace(product, addend=addend)
        return Add(self.width, self, other)


@dataclass(frozen=True, eq=False, repr=False)
class Hidden(Node):
    """The hidden states that the caller or the previous segment supplies."""


@dataclass(frozen=True, eq=False, repr=False)
class Embedding(Node):
    weight: str


@dataclass(frozen=True, eq=False, repr=False)
class Vector(Node):
    """A weight that is the same for every row."""

    weight: str


@dataclass(frozen=True, eq=False, repr=False)
class Add(Node):
    left: Node
    right: Node


@dataclass(frozen=True, eq=False, repr=False)
class RmsNorm(Node):
    x: Node
    gain: Vector
    epsilon: float


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Node):
    x: Node
    weight: str
    addend: Node | None = None


@dataclass(frozen=True, eq=False, repr=False)
class SwiGLU(Node):
    gate: Node
    up: Node


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Node):
    """Rotates q and k, adds k and v to the layer's cache, and attends to each row's own sequence so far."""

    q: Node
    k: Node
    v: Node
    layer: int
    kv_heads: int
    rope: Rope
    scale: float

    @property
    def key_size(self) -> int:
        return self.k.width // self.kv_heads

    @property
    def value_size(self) -> int:
        return self.v.width // self.kv_heads

    @property
    def group(self) -> int:
        return self.q.width // self.k.width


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


def matrices_of(nodes: list[Node]) -> Iterator[str]:
    return (node.weight for node in nodes if isinstance(node, Matmul))


class Ops:
    """Records nodes, and checks the type and shape of each tensor that they name. No data is read."""

    def __init__(self, file: GGUFFile) -> None:
        self._file = file
        self.used: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self._file.tensors

    def checked(self, name: str, *shape: int) -> str:
        remedy = "The file is damaged or was converted wrongly; download or convert it again."
        if not self.has(name):
            raise FormatError(f"{self._file.path} lacks the tensor {name}. {remedy}")
        tensor = self._file.tensors[name]
        _ = tensor.ggml_type  # refuses what cannot be decoded
        if (1,) * (len(shape) - len(tensor.shape)) + tensor.shape != (1,) * (
            len(tensor.shape) - len(shape)
        ) + shape:
            raise FormatError(
                f"{self._file.path}: tensor {name} has shape {list(tensor.shape)}, but the metadata implies "
                f"{list(shape)}. {remedy}"
            )
        self.used.add(name)
        return name

    def embedding(self, name: str, vocabulary: int, width: int) -> Node:
        return Embedding(width, self.checked(f"{name}.weight", vocabulary, width))

    def rms_norm(self, x: Node, name: str, epsilon: float) -> Node:
        return RmsNorm(x.width, x, Vector(x.width, self.checked(f"{name}.weight", x.width)), epsilon)

    def linear(self, x: Node, name: str, width: int) -> Node:
        """Multiply by `name.weight`, and add `name.bias` if the file has it."""
        bias = Vector(width, self.checked(f"{name}.bias", width)) if self.has(f"{name}.bias") else None
        return Matmul(width, x, self.checked(f"{name}.weight", width, x.width), bias)

    def swiglu(self, gate: Node, up: Node) -> Node:
        return SwiGLU(gate.width, gate, up)

    def attention(
        self, q: Node, k: Node, v: Node, *, layer: int, kv_heads: int, rope: Rope, scale: float
    ) -> Node:
        return Attention(q.width // k.width * v.width, q, k, v, layer, kv_heads, rope, scale)

    def logit_rows(self, x: Node) -> Node:
        return LogitRows(x.width, x)
