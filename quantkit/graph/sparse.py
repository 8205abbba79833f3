"""Attention over a few chosen cells of a long context, and what compresses and chooses them.

A *block* is so many consecutive positions, counted from the start of a sequence. A row sees it only once it
is whole.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.graph.inputs import Input, StepRows
from quantkit.graph.nodes import CacheShape, Node, StateShape, Vector
from quantkit.graph.rope import Rope
from quantkit.graph.weights import Form, Weights

_HALF_BYTES = 2


@dataclass(frozen=True, eq=False, repr=False)
class Rotate(Node):
    """RoPE by itself, on each head's values from `first` on. `table` and `distance` are those of a `Rope`."""

    x: Node
    table: Node
    heads: int
    first: int
    distance: int

    @property
    def count(self) -> int:
        """Of the values of a head that turn."""
        return self.table.width // 2


class Rotation:
    """Records `Rotate` nodes that share one table: that of the position so far `back`, times `sign`."""

    def __init__(self, rope: Rope, *, back: int = 0, sign: int = 1) -> None:
        self._rope, self._back, self._sign = rope, back, sign
        self._count = 2 * len(rope.frequencies)
        self._table = Input(2 * self._count, self._factors)

    def _factors(self, step: StepRows, weights: Weights) -> NDArray[np.float32]:
        return self._rope.table((step.positions - self._back) * self._sign, self._count)

    def __call__(self, x: Node, heads: int = 1) -> Node:
        first = x.width // heads - self._count if self._rope.last else 0
        return Rotate(x.width, x, self._table, heads, first, self._rope.distance)


@dataclass(frozen=True, eq=False, repr=False)
class Pool(Node):
    """Each column's mean over the row's block so far, weighted by the softmax of `scores + bias` if given.

    If x is twice as wide, blocks overlap: each takes the second halves of its own rows, and the first halves
    of those of the block before. The state is a running softmax, so it holds no rows.
    """

    x: Node
    scores: Node | None
    bias: Vector | None
    """[ratio, x.width]: for each place in a block."""
    ratio: int
    layer: int
    for_index: bool

    @property
    def halves(self) -> int:
        return self.x.width // self.width

    @property
    def state(self) -> StateShape:
        return StateShape(self.layer, "index pool" if self.for_index else "pool", 3 * self.x.width)


@dataclass(frozen=True, eq=False, repr=False)
class StoreCells(Node):
    """Adds the last row of each block of `ratio` to a cache. It stands for that cache, and has no values.

    Without v, keys serve as values too.
    """

    k: Node
    v: Node | None
    layer: int
    kv_heads: int = 1
    ratio: int = 1
    window: int | None = None
    for_index: bool = False

    @property
    def cache(self) -> CacheShape:
        kind = "index" if self.for_index else "cells" if self.ratio == 1 else "pooled"
        sizes = self.k.width // self.kv_heads, self.v.width // self.kv_heads if self.v else 0
        return CacheShape(self.layer, self.kv_heads, *sizes, self.window, self.ratio, kind)


@dataclass(frozen=True, eq=False, repr=False)
class Indexer(Node):
    """The numbers of the row's `width` best blocks in rising order, and -1 for each that it lacks.

    A block's score is the sum over the heads of `factors * relu(q . key)`. Ties go to the earlier block.
    """

    q: Node
    factors: Node | None
    keys: StoreCells

    @property
    def heads(self) -> int:
        return self.q.width // self.keys.k.width

    def traffic(self, form: Callable[[str], Form], cell_bytes: int, cached: int) -> float:
        return _HALF_BYTES * self.keys.k.width * cached / self.keys.ratio


@dataclass(frozen=True, eq=False, repr=False)
class SparseAttention(Node):
    """One softmax over the cells that `far` has of whole blocks, and the latest positions in `near`.

    The blocks are those `chosen` by an Indexer, or all. The latest positions are those in the window of
    `near`; or if it has none, those after the last whole block. A row that sees nothing gives zeros.
    """

    q: Node
    near: StoreCells | None
    far: StoreCells | None
    chosen: Node | None
    block: int
    scale: float
    sinks: Vector | None = None

    @property
    def stores(self) -> tuple[StoreCells, StoreCells]:
        """The near and the far one. Either stands in if the other is missing."""
        present = [store for store in (self.near, self.far) if store]
        return present[0], present[-1]

    @property
    def stored(self) -> CacheShape:
        """The heads, which are the same in both caches."""
        return self.stores[0].cache

    @property
    def reach(self) -> tuple[int, int, int, int, bool]:
        """For kernels: the block, the far cache's ratio, the blocks chosen, the window, and whether the tail
        is seen. A part that it lacks is 0."""
        far, top = self.far.ratio if self.far else 0, self.chosen.width if self.chosen else 0
        window = self.near.window or 0 if self.near else 0
        return self.block, far, top, window, self.near is not None and not window

    @property
    def heads(self) -> int:
        return self.q.width // self.stored.key_size

    def cells_seen(self, length: int) -> int:
        """The most, in a sequence of up to that length."""
        block, ratio, top, window, tail = self.reach
        far = min(length // block, top or length) * block // ratio if ratio else 0
        return far + min(length, block - 1 if tail else window)

    def traffic(self, form: Callable[[str], Form], cell_bytes: int, cached: int) -> float:
        shape = self.stored
        return _HALF_BYTES * self.cells_seen(cached) * shape.kv_heads * (shape.key_size + shape.value_size)
