"""What the launches of a step depend on, and how steps are padded so that a few graphs serve them all."""

from typing import NamedTuple

from quantkit.kernels.cuda.attention import SHORT_CONTEXT
from quantkit.kernels.gpu.matrix import FEW_TOKENS

MOST_GRAPH_ROWS = 64

# A GEMV's time grows with each row, but a GEMM computes whole tiles anyway.
_PADDED_ROWS = (*range(FEW_TOKENS + 1), 16, 32, MOST_GRAPH_ROWS)
_PADDED_BLOCKS = (1, 4, 16, MOST_GRAPH_ROWS)


class StepShape(NamedTuple):
    """The rest is data. A row of padding is in no block and no chain, so it leaves the caches alone."""

    rows: int
    kept: int
    block_count: int
    block_rows: int
    """1 if each row is of another sequence."""
    reach: int
    """The longest sequence, rounded far up, since each reach has its own graph."""
    chain_count: int = 1
    """The sequences, where there is recurrent state."""
    kept_blocks: tuple[int, int] = (1, 1)
    """`block_count` and `block_rows` of the rows that need logits, where those attend by themselves."""

    @property
    def suits_graph(self) -> bool:
        return self.rows <= MOST_GRAPH_ROWS

    def padded(self, most_rows: int, *, has_state: bool, has_kept_blocks: bool) -> "StepShape":
        """One of 90 for each reach, unless it `has_kept_blocks`. Few rows of logits stay few, for room."""
        rows = min(_rounded(self.rows, _PADDED_ROWS), most_rows)
        kept = min(_rounded(self.kept, (0, FEW_TOKENS, rows)), rows)
        blocks = _padded_blocks(rows, self.block_count, self.block_rows)
        kept_blocks = _padded_blocks(max(kept, 1), *self.kept_blocks) if has_kept_blocks else (1, 1)
        return StepShape(rows, kept, *blocks, self.reach, blocks[0] if has_state else 1, kept_blocks)


def _rounded(count: int, sizes: tuple[int, ...]) -> int:
    return next(size for size in sizes if size >= count)


def _padded_blocks(rows: int, count: int, block_rows: int) -> tuple[int, int]:
    return (rows, 1) if block_rows == 1 else (min(_rounded(count, _PADDED_BLOCKS), rows), rows)


def reach_of(length: int) -> int:
    reach = SHORT_CONTEXT
    while reach < length:
        reach *= 4
    return reach
