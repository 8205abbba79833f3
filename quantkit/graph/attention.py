"""Attention, and which positions a row sees."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from quantkit.graph.nodes import CacheShape, Node, Vector
from quantkit.graph.rope import Rope
from quantkit.graph.weights import Form


class Sight(Enum):
    """What a row sees of its sequence. A span is one of `Step.spans`, such as an image."""

    CAUSAL = auto()
    THROUGH_SPAN = auto()
    """Also the rest of its span."""
    SPAN = auto()
    """Only its span."""
    SEQUENCE = auto()
    """All of it, which lies in one step. A window then reaches as far ahead as back."""


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Node):
    """Rotates q and k, adds k and v to the layer's cache, and attends to each row's own sequence so far.

    Without v (latent attention), a value is the first `value_size` of its cached key, and only keys are kept.
    With a window, a row sees back only that many positions, its own included.
    With a `source` it has neither k nor v, and reads the cache that an earlier node keeps.
    """

    q: Node
    k: Node | None
    v: Node | None
    layer: int
    kv_heads: int
    rope: Rope
    scale: float
    window: int | None = None
    sight: Sight = Sight.CAUSAL
    sinks: Vector | None = None
    """For each query head, one more logit of its softmax, which has no value."""
    soft_cap: float = 0.0
    """If set, a scaled score s becomes `soft_cap * tanh(s / soft_cap)`."""
    source: CacheShape | None = None

    @property
    def key_size(self) -> int:
        return self.k.width // self.kv_heads if self.k else self.reads.key_size

    @property
    def value_size(self) -> int:
        return self.width // (self.kv_heads * self.group)

    @property
    def group(self) -> int:
        return self.q.width // (self.kv_heads * self.key_size)

    @property
    def cache(self) -> CacheShape | None:
        return None if self.source else self.reads

    @property
    def reads(self) -> CacheShape:
        if self.source:
            return self.source
        value_size = 0 if self.v is None else self.value_size
        return CacheShape(self.layer, self.kv_heads, self.key_size, value_size, self.window)

    def traffic(self, form: Callable[[str], Form], cell_bytes: int, cached: int) -> float:
        return cell_bytes * min(cached, self.window or cached)
