"""The operations of a step. An architecture records them once through `Ops`; each device runs them its way.

A node stands for float32 [rows of the step, width]. Weights are named, never held, so a device owns them.
Where a node has heads, they are equal runs of consecutive columns.
"""

import itertools
from dataclasses import dataclass, field, replace

from quantkit.errors import FormatError
from quantkit.format import GGUFFile
from quantkit.graph.derived import tensor_of
from quantkit.graph.rope import Rope

_SERIALS = itertools.count()


@dataclass(frozen=True)
class CacheShape:
    """What a layer keeps of each position: for each KV head, a key and a value."""

    layer: int
    kv_heads: int
    key_size: int
    value_size: int
    """0 where the values are part of the keys."""


@dataclass(frozen=True)
class StateShape:
    """What a recurrent node keeps for each sequence, whatever its length: so many float32 values."""

    layer: int
    kind: str
    """With the layer, it names the state."""
    values: int


@dataclass(frozen=True)
class Router:
    """How a row's logits choose its experts.

    Chances are the softmax or sigmoid of the logits, and scores are the chances plus a bias. Groups are runs
    of experts, ranked by the sum of their two best scores. The `used` best scores in the `groups_used` best
    groups win; ties go to the lower index. An expert's weight is its chance, divided by the winners' sum (at
    least 2^-14) if `normalise`, times `scale`.
    """

    experts: int
    used: int
    sigmoid: bool = False
    groups: int = 1
    groups_used: int = 1
    normalise: bool = False
    scale: float = 1.0


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    width: int
    serial: int = field(init=False, default_factory=lambda: next(_SERIALS))

    @property
    def inputs(self) -> "list[Node]":
        return [value for value in vars(self).values() if isinstance(value, Node)]

    @property
    def weights(self) -> tuple[str, ...]:
        """The weights that this node itself names. `derived.tensor_of` gives their shapes and types."""
        return tuple(value for value in vars(self).values() if isinstance(value, str))

    @property
    def cache(self) -> CacheShape | None:
        return None

    @property
    def state(self) -> StateShape | None:
        return None

    def __add__(self, other: "Node") -> "Node":
        assert self.width == other.width
        for product, addend in ((other, self), (self, other)):
            if isinstance(product, Matmul | Experts) and product.addend is None:
                return replace(product, addend=addend)
        return Add(self.width, self, other)

    def __mul__(self, factor: float) -> "Node":
        if factor == 1:
            return self
        if isinstance(self, Matmul) and self.addend is None:
            return replace(self, scale=self.scale * factor)
        if isinstance(self, Experts) and self.addend is None:
            return replace(self, router=replace(self.router, scale=self.router.scale * factor))
        return Scale(self.width, self, factor)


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
class Columns(Node):
    """`x[:, first : first + width]`, as a view. It feeds only RmsNorm and Attention."""

    x: Node
    first: int


@dataclass(frozen=True, eq=False, repr=False)
class Add(Node):
    left: Node
    right: Node


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Node):
    """`y = factor * x`; with a cap, `cap * tanh(y / cap)`. A multiplier that no product could absorb."""

    x: Node
    factor: float
    cap: float = 0.0


@dataclass(frozen=True, eq=False, repr=False)
class RmsNorm(Node):
    """Each head of `gain.width` values is normed alone. The result of several heads feeds only Attention."""

    x: Node
    gain: Vector
    epsilon: float

    @property
    def heads(self) -> int:
        return self.width // self.gain.width


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Node):
    """`scale * x @ weight.T + addend`."""

    x: Node
    weight: str
    addend: Node | None = None
    scale: float = 1.0


@dataclass(frozen=True, eq=False, repr=False)
class HeadMatmul(Node):
    """Multiplies the first `columns` values of each head of x by that head's own matrix.

    The weight is [heads, width / heads, columns], like experts that are all always chosen.
    """

    x: Node
    weight: str
    heads: int
    columns: int


@dataclass(frozen=True, eq=False, repr=False)
class Join(Node):
    """Each head is that of `front`, filled up to `width / heads` with the last values of `back`'s."""

    front: Node
    back: Node
    heads: int


@dataclass(frozen=True, eq=False, repr=False)
class Gated(Node):
    """`activation(gate) * up`, with SiLU or the tanh form of GELU."""

    gate: Node
    up: Node
    gelu: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Experts(Node):
    """`addend` + the weighted sum over a row's chosen experts e of `down[e](silu(gate[e](x)) * up[e](x))`.

    `gate` and `up` are [experts, inner_width, x.width] and `down` is [experts, width, inner_width], each of
    its own type. On a device of its own, this node takes x and the logits and gives one row back.
    """

    x: Node
    logits: Node
    bias: Vector | None
    router: Router
    gate: str
    up: str
    down: str
    inner_width: int
    addend: Node | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Node):
    """Rotates q and k, adds k and v to the layer's cache, and attends to each row's own sequence so far.

    Without v (latent attention), a value is the first `value_size` of its cached key, and only keys are kept.
    With a window, a row sees only that many positions, its own included.
    """

    q: Node
    k: Node
    v: Node | None
    layer: int
    kv_heads: int
    rope: Rope
    scale: float
    window: int | None = None

    @property
    def key_size(self) -> int:
        return self.k.width // self.kv_heads

    @property
    def value_size(self) -> int:
        return self.width // (self.kv_heads * self.group)

    @property
    def group(self) -> int:
        return self.q.width // self.k.width

    @property
    def cache(self) -> CacheShape:
        return CacheShape(self.layer, self.kv_heads, self.key_size, 0 if self.v is None else self.value_size)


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

    def skip(self, prefix: str) -> None:
        """Accept tensors that play no part in the output, of whatever type."""
        self.used.update(name for name in self._file.tensors if name.startswith(prefix))

    def embedding(self, name: str, vocabulary: int, width: int) -> Node:
        return Embedding(width, self.checked(f"{name}.weight", vocabulary, width))

    def vector(self, name: str, width: int) -> Vector:
        return Vector(width, self.checked(name, width))

    def rms_norm(self, x: Node, name: str, epsilon: float, *, heads: int = 1) -> Node:
        return RmsNorm(x.width, x, self.vector(f"{name}.weight", x.width // heads), epsilon)

    def linear(self, x: Node, name: str, width: int, *, needs_bias: bool = False) -> Node:
        """Multiply by `name.weight`, and add `name.bias` if the file has it."""
        bias = self.vector(f"{name}.bias", width) if needs_bias or self.has(f"{name}.bias") else None
        return Matmul(width, x, self.checked(f"{name}.weight", width, x.width), bias)

    def head_linear(self, x: Node, weight: str) -> Node:
        """`weight` is checked already, or derived from one that is."""
        heads, rows, columns = (1, 1, *tensor_of(self._file, weight).shape)[-3:]
        return HeadMatmul(heads * rows, x, weight, heads, columns)

    def split(self, x: Node, widths: list[int]) -> list[Node]:
        return [Columns(width, x, sum(widths[:index])) for index, width in enumerate(widths)]

    def join(self, front: Node, back: Node, count: int, *, heads: int = 1) -> Node:
        """Add to each head of `front` the last `count` values of `back`'s."""
        return Join(front.width + heads * count, front, back, heads)

    def gated(self, gate: Node, up: Node, *, gelu: bool = False) -> Node:
        return Gated(gate.width, gate, up, gelu)

    def soft_cap(self, x: Node, cap: float) -> Node:
        return Scale(x.width, x, 1.0, cap) if cap else x

    def experts(
        self, x: Node, logits: Node, bias: Vector | None, router: Router, names: str, inner_width: int
    ) -> Node:
        """`names` has {} in the place of gate, up and down."""
        gate, up, down = (names.format(role) + ".weight" for role in ("gate", "up", "down"))
        self.checked(gate, router.experts, inner_width, x.width)
        self.checked(up, router.experts, inner_width, x.width)
        self.checked(down, router.experts, x.width, inner_width)
        return Experts(x.width, x, logits, bias, router, gate, up, down, inner_width)

    def attention(
        self,
        q: Node,
        k: Node,
        v: Node,
        *,
        layer: int,
        kv_heads: int,
        rope: Rope,
        scale: float,
        window: int | None = None,
    ) -> Node:
        return Attention(q.width // k.width * v.width, q, k, v, layer, kv_heads, rope, scale, window)

    def latent_attention(
        self, q: Node, k: Node, value_size: int, *, layer: int, rope: Rope, scale: float
    ) -> Node:
        return Attention(q.width // k.width * value_size, q, k, None, layer, 1, rope, scale)

    def logit_rows(self, x: Node) -> Node:
        return LogitRows(x.width, x)
