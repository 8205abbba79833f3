"""Attention over the cache of `kv_cache.py`, in two stages after its `store`: `attend` and `merge`.

Spans    Positions are cut into fixed spans, dealt in turn to KV_SPLITS running softmaxes, which are folded
         together in order. The cut depends on positions alone: results are the same for any thread count and
         any rows in the step, and no memory grows with the context.
Workers  In a step of few rows each split is a job of its own (split-KV), so one token's long context spreads
         over threads. In a step of many there is one worker, which takes the splits in turn and folds each
         as it ends.
Partial  One row per KV head, as [slot][step row][query head of the group][weighted values, largest score, sum
         of weights]. Each worker has a slot. A single worker has two: the total, and the split in hand.
Blocks   (first row, rows, sequence) for each run of rows at consecutive positions of one sequence.
Bounds   For each row, the first position that it sees, and then the one after its last. In a block neither
         ever falls. Spans that lie outside them are not visited.
Sinks    are where the softmax of the first split starts from: a score of weight 1, with no value.
Counts   (blocks * workers, workers, splits in use, rows of the step).
"""

from quantkit.kernels.cpu.attention_span import MOST_QUERIES, Ahead, Span
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import in_batches, loop, when
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.memory import GROUP, X_BLOCK_WORDS
from quantkit.kernels.cpu.compiler.values import (
    Pointer,
    Rows,
    Value,
    as_index,
    maximum,
    minimum,
    select,
    target,
)
from quantkit.kernels.cpu.kv_rounding import transformed
from quantkit.kernels.cpu.rowwise import finish_row
from quantkit.kernels.cpu.shapes import KV_SPLITS, SPAN, Heads

_NO_SCORE = -1e30  # finite, so that subtracting it from itself is not NaN


@kernel("partial")
def attend(
    job: Job,
    partial: Rows,
    queries: Rows,
    keys: Rows,
    values: Rows,
    firsts: Pointer,
    stops: Pointer,
    blocks: Rows,
    pages: Rows,
    counts: Pointer,
    kv_heads: Value,
    parts: Value,
    threads: Value,
    sinks: Pointer,
    *,
    heads: Heads,
    has_sinks: bool,
    soft_cap: float,
) -> None:
    """One job is one worker on one part of the queries that one block has for one KV head.

    Parts beyond `heads.parts` read the same keys again, so they are used only to give each thread a job.
    """
    part, outer = job.index % parts, job.index // parts
    head, rest, workers = outer // counts[0], outer % counts[0], counts[1]
    block = blocks[rest // workers]
    used = maximum(minimum((threads - 1) // (kv_heads * counts[0]) + 1, parts), heads.parts)
    all_queries, unit = block[1] * heads.group, select(used > heads.parts, 1, as_index(MOST_QUERIES))
    part_size = ((all_queries - 1) // (used * unit) + 1) * unit
    begin, end = part * part_size, minimum((part + 1) * part_size, all_queries)
    first_query, stride = block[0] * heads.group, as_index(heads.partial_stride)
    totals = Rows(partial[head], stride).starting_at(first_query, 0)
    first_span, stop, table = firsts[block[0]] // SPAN, stops[block[0] + block[1] - 1], pages[block[2]]

    def start_of(split: Value) -> Value:
        return (first_span + ((split - first_span) & (KV_SPLITS - 1))) * SPAN

    for split in loop(rest % workers, select(begin < end, counts[2], 0), workers):
        with when((workers > 1) | split.equals(0) | (start_of(split) < stop)):
            slot = select(workers > 1, split, minimum(split, 1))
            results = totals.starting_at(slot * counts[3] * heads.group, 0)
            for query in loop(begin, end):
                results[query][0] = simd.zeros(heads.partial_stride)
                results[query][heads.value_stride] = _NO_SCORE
                if has_sinks:
                    with when(split.equals(0)):
                        results[query][heads.value_stride] = sinks[head * heads.group + query % heads.group]
                        results[query][heads.value_stride + 1] = 1.0
            for start in loop(start_of(split), stop, KV_SPLITS * SPAN):
                # The last span of a split is probably followed by the first of the next split.
                following = start + KV_SPLITS * SPAN
                ahead = Ahead(table, select(following < stop, following, start_of(split + 1)), stop - 1)
                own_pages = table + start // heads.page
                span = Span(heads, keys, values, own_pages, ahead, kv_heads, head, job.scratch, soft_cap)
                for first, size in in_batches(begin, end, [MOST_QUERIES, heads.group % MOST_QUERIES, 1]):
                    rows = [block[0] + (first + i) // heads.group for i in range(size)]
                    bounds = [(maximum(firsts[row] - start, 0), stops[row] - start) for row in rows]
                    inputs = queries[head] + (first_query + first) * heads.key_stride
                    span.absorb(inputs, results.starting_at(first, 0), bounds)
            with when(workers.equals(1) & (split > 0)):
                for query in loop(begin, end):
                    _fold(totals[query], results[query], heads)


def _fold(total: Pointer, split: Pointer, heads: Heads) -> None:
    """Add one running softmax to another. One that has seen nothing changes nothing, to the bit."""
    size = heads.value_stride
    largest = maximum(total[size], split[size])
    fade = simd.exp(minimum(total[size], split[size]) - largest)
    is_newer = split[size] > total[size]
    old, new = select(is_newer, fade, 1.0), select(is_newer, 1.0, fade)
    for column in loop(0, heads.partial_stride, target().lanes):  # the sum of weights is among them
        sums = total.load(column, target().lanes) * old
        total[column] = simd.multiply_add(split.load(column, target().lanes), new, sums)
    total[size] = largest


@kernel("out", "quantized", "partial")
def merge(
    job: Job,
    out: Rows,
    quantized: Rows,
    width: Value,
    partial: Rows,
    counts: Pointer,
    kv_heads: Value,
    pieces: Value,
    *,
    heads: Heads,
    quantize: bool,
) -> None:
    """One job joins the workers' sums for a piece of one row's heads."""
    row, piece_heads = job.index // pieces, kv_heads * heads.group // pieces
    first = job.index % pieces * piece_heads
    for query_head in loop(first, first + piece_heads):
        head, query = query_head // heads.group, row * heads.group + query_head % heads.group
        slots = Rows(
            partial[head] + query * heads.partial_stride, counts[3] * (heads.group * heads.partial_stride)
        )
        for worker in loop(1, counts[1]):
            _fold(slots[0], slots[worker], heads)
        weights = slots[0][heads.value_stride + 1]
        result = slots[0].load(0, heads.value_size) * (1.0 / weights)
        out[row][query_head * heads.value_size] = transformed(result, heads.values.block, job.scratch)
    column = first * heads.value_size
    own_quantized = quantized[row] + column // GROUP * X_BLOCK_WORDS if quantize else None
    finish_row(out[row] + column, own_quantized, width // pieces)
