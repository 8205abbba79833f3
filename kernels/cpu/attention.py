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

from typing import NamedTuple

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, in_batches, loop, when
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.memory import GROUP, X_BLOCK_WORDS
from quantkit.kernels.cpu.compiler.values import (
    Index,
    Pointer,
    Rows,
    Value,
    as_index,
    maximum,
    minimum,
    select,
    target,
)
from quantkit.kernels.cpu.kv_cache import Page
from quantkit.kernels.cpu.rowwise import finish_row
from quantkit.kernels.cpu.shapes import KV_SPLITS, SPAN, Heads

_MOST_QUERIES = 6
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
    sinks: Pointer,
    *,
    heads: Heads,
    has_sinks: bool,
    soft_cap: float,
) -> None:
    """One job is one worker on one part of the queries that one block has for one KV head."""
    part, outer = job.index % heads.parts, job.index // heads.parts
    head, rest, workers = outer // counts[0], outer % counts[0], counts[1]
    block = blocks[rest // workers]
    all_queries, unit = block[1] * heads.group, heads.parts * _MOST_QUERIES
    part_size = (all_queries + (unit - 1)) // unit * _MOST_QUERIES
    begin, end = part * part_size, minimum((part + 1) * part_size, all_queries)
    first_query, stride = block[0] * heads.group, as_index(heads.partial_stride)
    totals = Rows(partial[head], stride).starting_at(first_query, 0)
    first_span, stop, table = firsts[block[0]] // SPAN, stops[block[0] + block[1] - 1], pages[block[2]]

    def start_of(split: Value) -> Value:
        return (first_span + ((split - first_span) & (KV_SPLITS - 1))) * SPAN

    for split in loop(rest % workers, counts[2], workers):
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
                ahead = _Ahead(table, select(following < stop, following, start_of(split + 1)), stop - 1)
                own_pages = table + start // heads.page
                span = _Span(heads, keys, values, own_pages, ahead, kv_heads, head, job.scratch, soft_cap)
                for first, size in in_batches(begin, end, [_MOST_QUERIES, heads.group % _MOST_QUERIES, 1]):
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


class _Ahead(NamedTuple):
    """The span that this thread takes next, in a sequence with these pages."""

    pages: Pointer
    start: Value
    last_position: Value


class _Span:
    """The steps that fold one span into the running softmax of a few queries, through scores in scratch."""

    def __init__(
        self,
        heads: Heads,
        keys: Rows,
        values: Rows,
        pages: Pointer,
        ahead: _Ahead,
        kv_heads: Value,
        head: Value,
        scratch: Pointer,
        soft_cap: float,
    ) -> None:
        self._heads, self._keys, self._values, self._soft_cap = heads, keys, values, soft_cap
        self._pages, self._ahead, self._kv_heads, self._head = pages, ahead, kv_heads, head
        self._scores = scratch.view(np.float32)
        self._lanes = target().lanes
        self._vectors = 4 if target().has_avx512 else 2  # what the registers hold for each of six queries
        self._width = self._lanes * self._vectors

    def _is_decoding(self, queries: int) -> bool:
        """Then the cache is cold. Values are fetched while keys are used, and then the next keys."""
        return queries < _MOST_QUERIES or self._heads.group >= _MOST_QUERIES

    def absorb(self, queries: Pointer, results: Rows, bounds: list[tuple[Value, Value]]) -> None:
        """Each query has its bounds, which count from the start of the span."""
        lowest, end = bounds[0][0], minimum(bounds[-1][1], SPAN)
        begin = lowest // self._heads.page * self._heads.page
        with when(lowest < end):
            score = self._score_latents if self._heads.latent else self._score
            score(queries, len(bounds), begin, end)
            fades = [self._soften(i, results[i], *own, begin, end) for i, own in enumerate(bounds)]
            self._weigh(results, fades, lowest, begin, end)

    def _page(self, position: Value, ahead: bool = False) -> tuple[Page, Page]:
        if ahead:
            position = minimum(self._ahead.start + position, self._ahead.last_position)
        row = (self._ahead.pages if ahead else self._pages)[
            position // self._heads.page
        ] * self._kv_heads + self._head
        return Page.pair(self._keys[row], self._values[row], self._heads)

    def _at(self, query: int, position: Index) -> Pointer:
        return self._scores + query * SPAN + position

    def _zeros(self, queries: int) -> list[list[Variable]]:
        return [[Variable(simd.zeros(self._lanes)) for _ in range(self._vectors)] for _ in range(queries)]

    def _score(self, queries: Pointer, size: int, begin: Value, end: Value) -> None:
        heads, offsets = self._heads, range(0, self._width, self._lanes)
        run = GROUP if heads.quantized_keys else heads.key_size
        for position in loop(begin, end, self._width):
            (keys, values), within, sums = self._page(position), position % heads.page, self._zeros(size)
            for first in loop(0, heads.key_size, run):
                columns = [keys.columns(first, within + offset) for offset in offsets]
                for index in loop(first, first + run):
                    if self._is_decoding(size):
                        values.prefetch(within * heads.value_stride + index * self._width, self._width)
                    factors = [queries[query * heads.key_stride + index] for query in range(size)]
                    _add_products(sums, factors, [column(index) for column in columns])
            for query, totals in enumerate(sums):
                for offset, total in zip(offsets, totals, strict=True):
                    self._at(query, position)[offset] = total.get()

    def _score_latents(self, queries: Pointer, size: int, begin: Value, end: Value) -> None:
        """Their rows are so long that a horizontal sum for each score costs little."""
        heads, lanes = self._heads, self._lanes
        run = GROUP if heads.quantized_keys else lanes
        for position in loop(begin, end, self._vectors):
            (keys, _), within, sums = self._page(position), position % heads.page, self._zeros(size)
            for first in loop(0, heads.key_stride, run):
                for offset in range(0, run, lanes):
                    factors = [
                        queries.load(first + (i * heads.key_stride + offset), lanes) for i in range(size)
                    ]
                    vectors = [keys.row(within + i, first, offset) for i in range(self._vectors)]
                    _add_products(sums, factors, vectors)
            for query, totals in enumerate(sums):
                for offset, total in enumerate(totals):
                    self._at(query, position)[offset] = simd.total(total.get())

    def _soften(
        self, query: int, result: Pointer, start: Value, stop: Value, begin: Value, end: Value
    ) -> Value:
        """Turn scores into weights, zero outside `start` to `stop`. Give how much earlier spans fade."""
        lanes, state = self._lanes, result + self._heads.value_stride
        best, weights = Variable(state[0].broadcast(lanes)), Variable(simd.zeros(lanes))
        for position in loop(begin, end, lanes):
            scores = self._at(query, position).load(0, lanes)
            if self._soft_cap:
                scores = self._soft_cap - 2 * self._soft_cap / (simd.exp(scores * (2 / self._soft_cap)) + 1.0)
            scores = select(simd.below(stop - position, lanes), scores, -np.inf)
            scores = select(simd.below(start - position, lanes), -np.inf, scores)
            self._at(query, position)[0] = scores
            best.set(maximum(best.get(), scores))
        largest = simd.reduce(best.get(), maximum)
        for position in loop(begin, end, lanes):
            weight = simd.exp(self._at(query, position).load(0, lanes) - largest)
            self._at(query, position)[0] = weight
            weights.set(weights.get() + weight)
        fade = simd.exp(state[0] - largest)
        state[0], state[1] = largest, simd.multiply_add(state[1], fade, simd.total(weights.get()))
        return fade

    def _weigh(self, results: Rows, fades: list[Value], lowest: Value, begin: Value, end: Value) -> None:
        heads, lanes = self._heads, self._lanes
        for first, width in in_batches(
            0, heads.value_stride, [self._width, heads.value_stride % self._width]
        ):
            offsets, part = range(0, width, lanes), results.starting_at(0, first)
            sums = [
                [Variable(part[i].load(o, lanes) * fade) for o in offsets] for i, fade in enumerate(fades)
            ]
            for start in loop(begin, end, heads.page):
                _, values = self._page(start)
                keys, _ = self._page(start, ahead=True)
                for position in loop(maximum(lowest - start, 0), minimum(end - start, heads.page)):
                    if self._is_decoding(len(fades)) and not heads.latent:
                        keys.prefetch(first * heads.page + position * width, width)
                    factors = [self._at(query, start)[position] for query in range(len(fades))]
                    _add_products(sums, factors, [values.row(position, first, offset) for offset in offsets])
            for query, totals in enumerate(sums):
                for offset, total in zip(offsets, totals, strict=True):
                    part[query][offset] = total.get()


def _add_products(sums: list[list[Variable]], factors: list[Value], vectors: list[Value]) -> None:
    for factor, row in zip(factors, sums, strict=True):
        for vector, total in zip(vectors, row, strict=True):
            total.set(simd.multiply_add(vector, factor, total.get()))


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
        out[row][query_head * heads.value_size] = slots[0].load(0, heads.value_size) * (1.0 / weights)
    column = first * heads.value_size
    own_quantized = quantized[row] + column // GROUP * X_BLOCK_WORDS if quantize else None
    finish_row(out[row] + column, own_quantized, width // pieces)
