"""Indexers, which choose the blocks that attention sees: their sizes, and layers that share one."""

from dataclasses import dataclass

from quantkit.graph import Node, Ops
from quantkit.graph.rope import NO_ROPE, Rope
from quantkit.graph.sparse import Indexer, StoreCells
from quantkit.models.config import Config

# Four times what real models have. A thread's scratch memory holds all the heads.
MAX_HEADS, MAX_SIZE = 256, 512
MAX_RATIO = 4096
_MOST_CHOSEN = 1 << 16
RATIOS, TOP = "attention.compress_ratios", "attention.indexer.top_k"
_SMALL = 2.0**-40  # exact, and it keeps numbers of blocks from counting where calibration compares residuals
_TYPES = "attention.indexer.types"


@dataclass(frozen=True)
class Indexing:
    heads: int
    size: int
    top: int
    """The blocks that it chooses."""
    ratio: int

    @classmethod
    def read(
        cls, config: Config, ratio: int, *, rope: Rope = NO_ROPE, counts_positions: bool = True
    ) -> "Indexing":
        """The file says how many positions are chosen, or else how many blocks."""
        heads = config.count("attention.indexer.head_count", high=MAX_HEADS)
        size = config.count("attention.indexer.key_length", low=2 * len(rope.frequencies), high=MAX_SIZE)
        top, rest = divmod(config.count(TOP, high=_MOST_CHOSEN), ratio if counts_positions else 1)
        if rest:
            raise config.invalid(TOP, f"a multiple of the {ratio} positions in a block")
        return cls(heads, size, top, ratio)

    def __call__(self, q: Node, weights: Node | None, keys: Node, layer: int) -> Node:
        """Models also scale the scores, which changes no choice."""
        return Indexer(
            self.top, q, weights, StoreCells(1, keys, None, layer, ratio=self.ratio, for_index=True)
        )


class SharedChoices:
    """Some layers see what the last indexer before them chose.

    That choice then travels at the end of the residual, so a model can still be cut between any two layers.
    """

    def __init__(
        self,
        config: Config,
        ops: Ops,
        indexing: Indexing,
        width: int,
        attends: list[bool],
        usual: list[bool] | None = None,
    ) -> None:
        self.is_own = config.flags(_TYPES, usual or [True] * len(attends))
        owners = [own for own, has in zip(self.is_own, attends, strict=True) if has]
        if owners and not owners[0]:
            raise config.invalid(_TYPES, "true for the first layer with attention")
        for index in (index for index, own in enumerate(self.is_own) if not own):
            ops.skip(f"blk.{index}.indexer")
        self._count = 0 if all(owners) else indexing.top
        if self._count > width:
            raise config.invalid(TOP, f"at most {width * indexing.ratio:,} where layers share an indexer")
        self.width = width + self._count

    def joined(self, ops: Ops, x: Node, chosen: Node | None) -> Node:
        """Before the first indexer, any values hold the place."""
        return ops.join(x, chosen * _SMALL if chosen else x, self._count) if self._count else x

    def parted(self, ops: Ops, x: Node) -> tuple[Node, Node | None]:
        if not self._count:
            return x, None
        residual, chosen = ops.split(x, [x.width - self._count, self._count])
        return residual, chosen * (1 / _SMALL)


def compress_ratios(config: Config, layers: int) -> list[int]:
    """Converters may list those of draft blocks that they leave out."""
    listed = config.file.metadata.get(config.whole_name(RATIOS))
    ratios = config.per_layer(RATIOS, max(layers, len(listed)) if isinstance(listed, list) else layers, low=0)
    if max(ratios) > MAX_RATIO:
        raise config.invalid(RATIOS, f"at most {MAX_RATIO:,} in each layer")
    return ratios[:layers]
