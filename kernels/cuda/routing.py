"""Sends tokens to their experts and joins the results, without a word to the host."""

from quantkit.errors import UnsupportedError
from quantkit.kernels.cuda import rowwise
from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows, blocks_for, strided
from quantkit.reference.router import Router as Router

MAX_EXPERTS = 2048  # what shared memory holds
ASSIGN_PAIRS, ADD_PAIRS = CudaKernel("assign_pairs", 128), CudaKernel("add_pairs", 256)


def _checked(experts: int) -> int:
    if experts > MAX_EXPERTS:
        raise UnsupportedError(f"The GPU kernels take {MAX_EXPERTS:,} experts, not {experts:,}. Use the CPU.")
    return experts


def route_kernel(router: Router) -> CudaKernel:
    threads = min(256, 32 * blocks_for(router.experts, 32))
    constants = {"groups": router.groups, "groups_by_best": router.groups_by_best}
    return CudaKernel.of("route", threads, None, experts=_checked(router.experts), **constants)


def grouping_kernel(experts: int) -> CudaKernel:
    """Spare experts get no batches, so few kernels serve all counts."""
    return CudaKernel.of("group_pairs", 512, experts=64 * blocks_for(_checked(experts), 64))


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


def assign_pairs(
    ids: Buffer, weights: Buffer, pairs: int, router: Router, slot_of: Buffer, *outputs: Buffer | None
) -> Launch:
    """`src/assign_pairs.cu` has the three outputs: choices, slots and places."""
    blocks = blocks_for(pairs, ASSIGN_PAIRS.threads)
    return Launch(ASSIGN_PAIRS, blocks, *outputs, ids, weights, slot_of, pairs, router.used, router.experts)


def add_pairs(
    out: Output,
    addend: Rows | None,
    results: Rows,
    places: Buffer,
    present: range,
    choices: tuple[Buffer, Buffer, int],
    biases: Buffer | None,
) -> Launch:
    """`combine`, for the pairs whose `places` are `present`. `choices` are ids, weights and their count."""
    blocks = out.rows * blocks_for(out.width, 4 * ADD_PAIRS.threads)
    rows = *strided(out.floats), out.width, *strided(addend), *strided(results)
    return Launch(ADD_PAIRS, blocks, *rows, places, present.start, present.stop, *choices, biases)
