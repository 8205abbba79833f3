"""Attention over the paged KV cache, in three launches. `src/attend.cu` has the method."""

from dataclasses import dataclass

from quantkit.kernels.cuda import rowwise
from quantkit.kernels.cuda.gpu import Gpu, Workspace
from quantkit.kernels.cuda.launch import Buffer, Launch, Rows, blocks_for
from quantkit.kernels.cuda.source import CudaKernel

_THREADS = 128
_WARPS_PER_PROCESSOR = 16
_MOST_SPLITS = 64


@dataclass(frozen=True)
class Heads:
    kv_heads: int
    group: int
    """Query heads to one KV head."""
    key_size: int
    value_size: int
    page: int
    """Positions in a page: a multiple of 32."""

    @property
    def rooms(self) -> tuple[int, int]:
        return blocks_for(self.key_size, 8) * 8, blocks_for(self.value_size, 2) * 2

    def cache_bytes(self, page_count: int) -> list[int]:
        """Of the keys, and of the values."""
        return [2 * page_count * self.kv_heads * self.page * room for room in self.rooms]

    def queries_per_warp(self, block_rows: int) -> int:
        """As many as there are, up to what the registers and shared memory hold."""
        return max(1, min(8, block_rows * self.group, 2048 // self.key_size, 1024 // self.value_size))

    def kernel(self, name: str, **constants: int) -> CudaKernel:
        sizes = {"key_size": self.key_size, "value_size": self.value_size, "page": self.page}
        return CudaKernel.of(name, _THREADS, None, **sizes, **constants)


@dataclass(frozen=True)
class Places:
    """A step on the device, in int32."""

    positions: Buffer
    cells: Buffer
    blocks: Buffer
    block_count: int
    block_rows: int
    """The most in one block."""
    pages: Buffer
    page_count: int


def attend(
    gpu: Gpu,
    out: rowwise.Output,
    inputs: tuple[Rows, Rows, Rows],
    cache: tuple[Buffer, Buffer],
    heads: Heads,
    places: Places,
    turns: Buffer,
    scale: float,
    workspace: Workspace,
) -> list[Launch]:
    q, k, v = (rowwise.strided(rows) for rows in inputs)
    queries = heads.queries_per_warp(places.block_rows)
    parts = blocks_for(places.block_rows * heads.group, queries)
    warps = heads.kv_heads * places.block_count * parts
    # A graph outlives many positions, so the splits are planned for a full context; idle ones leave at once.
    wanted = gpu.processors * _WARPS_PER_PROCESSOR // warps
    splits = max(1, min(wanted, _MOST_SPLITS, places.page_count * heads.page // 32))
    (partial,) = workspace.take(4 * out.rows * heads.kv_heads * heads.group * splits * (heads.value_size + 2))
    layout = (places.positions, places.blocks, places.block_count, places.pages, places.page_count)
    store_blocks = blocks_for(out.rows * heads.kv_heads * max(heads.rooms), _THREADS)
    return [
        Launch(
            heads.kernel("store_kv"),
            store_blocks,
            *cache,
            *k,
            *v,
            turns,
            places.cells,
            out.rows,
            heads.kv_heads,
        ),
        Launch(
            heads.kernel("attend", queries=queries),
            blocks_for(warps * splits, _THREADS // 32),
            *(partial, *q, turns, float(scale), *cache, *layout, heads.kv_heads, heads.group, parts, splits),
        ),
        out.written_by(rowwise.MERGE, partial, places.positions, heads.value_size, splits),
    ]
