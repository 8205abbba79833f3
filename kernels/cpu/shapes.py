"""How the kernels cut up their work, which sets the sizes of their arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.compiler.memory import GROUP, integer_rows, round_up
from quantkit.reference.kv_cache import F16, CacheFormat

BATCH_TOKENS = 128  # a multiple of every count of tokens that registers hold, and half of a full step

# See `attention.py`.
SPAN = 256
KV_SPLITS = 8  # a power of two
BLOCK_ROWS = 12

# See `recurrent.py`.
STATE_TILE = 16
CONV_CHANNELS = 128

_PADDING = 16
_MOST_SPLIT_ROWS = 512
_HEADS_PER_PART = 12
_HEADS_PER_PIECE = 4


@dataclass(frozen=True)
class Batches:
    """Which tokens each matrix of a stack multiplies."""

    table: NDArray[np.int64]
    """(matrix, first token, tokens)"""
    count: NDArray[np.int64]
    """How many rows of the table are in use."""
    sources: NDArray[np.int64]
    """For each token, its row of the input."""

    @classmethod
    def empty(cls, tokens: int, matrices: int = 1) -> "Batches":
        """With room for each matrix to multiply every token."""
        table = integer_rows(matrices * -(-tokens // BATCH_TOKENS), 3)
        return cls(table, np.zeros(1, np.int64), np.arange(tokens, dtype=np.int64))

    def cover(self, tokens: int, matrices: int = 1) -> None:
        """Have each matrix multiply that many tokens."""
        runs = [(first, min(tokens - first, BATCH_TOKENS)) for first in range(0, tokens, BATCH_TOKENS)]
        self.count[0] = matrices * len(runs)
        if runs:
            self.table[: self.count[0]] = [(matrix, *run) for matrix in range(matrices) for run in runs]


@dataclass(frozen=True)
class Heads:
    group: int
    """Query heads to one KV head."""
    key_size: int
    value_size: int
    page: int
    """Positions in a page: a multiple of 64 that divides SPAN."""
    keys: CacheFormat = F16
    values: CacheFormat = F16
    latent: bool = False
    """A value is the start of its key, and only keys are kept."""

    @property
    def key_stride(self) -> int:
        """Of a query, and of a latent key."""
        return round_up(self.key_size, _PADDING)

    @property
    def value_stride(self) -> int:
        return round_up(self.value_size, _PADDING)

    @property
    def partial_stride(self) -> int:
        return self.value_stride + _PADDING

    @property
    def parts(self) -> int:
        """A large group is cut into several jobs: one KV head may serve every query head."""
        return -(-self.group // _HEADS_PER_PART)

    def pieces(self, kv_heads: int) -> int:
        """Jobs that merge one row. Each has as many heads, and whole groups of values."""
        count = kv_heads * self.group
        return 1 if self.value_size % GROUP or count % _HEADS_PER_PIECE else count // _HEADS_PER_PIECE

    @property
    def page_bytes(self) -> tuple[int, int]:
        """Of one KV head's keys, and of its values."""
        if self.latent:
            return self.page * self.keys.row_bytes(self.key_stride), 0
        return self.page * self.keys.row_bytes(self.key_size), self.page * self.values.row_bytes(
            self.value_stride
        )


@dataclass(frozen=True)
class StateHeads:
    """The matrix that each head of a recurrent node keeps."""

    rows: int
    """The size of a key."""
    columns: int
    """The size of a value."""

    @property
    def tiles(self) -> int:
        return -(-self.columns // STATE_TILE)

    @property
    def values(self) -> int:
        """As stored."""
        return self.tiles * self.rows * STATE_TILE


def workers_for(rows: int, splits: int, most_rows: int) -> int:
    """Many rows make enough jobs as they are."""
    return splits if rows * splits <= min(partial_rows(most_rows), _MOST_SPLIT_ROWS) else 1


def partial_rows(most_rows: int) -> int:
    """The room in attention's partial results: two slots for a full step, and every split for a small one."""
    return max(2 * most_rows, KV_SPLITS)
