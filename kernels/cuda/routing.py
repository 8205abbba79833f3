"""Sends tokens to their experts and joins the results, without a word to the host."""

from dataclasses import dataclass

from quantkit.errors import UnsupportedError
from quantkit.kernels.cuda import rowwise
from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows, blocks_for, strided
from quantkit.kernels.gpu.matrix import FEW_TOKENS

MAX_EXPERTS = 2048  # what shared memory holds

_PAIRS_PER_EXPERT = 2  # up to this many, reading an expert again costs less than grouping


@dataclass(frozen=True)
class Router:
    experts: int
    used: int
    sigmoid: bool = False
    """Else softmax."""
    groups: int = 1
    groups_used: int = 1
    normalise: bool = False
    scale: float = 1.0
    groups_by_best: bool = False
    given: bool = False
    """The logits are the probabilities already."""


def _checked(experts: int) -> int:
    if experts > MAX_EXPERTS:
        raise UnsupportedError(f"The GPU kernels take {MAX_EXPERTS:,} experts, not {experts:,}. Use the CPU.")
    return experts


def route_kernel(router: Router) -> CudaKernel:
    threads = min(256, 32 * blocks_for(router.experts, 32))
    constants = {"groups": router.groups, "groups_by_best": router.groups_by_best}
    return CudaKernel.of("route", threads, None, experts=_checked(router.experts), **constants)


def grouping_kernel(experts: int) -> CudaKernel:
    return CudaKernel.of("group_pairs", 512, experts=_checked(experts))


def route(
    router: Router, ids: Buffer, weights: Buffer, logits: Rows, bias: Rows | None, tokens: int
) -> Launch:
    """Write int32 `ids` and float32 `weights`, both [tokens, used], best expert first."""
    assert 0 < router.used <= router.experts
    assert 0 < router.groups_used <= router.groups
    options = (
        router.used,
        router.given,
        router.sigmoid,
        router.groups_used,
        router.normalise,
        float(router.scale),
    )
    return Launch(route_kernel(router), tokens, ids, weights, *strided(logits), *strided(bias), *options)


def is_worth_grouping(pairs: int, expert_count: int) -> bool:
    return pairs > max(FEW_TOKENS, _PAIRS_PER_EXPERT * expert_count)


def batch_limit(pairs: int, expert_count: int, batch: int) -> int:
    """The most batches that any routing can need."""
    busy = min(pairs, expert_count)
    return busy + (pairs - busy) // batch


def group_pairs(
    experts: Buffer, pairs: int, expert_count: int, batch: int, order: Buffer, batches: Buffer
) -> Launch:
    """Write `order` [pairs] and `batches` [batch_limit, 3] of (expert, first, count); spare ones are 0."""
    limit = batch_limit(pairs, expert_count, batch)
    return Launch(grouping_kernel(expert_count), 1, order, batches, limit, batch, experts, pairs)


def combine(
    out: Output,
    results: Rows,
    weights: Buffer,
    used: int,
    addend: Rows | None,
    biases: Buffer | None = None,
    ids: Buffer | None = None,
) -> Launch:
    """`biases` has a row for each expert, and goes with the pairs' `ids`."""
    return out.written_by(rowwise.COMBINE, *strided(results), weights, used, *strided(addend), biases, ids)
