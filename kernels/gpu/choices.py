"""The table of choices that change a kernel's speed and not its meaning: the defaults, and what is tried.

A `fill` is the blocks that a launch wants for each processor. One that has fewer is split until it has them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, TypeAlias

GEMM_BATCHES = (16, 32, 64)

_NEVER = 1 << 30


@dataclass(frozen=True)
class Choices:
    """Launchers read them from `gpu.choices`. The values here are first estimates, measured on no card."""

    triton: bool = False
    """Triton's matmul stands in for the cuda backend's."""
    gemv_tokens: int = 8
    """Up to this many, a matmul is a GEMV."""
    gemv_pairs: int = 2
    """Up to this many for each expert, reading an expert again costs less than grouping."""
    gemv_fill: float = 0.5
    gemv_warps: int = 32
    """The most in a block."""
    gemv_fuses: bool = False
    """Each block quantizes the activations for itself, after their norm or gate, which saves a launch."""
    gemm_batch: int = 0
    """The tokens of a block. With 0, their count decides."""
    gemm_fill: float = 2
    """Twice this for the smallest batch, whose blocks are light."""
    wgmma_tokens: int = 33
    """From this many on."""
    wgmma_pairs: int = 32
    """From this many for each expert on, which half fill the smallest batch."""
    wgmma_batch: int = 0
    wgmma_splits: int = 0
    """With 0 for either, an estimate of cycles decides."""
    wgmma_stages: int = 8
    """The most. Shared memory holds fewer of the larger batches."""
    triton_batch: int = 0
    triton_fill: float = 2
    triton_stages: int = 3
    token_splits: int = 32
    """The most parts of a context, when decoding."""
    prompt_fill: int = 2
    prompt_tile: int = 64
    """The most positions that mma takes at a time; with 32, two blocks fit a V100. 0 means float32."""
    wgmma_queries: int = 33
    """From this many of a sequence to a KV head on, a prompt's attention takes wgmma."""
    prompt_warpgroups: int = 2
    """The most in a block of that: 1 or 2."""
    mma_group: int = 1
    """Decoding that is not fused takes tensor cores from this many query heads to a KV head on."""
    plain_warps: int = 16
    """Wanted for each processor, by attention in float32."""

    def is_few(self, count: int, experts: int) -> bool:
        """Whether so many tokens, or pairs of token and expert, suit the GEMV."""
        return count <= max(self.gemv_tokens, self.gemv_pairs * experts if experts > 1 else 0)


Options: TypeAlias = Mapping[str, tuple[float, ...]]
"""For one kernel, the values of each choice. Every combination is a candidate."""

_FEW: Options = {"gemv_tokens": (32,), "gemv_pairs": (8,)}
_MANY: Options = {"gemv_tokens": (0,), "gemv_pairs": (0,)}
_NO_WGMMA: Options = {"wgmma_tokens": (_NEVER,), "wgmma_pairs": (_NEVER,)}
_GEMV: Options = {**_FEW, "gemv_fill": (0.5, 0, 1, 2), "gemv_warps": (32, 8, 4)}
_FUSED_GEMV: Options = {**_FEW, "gemv_fuses": (True,), "gemv_fill": (0.5, 1)}
_GEMM: Options = {**_MANY, **_NO_WGMMA, "gemm_batch": GEMM_BATCHES, "gemm_fill": (2, 0, 1, 4)}
_WGMMA: Options = {
    "wgmma_pairs": (8,),
    "wgmma_batch": (64, 128, 256),
    "wgmma_splits": (1, 2, 4, 8),
    "wgmma_stages": (8, 4),
}
_TRITON: tuple[Options, ...] = (
    {**_FEW, "triton": (True,), "triton_fill": (2, 0, 4)},
    {
        **_MANY,
        "triton": (True,),
        "triton_batch": (32, 128),
        "triton_fill": (2, 0, 4),
        "triton_stages": (3, 2),
    },
)
ATTENTION_CANDIDATES: Mapping[str, Mapping[str, Any]] = {
    "default": {},
    "one warpgroup": {"prompt_warpgroups": 1},
    **{f"mma, tiles of {tile}": {"wgmma_queries": _NEVER, "prompt_tile": tile} for tile in (64, 32)},
    "float32": {"wgmma_queries": _NEVER, "prompt_tile": 0, "mma_group": _NEVER},
}
"""The kernels, as changes to the defaults. Each is tried with each fill, and 8 times as many splits."""
_ATTENTION_FILLS = (1, 2, 4, 8)


class _Row(NamedTuple):
    defaults: Choices
    kernels: tuple[Options, ...]


# Each row holds from its capability until the next one's.
_TABLE = {
    61: _Row(Choices(), (_GEMV, _FUSED_GEMV, _GEMM)),
    70: _Row(Choices(prompt_tile=32, mma_group=2), (_GEMV, _FUSED_GEMV, _GEMM)),
    75: _Row(Choices(), (_GEMV, _FUSED_GEMV, _GEMM)),
    80: _Row(Choices(), (_GEMV, _FUSED_GEMV, _GEMM, *_TRITON)),
    90: _Row(Choices(), (_GEMV, _FUSED_GEMV, _GEMM, _WGMMA, *_TRITON)),
    100: _Row(Choices(), (_GEMV, _FUSED_GEMV, _GEMM, *_TRITON)),
}


def _row(architecture: int) -> _Row:
    return _TABLE[max(first for first in _TABLE if first <= architecture)]


def defaults(architecture: int) -> Choices:
    return _row(architecture).defaults


def attention_candidates(architecture: int) -> Iterator[Choices]:
    for kernel, fill in product(ATTENTION_CANDIDATES.values(), _ATTENTION_FILLS):
        yield replace(defaults(architecture), prompt_fill=fill, token_splits=8 * fill, **kernel)


def candidates(architecture: int) -> Iterator[Choices]:
    """Triton's come last. For any one shape, many come to the same launches."""
    row = _row(architecture)
    for options in row.kernels:
        for values in product(*options.values()):
            changes: dict[str, Any] = dict(zip(options, values, strict=True))
            yield replace(row.defaults, **changes)
