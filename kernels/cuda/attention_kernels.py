"""The attention kernels, and the sizes that each is compiled for."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.choices import defaults
from quantkit.kernels.gpu.launch import blocks_for
from quantkit.reference.kv_cache import CacheFormat, cache_formats

THREADS = 128
TOKEN_THREADS = 256
MOST_SPLITS = 64
MOST_SPLIT_QUERIES = 128
"""For each processor, in all the parts of a context that is split."""
FIRST_WITH_LDMATRIX = 75
_FIRST_WITH_MMA = 70
_MOST_PROCESSORS = 192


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
    key_type: str = "f16"
    value_type: str = "f16"
    axes: bool = False
    """Pairs turn by different coordinates."""
    capped: bool = False
    shared: bool = False
    """There are only queries: another layer writes the cache."""

    @property
    def count(self) -> int:
        return self.kv_heads * self.group

    @property
    def formats(self) -> tuple[CacheFormat, CacheFormat]:
        return cache_formats(self.key_type, self.value_type, self.key_size, self.value_size, self.latent)

    def cache_bytes(self, page_count: int) -> list[int]:
        """Of the keys, and of the values unless they are latent."""
        parts = [*zip((self.key_size, self.value_size), self.formats, strict=True)][: 1 if self.latent else 2]
        cells = page_count * self.page * self.kv_heads
        return [cells * own.row_bytes(_room(size)) for size, own in parts]

    def scratch_bytes(self, rows: int) -> int:
        """The most workspace that a step takes on any card."""
        queries = rows * self.count
        split_queries = max(queries, min(MOST_SPLITS * queries, MOST_SPLIT_QUERIES * _MOST_PROCESSORS))
        return sum(self.query_bytes(rows)) + self.partial_bytes(split_queries) + 1024

    def query_bytes(self, rows: int) -> tuple[int, int]:
        return 2 * rows * self.count * _room(self.key_size), 4 * rows * self.count

    def partial_bytes(self, results: int) -> int:
        return 4 * results * (self.value_size + 2)


def _room(size: int) -> int:
    return blocks_for(size, 16) * 16


def _kernel(name: str, threads: int, heads: Heads, **constants: int) -> CudaKernel:
    sizes = {"key_size": heads.key_size, "value_size": heads.value_size, "page": heads.page}
    keys, values = heads.formats
    peaks = keys.peaks or values.peaks
    types = {
        "key_bits": keys.bits,
        "key_block": keys.block,
        "value_bits": values.bits,
        "value_block": values.block,
    }
    types |= {"peaks_start": peaks.start, "peaks_stop": peaks.stop, "peaks_step": peaks.step}
    counts = {"kv_heads": heads.kv_heads, "group": heads.group}
    return CudaKernel.of(name, threads, None, **counts, **sizes, **types, latent=heads.latent, **constants)


def _turning(heads: Heads) -> dict[str, int]:
    first, pairs = heads.rotated.start, len(heads.rotated) // 2
    rope = {"rope_first": first, "rope_pairs": pairs, "neox": heads.neox, "axes": heads.axes}
    return {**rope, "normed": heads.normed, "shared": heads.shared}


def has_sizes_of(heads: Heads, multiple: int) -> bool:
    return heads.key_size % multiple == heads.value_size % multiple == 0


@cache
def token_kernel(heads: Heads, architecture: int) -> CudaKernel | None:
    """None where registers cannot hold a tile, or where so many heads share it that it is a prompt's work."""
    if architecture < FIRST_WITH_LDMATRIX or not has_sizes_of(heads, 32) or heads.latent or heads.group > 32:
        return None
    if max(heads.key_size, heads.value_size) > 256:
        return None
    queries = min(heads.group, 8, 1024 // heads.value_size)
    return _kernel(
        "attend_token", TOKEN_THREADS, heads, **_turning(heads), queries=queries, capped=heads.capped
    )


def store_batch(heads: Heads) -> int:
    return max(1, min(4, 1024 // max(heads.key_size, heads.value_size)))


@cache
def store_kernel(heads: Heads) -> CudaKernel:
    return _kernel("store_kv", THREADS, heads, **_turning(heads), batch=store_batch(heads))


def _mma_kernel(heads: Heads, architecture: int, warps: int, warp_queries: int, tile: int) -> CudaKernel:
    step = max(16 if heads.value_size % 32 else 32, heads.formats[1].block)
    width = max(size for size in range(step, 257, step) if _room(heads.value_size) % size == 0)
    queries = warps * warp_queries
    halves = (queries + tile) * (_room(heads.key_size) + 8) + tile * (width + 8)
    if architecture < FIRST_WITH_LDMATRIX:  # wider rows of values, and the weights
        halves += 8 * tile + queries * (tile + 8)
    shared = max(2 * halves, 4 * queries * (width + 8))
    sizes = {"warp_queries": warp_queries, "tile": tile, "slice": width, "dynamic_shared": shared}
    return _kernel("attend_prompt", 32 * warps, heads, **sizes, capped=heads.capped)


def _first_to_fit(kernels: Iterable[CudaKernel], shared_limit: int) -> CudaKernel | None:
    return next((k for k in kernels if dict(k.constants)["dynamic_shared"] <= shared_limit), None)


@cache
def prompt_kernel(heads: Heads, architecture: int, shared_limit: int, most_tile: int) -> CudaKernel | None:
    """With the most warps and the longest tile that shared memory and registers hold."""
    if architecture < _FIRST_WITH_MMA or not has_sizes_of(heads, 8):
        return None
    shapes = [(warps, tile) for warps, tile in ((4, 64), (4, 32), (2, 32), (2, 16)) if tile <= most_tile]
    kernels = (_mma_kernel(heads, architecture, warps, 16, tile) for warps, tile in shapes)
    sizes = ((kernel, dict(kernel.constants)) for kernel in kernels)
    return _first_to_fit((k for k, size in sizes if size["tile"] * size["slice"] <= 64 * 128), shared_limit)


@cache
def volta_token_kernel(heads: Heads, architecture: int, shared_limit: int) -> CudaKernel | None:
    """A warp to each 8 heads of a group. More than 32 are a prompt's work."""
    if not _FIRST_WITH_MMA <= architecture < FIRST_WITH_LDMATRIX or not has_sizes_of(heads, 32):
        return None
    warps = [count for count in (1, 2, 4) if heads.group <= 8 * count]
    return _first_to_fit((_mma_kernel(heads, architecture, count, 8, 32) for count in warps), shared_limit)


@cache
def wgmma_kernel(heads: Heads, most_warpgroups: int) -> CudaKernel | None:
    """A block of rows has queries for a second warpgroup only where heads share their KV head."""
    if not has_sizes_of(heads, 64) or max(heads.key_size, heads.value_size) > 256:
        return None
    queries = 64 * min(most_warpgroups, heads.group)
    tiles = 2 * (queries * heads.key_size + 2 * 64 * (heads.key_size + heads.value_size)) + 1024
    shared = max(tiles, 4 * queries * (heads.value_size + 8))
    sizes = {"warp_queries": 16, "tile": 64, "slice": heads.value_size, "dynamic_shared": shared}
    return _kernel("attend_wgmma", 2 * queries, heads, **sizes, capped=heads.capped)


@cache
def plain_kernel(heads: Heads, is_one_row: bool) -> CudaKernel:
    """A warp takes as many queries as there are, up to what the registers and shared memory hold."""
    queries = min(8, heads.group if is_one_row else 8, 2048 // heads.key_size, 1024 // heads.value_size)
    return _kernel("attend", THREADS, heads, queries=max(1, queries), capped=heads.capped)


def attention_kernels(architecture: int) -> list[CudaKernel]:
    """For heads of common models, on the card of that capability with the least shared memory."""
    models = (
        Heads(32, 1, 128, 128, 64, range(128)),
        Heads(4, 8, 128, 128, 64, range(64), neox=True, normed=True, key_type="q8_0", value_type="q8_0"),
        Heads(8, 2, 64, 64, 64, range(64), key_type="q8_0", value_type="q4_0"),
        Heads(8, 4, 128, 128, 64, range(128), key_type="q4_0", value_type="q4_0"),
        Heads(4, 2, 256, 256, 64, range(256), neox=True, normed=True, window=1024),
        Heads(1, 128, 576, 512, 64, range(512, 576), latent=True),
        Heads(4, 2, 256, 256, 64, range(256), neox=True, capped=True),
        Heads(1, 8, 256, 256, 64, range(256), neox=True, normed=True, shared=True),
        Heads(1, 8, 512, 512, 64, range(512), neox=True, normed=True, shared=True),
        Heads(16, 1, 72, 72, 64, range(72), neox=True, axes=True),
    )
    shared_limit = {70: 96, 75: 64, 80: 163, 90: 227, 100: 227}.get(architecture, 99) << 10
    kernels: list[CudaKernel | None] = [plain_kernel(Heads(8, 4, 80, 80, 64), False)]
    choices = defaults(architecture)
    for heads in models:
        prompt = prompt_kernel(heads, architecture, shared_limit, choices.prompt_tile)
        token = token_kernel(heads, architecture) or volta_token_kernel(heads, architecture, shared_limit)
        kernels += [store_kernel(heads), prompt or plain_kernel(heads, False)]
        kernels += [token or prompt or plain_kernel(heads, True)]
        kernels += [wgmma_kernel(heads, choices.prompt_warpgroups) if architecture == 90 else None]
    return list(dict.fromkeys(filter(None, kernels)))
