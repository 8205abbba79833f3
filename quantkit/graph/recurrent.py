"""The nodes that carry state from token to token. `reference/recurrent.py` defines their arithmetic."""

from dataclasses import dataclass

from quantkit.graph.nodes import Node, StateShape, Vector


@dataclass(frozen=True, eq=False, repr=False)
class CausalConv(Node):
    """Convolves each channel along time, then adds `bias` and applies SiLU if asked."""

    x: Node
    kernel: Vector
    """[width, taps], flat. The last tap is the current token's."""
    bias: Vector | None
    silu: bool
    layer: int
    number: int = 0
    """Tells apart the convolutions of one layer."""
    dilation: int = 1
    """The kernel's taps are so many positions apart."""

    @property
    def taps(self) -> int:
        """With the zeros that a dilation puts between them."""
        return (self.kernel.width // self.width - 1) * self.dilation + 1

    @property
    def state(self) -> StateShape:
        return StateShape(self.layer, f"conv{self.number or ''}", (self.taps - 1) * self.width)


@dataclass(frozen=True, eq=False, repr=False)
class DeltaRule(Node):
    """The gated delta rule. It scales each head of q and k to length 1 itself."""

    q: Node
    k: Node
    v: Node
    log_decay: Node
    """One value for each value head, as `beta` has; or one for each of its `key_size` channels."""
    beta: Node
    key_heads: int
    tiled: bool
    """Value head j uses key head `j % key_heads`. Otherwise consecutive value heads share one."""
    epsilon: float
    layer: int

    @property
    def heads(self) -> int:
        return self.beta.width

    @property
    def key_size(self) -> int:
        return self.k.width // self.key_heads

    @property
    def value_size(self) -> int:
        return self.width // self.heads

    @property
    def by_channel(self) -> bool:
        return self.log_decay.width > self.heads

    @property
    def state(self) -> StateShape:
        return StateShape(self.layer, "delta", self.key_size * self.width)


@dataclass(frozen=True, eq=False, repr=False)
class Mamba2(Node):
    """Mamba-2's selective scan. Consecutive heads share one of the `groups` of b and c."""

    x: Node
    b: Node
    c: Node
    dt: Node
    """After its bias and softplus. One value for each head, as `a` and `d` have."""
    a: Vector
    d: Vector
    groups: int
    layer: int

    @property
    def heads(self) -> int:
        return self.dt.width

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def state_size(self) -> int:
        return self.b.width // self.groups

    @property
    def state(self) -> StateShape:
        return StateShape(self.layer, "mamba", self.state_size * self.width)
