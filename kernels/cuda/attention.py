"""Attention over the paged KV cache: which kernels serve a step, and how its context is split."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cuda import rowwise
from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Argument, Buffer, Launch, Rows, blocks_for, strided
from quantkit.kernels.gpu.matrix import Norm
from quantkit.kernels.gpu.paths import FastPath

SHORT_CONTEXT = 256
"""Up to this many positions, merging splits costs more than they save."""
MAX_HEAD_SIZE = 2048

_THREADS = 128
_TOKEN_THREADS = 256
_TOKEN_POSITIONS = 16 * _TOKEN_THREADS // 32  # that a block of attend_token takes at a time
_MOST_TOKEN_SPLITS = 32
_MOST_SPLITS = 64
_WARPS_PER_PROCESSOR = 16
_MOST_PROCESSORS = 192
_FIRST_WITH_LDMATRIX = 75
_NO_WINDOW = (1 << 31) - 1


@dataclass(frozen=True)
class Heads:
    """What a layer's kernels are compiled for."""

    kv_heads: int
    group: int
    """Query heads to one KV head."""
    key_size: int
    value_size: int
    page: int
    """Positions in a page: a multiple of 64."""
    rotated: range = range(0)
    """The values of a query or key that RoPE rotates."""
    neox: bool = False
    normed: bool = False
    """Whether queries or keys go through a norm first."""
    window: int | None = None
    latent: bool = False
    """A value is the start of its key."""
    key_q8: bool = False
    value_q8: bool = False

    @property
    def count(self) -> int:
        return self.kv_heads * self.group

    def cache_bytes(self, page_count: int) -> list[int]:
        """Of the keys, and of the values unless they are latent."""
        parts = [(self.key_size, self.key_q8), (self.value_size, self.value_q8)][: 1 if self.latent else 2]
        cells = page_count * self.page * self.kv_heads
        return [cells * (size // 32 * 34 if is_q8 else 2 * _room(size)) for size, is_q8 in parts]

    def scratch_bytes(self, rows: int) -> int:
        """The most workspace that a step takes on any card."""
        split_queries = max(rows * self.count, min(_MOST_SPLITS * rows * self.count, 128 * _MOST_PROCESSORS))
        return sum(self.query_bytes(rows)) + self.partial_bytes(split_queries) + 1024

    def query_bytes(self, rows: int) -> tuple[int, int]:
        return 2 * rows * self.count * _room(self.key_size), 4 * rows * self.count

    def partial_bytes(self, results: int) -> int:
        return 4 * results * (self.value_size + 2)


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


@dataclass(frozen=True)
class Places:
    """A step on the device, in int32."""

    positions: Buffer
    cells: Buffer
    blocks: Buffer
    block_count: int
    block_rows: int
    """The most in one block. It is 1 only if row r is all that the step has of sequence r."""
    pages: Buffer
    page_count: int
    reach: int
    """About the longest sequence. It only steers how the work is split."""
    arrivals: Buffer
    """A zero for each processor of the card, which kernels count up and put back."""


def rope_speeds(frequencies: NDArray[np.float64]) -> NDArray[np.uint32]:
    """In 2^-32 turns for each position."""
    speeds: NDArray[np.uint32] = (
        np.rint(frequencies / (2 * np.pi) % 1 * 2**32).astype(np.int64).astype(np.uint32)
    )
    return speeds


def _room(size: int) -> int:
    return blocks_for(size, 8) * 8


def _kernel(name: str, threads: int, heads: Heads, **constants: int) -> CudaKernel:
    sizes = {"key_size": heads.key_size, "value_size": heads.value_size, "page": heads.page}
    types = {"key_q8": heads.key_q8, "value_q8": heads.key_q8 if heads.latent else heads.value_q8}
    counts = {"kv_heads": heads.kv_heads, "group": heads.group}
    return CudaKernel.of(name, threads, None, **counts, **sizes, **types, latent=heads.latent, **constants)


def _turning(heads: Heads) -> dict[str, int]:
    first, pairs = heads.rotated.start, len(heads.rotated) // 2
    return {"rope_first": first, "rope_pairs": pairs, "neox": heads.neox, "normed": heads.normed}


def _suits_tensor_cores(heads: Heads, architecture: int) -> bool:
    return architecture >= _FIRST_WITH_LDMATRIX and heads.key_size % 32 == heads.value_size % 32 == 0


@cache
def token_kernel(heads: Heads, architecture: int) -> CudaKernel | None:
    """None where registers cannot hold a tile, or where so many heads share it that it is a prompt's work."""
    if not _suits_tensor_cores(heads, architecture) or heads.latent or heads.group > 32:
        return None
    if max(heads.key_size, heads.value_size) > 256:
        return None
    queries = min(heads.group, 8, 1024 // heads.value_size)
    return _kernel("attend_token", _TOKEN_THREADS, heads, **_turning(heads), queries=queries)


def _store_batch(heads: Heads) -> int:
    return max(1, min(4, 1024 // max(heads.key_size, heads.value_size)))


@cache
def store_kernel(heads: Heads) -> CudaKernel:
    return _kernel("store_kv", _THREADS, heads, **_turning(heads), batch=_store_batch(heads))


@cache
def prompt_kernel(heads: Heads, architecture: int, shared_limit: int) -> CudaKernel | None:
    """With the most warps and the longest tile that shared memory and registers hold."""
    if not _suits_tensor_cores(heads, architecture):
        return None
    width = max(size for size in range(32, 257, 32) if heads.value_size % size == 0)
    for warps, tile in ((4, 64), (4, 32), (2, 32), (2, 16)):
        tiles = 2 * ((16 * warps + tile) * (heads.key_size + 8) + tile * (width + 8))
        shared = max(tiles, 4 * 16 * warps * (width + 8))
        if shared <= shared_limit and tile * width <= 64 * 128:
            return _kernel("attend_prompt", 32 * warps, heads, tile=tile, slice=width, dynamic_shared=shared)
    return None


@cache
def plain_kernel(heads: Heads, is_one_row: bool) -> CudaKernel:
    """A warp takes as many queries as there are, up to what the registers and shared memory hold."""
    queries = min(8, heads.group if is_one_row else 8, 2048 // heads.key_size, 1024 // heads.value_size)
    return _kernel("attend", _THREADS, heads, queries=max(1, queries))


def attention_kernels(architecture: int) -> list[CudaKernel]:
    """For heads of common models, on the card of that capability with the least shared memory."""
    models = (
        Heads(32, 1, 128, 128, 64, range(128)),
        Heads(4, 8, 128, 128, 64, range(64), neox=True, normed=True, key_q8=True, value_q8=True),
        Heads(8, 2, 64, 64, 64, range(64), key_q8=True),
        Heads(4, 2, 256, 256, 64, range(256), neox=True, normed=True, window=1024),
        Heads(1, 128, 576, 512, 64, range(512, 576), latent=True),
    )
    shared_limit = {75: 64, 80: 163, 90: 227, 100: 227}.get(architecture, 99) << 10
    kernels = [plain_kernel(Heads(8, 4, 80, 80, 64), False)]
    for heads in models:
        prompt = prompt_kernel(heads, architecture, shared_limit)
        token = token_kernel(heads, architecture) or prompt or plain_kernel(heads, True)
        kernels += [store_kernel(heads), prompt or plain_kernel(heads, False), token]
    return list(dict.fromkeys(kernels))


def _token_kernel_on(gpu: Gpu, heads: Heads) -> CudaKernel | None:
    return None if FastPath.TOKEN_ATTENTION in gpu.avoided else token_kernel(heads, gpu.architecture)


def writes_quantized(gpu: Gpu, heads: Heads, places: Places) -> bool:
    return places.block_rows > 1 or not _token_kernel_on(gpu, heads)


def attend(
    gpu: Gpu,
    out: Output,
    inputs: tuple[Rows, Rows, Rows | None],
    layer: Layer,
    places: Places,
    workspace: Workspace,
) -> list[Launch]:
    """Norm and rotate the queries and keys, add keys and values to the cache, and attend."""
    sources: list[Argument] = [argument for rows in inputs for argument in strided(rows)]
    for norm in (layer.q_norm, layer.k_norm):
        sources += (norm.gain, float(norm.epsilon)) if norm else (None, 0.0)
    sources += (layer.speeds, float(layer.magnitude), float(layer.scale), layer.cache[0], layer.cache[-1])
    sources.append(places.positions)
    token = _token_kernel_on(gpu, layer.heads)
    if token and places.block_rows == 1:
        return [_attend_token(gpu, token, out, sources, layer.heads, places, workspace)]
    return _attend_blocks(gpu, out, sources, layer, places, workspace)


def _window(heads: Heads) -> int:
    return min(heads.window or _NO_WINDOW, _NO_WINDOW)


def _splits(heads: Heads, places: Places, wanted: int, positions_each: int) -> int:
    seen = min(places.reach, _window(heads))
    return 1 if seen <= SHORT_CONTEXT else max(1, min(wanted, blocks_for(seen, positions_each)))


def _attend_token(
    gpu: Gpu,
    kernel: CudaKernel,
    out: Output,
    sources: list[Argument],
    heads: Heads,
    places: Places,
    workspace: Workspace,
) -> Launch:
    assert out.floats
    assert not out.format
    assert out.floats.buffer.address % 16 == out.floats.stride % 4 == 0
    queries = dict(kernel.constants)["queries"]
    units = out.rows * heads.kv_heads * blocks_for(heads.group, queries)
    splits = _splits(heads, places, min(gpu.processors // units, _MOST_TOKEN_SPLITS), _TOKEN_POSITIONS)
    partial = workspace.take(4 * units * queries * splits * (heads.value_size + 4))[0] if splits > 1 else None
    layout = (places.pages, places.page_count, _window(heads), splits)
    return Launch(kernel, units * splits, *strided(out.floats), partial, places.arrivals, *sources, *layout)


def _attend_blocks(
    gpu: Gpu, out: Output, sources: list[Argument], layer: Layer, places: Places, workspace: Workspace
) -> list[Launch]:
    heads = layer.heads
    is_avoided = FastPath.PROMPT_ATTENTION in gpu.avoided
    prompt = None if is_avoided else prompt_kernel(heads, gpu.architecture, gpu.shared_limit)
    kernel = prompt or plain_kernel(heads, places.block_rows == 1)
    constants = dict(kernel.constants)
    parts = blocks_for(
        places.block_rows * heads.group, kernel.threads // 2 if prompt else constants["queries"]
    )
    units = places.block_count * parts * heads.kv_heads
    if prompt:
        units *= heads.value_size // constants["slice"]
        splits = _splits(heads, places, min(2 * gpu.processors // units, _MOST_SPLITS), SHORT_CONTEXT // 2)
        blocks = units * splits
    else:
        wanted = min(_WARPS_PER_PROCESSOR * gpu.processors // units, _MOST_SPLITS)
        splits = max(1, min(wanted, blocks_for(min(places.reach, _window(heads)), 32)))
        blocks = blocks_for(units * splits, _THREADS // 32)
    # Only merge pads a row of quantized activations.
    merges = not prompt or splits > 1 or (out.format is not None and out.width % 256 != 0)
    size = heads.partial_bytes(out.rows * heads.count * splits) if merges else 0
    queries, factors, partial = workspace.take(*heads.query_bytes(out.rows), size)
    counts = (heads.count, *[heads.kv_heads] * len(layer.cache))
    stored = out.rows * sum(blocks_for(count, _store_batch(heads)) for count in counts)
    return [
        Launch(
            store_kernel(heads),
            blocks_for(stored, _THREADS // 32),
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
            *(places.positions, places.blocks, places.block_count, places.pages, places.page_count),
            *(_window(heads), parts, splits),
        ),
        *([out.written_by(rowwise.MERGE, partial, heads.value_size, splits)] if merges else []),
    ]
