"""Attention over the paged KV cache: which kernels serve a step, and how its context is split."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cuda import rowwise
from quantkit.kernels.cuda.attention_kernels import (
    MOST_SPLITS,
    THREADS,
    TOKEN_THREADS,
    plain_kernel,
    prompt_kernel,
    store_batch,
    store_kernel,
    suits_tensor_cores,
    token_kernel,
)
from quantkit.kernels.cuda.attention_kernels import Heads as Heads
from quantkit.kernels.cuda.attention_kernels import attention_kernels as attention_kernels
from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Argument, Buffer, Launch, Rows, blocks_for, strided
from quantkit.kernels.gpu.matrix import Norm
from quantkit.kernels.gpu.paths import FastPath

SHORT_CONTEXT = 256
"""Up to this many positions, merging splits costs more than they save."""
MAX_HEAD_SIZE = 2048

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


def _attend_blocks(
    gpu: Gpu, out: Output, sources: list[Argument], layer: Layer, places: Places, workspace: Workspace
) -> list[Launch]:
    heads = layer.heads
    is_ragged = not suits_tensor_cores(heads, gpu.architecture)  # worth padding only for a prompt
    is_avoided = FastPath.PROMPT_ATTENTION in gpu.avoided or (is_ragged and places.block_rows == 1)
    prompt = None if is_avoided else prompt_kernel(heads, gpu.architecture, gpu.shared_limit)
    kernel = prompt or plain_kernel(heads, places.block_rows == 1)
    constants = dict(kernel.constants)
    parts = blocks_for(
        places.block_rows * heads.group, kernel.threads // 2 if prompt else constants["queries"]
    )
    units = places.block_count * parts * heads.kv_heads
    if prompt:
        units *= blocks_for(heads.value_size, constants["slice"])
        wanted = min(gpu.choices.prompt_fill * gpu.processors // units, MOST_SPLITS)
        splits = _splits(heads, places, wanted, SHORT_CONTEXT // 2)
        blocks = units * splits
    else:
        wanted = min(gpu.choices.plain_warps * gpu.processors // units, MOST_SPLITS)
        splits = max(1, min(wanted, blocks_for(_seen(heads, places), 32)))
        blocks = blocks_for(units * splits, THREADS // 32)
    # Only merge pads a row of quantized activations.
    merges = not prompt or is_ragged or splits > 1 or (out.format is not None and out.width % 256 != 0)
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
