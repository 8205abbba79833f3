"""Attention over the paged KV cache: which kernels serve a step, and how its context is split."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cuda import rowwise
from quantkit.kernels.cuda.attention_kernels import (
    FIRST_WITH_LDMATRIX,
    MOST_SPLIT_QUERIES,
    MOST_SPLITS,
    THREADS,
    TOKEN_THREADS,
    has_sizes_of,
    plain_kernel,
    prompt_kernel,
    store_batch,
    store_kernel,
    token_kernel,
    volta_token_kernel,
    wgmma_kernel,
)
from quantkit.kernels.cuda.attention_kernels import Heads as Heads
from quantkit.kernels.cuda.attention_kernels import attention_kernels as attention_kernels
from quantkit.kernels.cuda.gemm import allows_wgmma
from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Argument, Buffer, Launch, Rows, blocks_for, strided
from quantkit.kernels.gpu.matrix import Norm
from quantkit.kernels.gpu.paths import FastPath

SHORT_CONTEXT = 256
"""Up to this many positions, merging splits costs more than they save."""
MAX_HEAD_SIZE = 2048
BLOCK_ROWS = 64
"""The most rows of a sequence in one of `Places.blocks`."""

_TOKEN_POSITIONS = 16 * TOKEN_THREADS // 32  # that a block of attend_token takes at a time


@dataclass(frozen=True)
class Layer:
    heads: Heads
    cache: list[Buffer]
    speeds: Buffer
    """As `rope_speeds` gives them."""
    magnitude: float
    scale: float
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    sinks: Buffer | None = None
    soft_cap: float = 0.0


@dataclass(frozen=True)
class Places:
    """A step on the device, in int32."""

    coordinates: Buffer
    """Four for each row, which RoPE turns by."""
    bounds: Buffer
    """For each row, the first position that it sees and the one after its last."""
    cells: Buffer
    blocks: Buffer
    block_count: int
    block_rows: int
    """The most in one block. It is 1 only if each row is of another sequence."""
    pages: Buffer
    table_stride: int
    """From one sequence's pages to the next one's."""
    reach: int
    """About the longest sequence. It only steers how the work is split."""
    arrivals: Buffer
    """A zero for each processor of the card, which kernels count up and put back."""


def rope_speeds(frequencies: NDArray[np.float64], axes: tuple[int, ...] = ()) -> NDArray[np.uint32]:
    """In 2^-32 turns for each position; and then the axes."""
    speeds = np.rint(frequencies / (2 * np.pi) % 1 * 2**32).astype(np.int64)
    return np.append(speeds, np.array(axes, np.int64)).astype(np.uint32)


def _token_kernel_on(gpu: Gpu, heads: Heads) -> CudaKernel | None:
    return None if FastPath.TOKEN_ATTENTION in gpu.avoided else token_kernel(heads, gpu.architecture)


def writes_quantized(gpu: Gpu, heads: Heads, places: Places) -> bool:
    return places.block_rows > 1 or not _token_kernel_on(gpu, heads)


def attend(
    gpu: Gpu,
    out: Output,
    inputs: tuple[Rows, Rows | None, Rows | None],
    layer: Layer,
    places: Places,
    workspace: Workspace,
) -> list[Launch]:
    """Norm and rotate the queries and keys, add keys and values to the cache, and attend."""
    sources: list[Argument] = [argument for rows in inputs for argument in strided(rows)]
    for norm in (layer.q_norm, layer.k_norm):
        sources += (norm.gain, float(norm.epsilon)) if norm else (None, 0.0)
    sources += (layer.speeds, float(layer.magnitude), float(layer.scale), layer.cache[0], layer.cache[-1])
    sources.append(places.coordinates)
    token = _token_kernel_on(gpu, layer.heads)
    if token and places.block_rows == 1:
        return [_attend_token(gpu, token, out, sources, layer, places, workspace)]
    return _attend_blocks(gpu, out, sources, layer, places, workspace)


def _sight(layer: Layer, places: Places) -> tuple[Argument, ...]:
    return places.bounds, places.blocks, places.pages, places.table_stride, layer.sinks, float(layer.soft_cap)


def _seen(heads: Heads, places: Places) -> int:
    return min(places.reach, heads.window or places.reach)


def _splits(heads: Heads, places: Places, wanted: int, positions_each: int) -> int:
    seen = _seen(heads, places)
    return 1 if seen <= SHORT_CONTEXT else max(1, min(wanted, blocks_for(seen, positions_each)))


def _attend_token(
    gpu: Gpu,
    kernel: CudaKernel,
    out: Output,
    sources: list[Argument],
    layer: Layer,
    places: Places,
    workspace: Workspace,
) -> Launch:
    assert out.floats
    assert not out.format
    assert out.floats.buffer.address % 16 == out.floats.stride % 4 == 0
    heads, queries = layer.heads, dict(kernel.constants)["queries"]
    units = out.rows * heads.kv_heads * blocks_for(heads.group, queries)
    splits = _splits(heads, places, min(gpu.processors // units, gpu.choices.token_splits), _TOKEN_POSITIONS)
    partial = workspace.take(4 * units * queries * splits * (heads.value_size + 4))[0] if splits > 1 else None
    layout = (*_sight(layer, places), splits)
    return Launch(kernel, units * splits, *strided(out.floats), partial, places.arrivals, *sources, *layout)


def _tensor_core_kernel(gpu: Gpu, heads: Heads, block_rows: int) -> CudaKernel | None:
    choices, is_decoding = gpu.choices, block_rows == 1
    if FastPath.PROMPT_ATTENTION in gpu.avoided:
        return None
    if is_decoding and (heads.group < choices.mma_group or not has_sizes_of(heads, 32)):
        return None  # padding pays only for a prompt
    if is_decoding:
        special = volta_token_kernel(heads, gpu.architecture, gpu.shared_limit)
    else:
        takes_wgmma = allows_wgmma(gpu) and block_rows * heads.group >= choices.wgmma_queries
        special = wgmma_kernel(heads, choices.prompt_warpgroups) if takes_wgmma else None
    return special or prompt_kernel(heads, gpu.architecture, gpu.shared_limit, choices.prompt_tile)


def _tile_splits(heads: Heads, places: Places, wanted: int) -> int:
    """Down to 32 positions each, for blocks that cannot load one tile while they compute another."""
    return max(1, min(wanted, MOST_SPLITS, blocks_for(_seen(heads, places), 32)))


def _tensor_core_grid(gpu: Gpu, kernel: CudaKernel, heads: Heads, places: Places) -> tuple[int, int, int]:
    """Blocks, parts and splits."""
    sizes = dict(kernel.constants)
    queries = kernel.threads // 32 * sizes["warp_queries"]
    parts = blocks_for(places.block_rows * heads.group, queries)
    units = places.block_count * parts * heads.kv_heads * blocks_for(heads.value_size, sizes["slice"])
    decodes_on_volta = places.block_rows == 1 and gpu.architecture < FIRST_WITH_LDMATRIX
    fill = gpu.shared_limit // sizes["dynamic_shared"] if decodes_on_volta else gpu.choices.prompt_fill
    wanted = min(fill, MOST_SPLIT_QUERIES // queries) * gpu.processors // units
    if decodes_on_volta:
        splits = _tile_splits(heads, places, wanted)
    else:
        splits = _splits(heads, places, min(wanted, MOST_SPLITS), SHORT_CONTEXT // 2)
    return units * splits, parts, splits


def _plain_grid(gpu: Gpu, kernel: CudaKernel, heads: Heads, places: Places) -> tuple[int, int, int]:
    parts = blocks_for(places.block_rows * heads.group, dict(kernel.constants)["queries"])
    units = places.block_count * parts * heads.kv_heads
    splits = _tile_splits(heads, places, gpu.choices.plain_warps * gpu.processors // units)
    return blocks_for(units * splits, THREADS // 32), parts, splits


def _attend_blocks(
    gpu: Gpu, out: Output, sources: list[Argument], layer: Layer, places: Places, workspace: Workspace
) -> list[Launch]:
    heads = layer.heads
    prompt = _tensor_core_kernel(gpu, heads, places.block_rows)
    kernel = prompt or plain_kernel(heads, places.block_rows == 1)
    blocks, parts, splits = (_tensor_core_grid if prompt else _plain_grid)(gpu, kernel, heads, places)
    # Only merge pads a row of quantized activations.
    needs_padding = out.format is not None and out.width % 256 != 0
    merges = not prompt or not has_sizes_of(heads, 32) or splits > 1 or needs_padding
    size = heads.partial_bytes(out.rows * heads.count * splits) if merges else 0
    queries, factors, partial = workspace.take(*heads.query_bytes(out.rows), size)
    counts = (heads.count, *[heads.kv_heads] * (0 if heads.shared else len(layer.cache)))
    stored = out.rows * sum(blocks_for(count, store_batch(heads)) for count in counts)
    return [
        Launch(
            store_kernel(heads),
            blocks_for(stored, THREADS // 32),
            queries,
            factors,
            *sources,
            places.cells,
            out.rows,
        ),
        Launch(
            kernel,
            blocks,
            *(out.arguments if prompt else ()),
            *(partial if merges else None, queries, factors, layer.cache[0], layer.cache[-1]),
            *(*_sight(layer, places), places.block_count, parts, splits),
        ),
        *([out.written_by(rowwise.MERGE, partial, heads.value_size, splits)] if merges else []),
    ]
