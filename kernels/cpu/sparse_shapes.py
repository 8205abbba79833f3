"""How the kernels of streams and sparse attention cut up their work. This imports no compiler."""

from dataclasses import dataclass

from quantkit.kernels.cpu.compiler.memory import GROUP, round_up

# See `streams.py`.
STREAM_COLUMNS = 1024

# See `teams.py`, `indexer.py` and `sparse_attention.py`.
TEAM = 16
TILE = 48
INDEX_PARTS = 64
SPLITS = 16
FEW_ROWS = 8


def stream_sums(streams: int) -> int:
    """The room for what one job finds: each logit, and the sum of squares."""
    return round_up(streams * (streams + 2) + 1, 16)


@dataclass(frozen=True)
class Cells:
    """Keys or values in a cache: a row of bytes for each page, as [KV head][cell] in f16 or Q8_0."""

    size: int
    quantized: bool
    ratio: int
    page: int

    @property
    def cell_bytes(self) -> int:
        return self.size // GROUP * (GROUP + 2) if self.quantized else 2 * self.size

    @property
    def per_page(self) -> int:
        return -(-self.page // self.ratio)

    @property
    def stride(self) -> int:
        """As floats in a tile. The spare cache line keeps cells out of each other's cache sets."""
        return round_up(self.size, GROUP) + 16


@dataclass(frozen=True)
class Sparsity:
    """What the rows of a layer see, and with which heads."""

    group: int
    """Query heads to one KV head."""
    keys: Cells
    values: Cells | None
    """None where keys serve as values."""
    block: int
    far_ratio: int
    """0 if no blocks are seen."""
    top: int
    """0 if all blocks are."""
    window: int
    tail: bool
    sinks: bool

    @property
    def teams(self) -> int:
        return -(-self.group // TEAM)

    @property
    def value_size(self) -> int:
        return (self.values or self.keys).size

    @property
    def softmax_values(self) -> int:
        """Of a team's running softmax."""
        return (self.value_size + 2) * TEAM
