"""The kernels of residual streams and sparse attention. Each source file describes its own."""

from typing import NamedTuple

from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.launch import Argument, Launch, blocks_for

THREADS = 128
WARPS = THREADS // 32
INDEXED_ROWS = 128
"""An indexer takes so many rows at a time, since it keeps a score for each of their blocks."""

ROTATE = CudaKernel("rotate_heads", 256)
STREAM_LOGITS = CudaKernel("stream_logits", 256)

_HELD_VALUES = 64  # of queries in a lane's registers, beside as many sums
_MOST_SPLITS = 64
_LEAST_SHARE = 8
_WARPS_WANTED = 4096  # enough to fill the largest card


class Cells(NamedTuple):
    size: int
    q8: bool


def per_warp(kernel: CudaKernel, warps: int, *arguments: Argument) -> Launch:
    return Launch(kernel, blocks_for(warps, WARPS), *arguments)


def weights_kernel(streams: int) -> CudaKernel:
    return CudaKernel.of("stream_weights", 32, streams=streams)


def pool_kernel(halves: int, page: int) -> CudaKernel:
    return CudaKernel.of("pool_blocks", THREADS, halves=halves, page=page)


def store_kernel(cells: Cells, page: int) -> CudaKernel:
    return CudaKernel.of("store_cells", THREADS, key_size=cells.size, key_q8=cells.q8, page=page)


def index_kernels(cells: Cells, page: int) -> tuple[CudaKernel, CudaKernel]:
    scores = CudaKernel.of("index_scores", THREADS, key_size=cells.size, key_q8=cells.q8, page=page)
    return scores, CudaKernel.of("index_choice", 256, page=page)


def team_size(parts: list[Cells]) -> int:
    """The query heads that a warp takes. `parts` are the keys, and the values if there are any."""
    return max(1, min(4, _HELD_VALUES // blocks_for(max(cells.size for cells in parts), 32)))


def attend_kernel(parts: list[Cells], page: int) -> CudaKernel:
    keys, values = parts[0], parts[-1]
    sizes = {"key_size": keys.size, "key_q8": keys.q8, "value_size": values.size, "value_q8": values.q8}
    shape = {"latent": len(parts) == 1, "team": team_size(parts), "page": page}
    return CudaKernel.of("attend_cells", THREADS, None, **sizes, **shape)


def splits_for(warps: int, cells: int) -> int:
    """Of each row's cells, in a step that has so many warps without them."""
    return max(1, min(_MOST_SPLITS, cells // _LEAST_SHARE, _WARPS_WANTED // warps))


def most_split_rows(rows: int, row_warps: int) -> int:
    """That rows times splits can be, in a step of up to so many rows."""
    return max(rows, min(rows * _MOST_SPLITS, _WARPS_WANTED // row_warps))


def sparse_kernels() -> list[CudaKernel]:
    """At the sizes of real models."""
    kernels = [ROTATE, STREAM_LOGITS, weights_kernel(4), pool_kernel(1, 64), pool_kernel(2, 64)]
    for q8 in (False, True):
        kernels += [store_kernel(Cells(512, q8), 64), *index_kernels(Cells(128, q8), 64)]
        kernels += [attend_kernel(parts, 64) for parts in ([Cells(512, q8)], [Cells(256, q8)] * 2)]
    return kernels
