"""Causal attention over a paged float16 cache, in three stages: `store`, `attend` and `merge`.

Cache    One row per (page, KV head). Keys are [size][position], so that a vector holds one value of many
         positions and scores need no horizontal sums. Values are [position][size, padded to whole vectors].
Queries  One row per KV head, as [step row][query head of the group][size], rotated and scaled.
Spans    Positions are cut into fixed spans, dealt in turn to SHARES running softmaxes. Each share is a job of
         its own, so one token's long context spreads over threads, and memory does not grow with it. The cut
         depends on positions alone: results are the same for any thread count and any rows in the step.
Partial  One row per (share, KV head), as [query][weighted values, largest score, sum of weights].
Blocks   (first row, rows, sequence) for each run of rows at consecutive positions of one sequence.
"""

from dataclasses import dataclass

import numpy as np

from quantkit.kernels.cpu import simd
from quantkit.kernels.cpu.flow import Variable, in_batches, loop, when
from quantkit.kernels.cpu.jit import Job, kernel
from quantkit.kernels.cpu.memory import GROUP, round_up
from quantkit.kernels.cpu.rowwise import write_row
from quantkit.kernels.cpu.values import (
    Index,
    Pointer,
    Rows,
    Value,
    constant,
    maximum,
    minimum,
    select,
    target,
)

SPAN = 256
SHARES = 8
BLOCK_ROWS = 12

_PADDING = 16
_MOST_QUERIES = 6
_NO_SCORE = -1e30  # finite, so that subtracting it from itself is not NaN


@dataclass(frozen=True)
class Heads:
    group: int
    """Query heads to one KV head."""
    key_size: int
    value_size: int
    page: int
    """Positions in a page: a multiple of 64 that divides SPAN."""

    @property
    def value_stride(self) -> int:
        return round_up(self.value_size, _PADDING)

    @property
    def partial_stride(self) -> int:
        return self.value_stride + _PADDING


@kernel("queries", "keys", "values")
def store(
    job: Job,
    queries: Rows,
    keys: Rows,
    values: Rows,
    q: Rows,
    k: Rows,
    v: Rows,
    turns: Rows,
    cells: Pointer,
    row_count: Pointer,
    kv_heads: Value,
    scale: Value,
    *,
    heads: Heads,
) -> None:
    """One job takes one KV head of one row. A row of `turns` has a cosine, then a signed sine, per value."""
    head, row, size = job.index // row_count[0], job.index % row_count[0], heads.key_size

    def rotated(start: Pointer) -> Value:
        vector = start.load(0, size)
        partners = vector.shuffle([min(lane ^ 1, size - 1) for lane in range(size)])
        return simd.multiply_add(partners, turns[row].load(size, size), vector * turns[row].load(0, size))

    for member in loop(0, heads.group):
        query = rotated(q[row] + (head * heads.group + member) * size)
        queries[head][(row * heads.group + member) * size] = query * scale
    page, position = cells[row] // heads.page * kv_heads + head, cells[row] % heads.page
    values[page][position * heads.value_stride] = simd.to_half(
        v[row].load(head * heads.value_size, heads.value_size)
    )
    key = job.scratch.view(np.uint16)
    key[0] = simd.to_half(rotated(k[row] + head * size))
    for first, count in in_batches(0, size, [8, 1]):
        for offset in range(count):
            keys[page][(first + offset) * heads.page + position] = key[first + offset]


@kernel("partial")
def attend(
    job: Job,
    partial: Rows,
    queries: Rows,
    keys: Rows,
    values: Rows,
    positions: Pointer,
    blocks: Rows,
    pages: Rows,
    counts: Pointer,
    kv_heads: Value,
    *,
    heads: Heads,
) -> None:
    """One job takes one share of one block of one KV head. `counts` is (blocks * shares, shares)."""
    head, rest = job.index // counts[0], job.index % counts[0]
    block, share = blocks[rest // counts[1]], rest % counts[1]
    first_query, query_count, first_position = (
        block[0] * heads.group,
        block[1] * heads.group,
        positions[block[0]],
    )
    results = Rows(partial[share * kv_heads + head], constant(heads.partial_stride, np.int64)).starting_at(
        first_query, 0
    )
    for query in loop(0, query_count):
        results[query][0] = simd.zeros(heads.partial_stride)
        results[query][heads.value_stride] = _NO_SCORE
    for start in loop(share * SPAN, first_position + block[1], SHARES * SPAN):
        span = _Span(heads, keys, values, pages[block[2]] + start // heads.page, kv_heads, head, job.scratch)
        for first, size in in_batches(0, query_count, [_MOST_QUERIES, heads.group % _MOST_QUERIES, 1]):
            visible = [
                minimum(first_position + (first + i) // heads.group + 1 - start, SPAN) for i in range(size)
            ]
            with when(visible[-1] > 0):
                span.score(queries[head] + (first_query + first) * heads.key_size, size, visible[-1])
                fades = [span.soften(i, results[first + i], visible[i], visible[-1]) for i in range(size)]
                span.weigh(results.starting_at(first, 0), fades, visible[-1])


class _Span:
    """The steps that fold one span into the running softmax of a few queries, through scores in scratch."""

    def __init__(
        self,
        heads: Heads,
        keys: Rows,
        values: Rows,
        pages: Pointer,
        kv_heads: Value,
        head: Value,
        scratch: Pointer,
    ) -> None:
        self._heads, self._keys, self._values = heads, keys, values
        self._pages, self._kv_heads, self._head = pages, kv_heads, head
        self._scores = scratch.view(np.float32)
        self._lanes = target().lanes
        self._width = self._lanes * (
            4 if target().has_avx512 else 2
        )  # what the registers hold for six queries

    def _cache_row(self, position: Value) -> Value:
        return self._pages[position // self._heads.page] * self._kv_heads + self._head

    def _at(self, query: int, position: Index) -> Pointer:
        return self._scores + query * SPAN + position

    def _add_products(self, sums: list[list[Variable]], factors: list[Value], halves: Pointer) -> None:
        vectors = [simd.from_half(halves.load(i * self._lanes, self._lanes)) for i in range(len(sums[0]))]
        for factor, row in zip(factors, sums, strict=True):
            for vector, total in zip(vectors, row, strict=True):
                total.set(simd.multiply_add(vector, factor, total.get()))

    def score(self, queries: Pointer, size: int, length: Value) -> None:
        heads, offsets = self._heads, range(0, self._width, self._lanes)
        for position in loop(0, length, self._width):
            row = self._cache_row(position)
            keys = self._keys[row] + position % heads.page
            upcoming = self._values[row] + position % heads.page * heads.value_stride
            sums = [[Variable(simd.zeros(self._lanes)) for _ in offsets] for _ in range(size)]
            for index in loop(0, heads.key_size):
                if size < _MOST_QUERIES or heads.group >= _MOST_QUERIES:  # decoding, when the cache is cold
                    simd.prefetch(upcoming + index * self._width, 0, 2 * self._width)
                factors = [queries[query * heads.key_size + index] for query in range(size)]
                self._add_products(sums, factors, keys + index * heads.page)
            for query, totals in enumerate(sums):
                for offset, total in zip(offsets, totals, strict=True):
                    self._at(query, position)[offset] = total.get()

    def soften(self, query: int, result: Pointer, visible: Value, length: Value) -> Value:
        """Turn scores into weights, zero past `visible`. Give the factor by which earlier spans fade."""
        lanes, state = self._lanes, result + self._heads.value_stride
        best, weights = Variable(state[0].broadcast(lanes)), Variable(simd.zeros(lanes))
        for position in loop(0, length, lanes):
            scores = select(
                simd.below(visible - position, lanes), self._at(query, position).load(0, lanes), -np.inf
            )
            self._at(query, position)[0] = scores
            best.set(maximum(best.get(), scores))
        largest = simd.reduce(best.get(), maximum)
        for position in loop(0, length, lanes):
            weight = simd.exp(self._at(query, position).load(0, lanes) - largest)
            self._at(query, position)[0] = weight
            weights.set(weights.get() + weight)
        fade = simd.exp(state[0] - largest)
        state[0], state[1] = largest, simd.multiply_add(state[1], fade, simd.total(weights.get()))
        return fade

    def weigh(self, results: Rows, fades: list[Value], length: Value) -> None:
        heads, lanes = self._heads, self._lanes
        for first, width in in_batches(
            0, heads.value_stride, [self._width, heads.value_stride % self._width]
        ):
            offsets = [first + offset for offset in range(0, width, lanes)]
            sums = [
                [Variable(results[i].load(o, lanes) * fade) for o in offsets] for i, fade in enumerate(fades)
            ]
            for start in loop(0, length, heads.page):
                values = self._values[self._cache_row(start)] + first
                for position in loop(0, minimum(length - start, heads.page)):
                    factors = [self._at(query, start)[position] for query in range(len(fades))]
                    self._add_products(sums, factors, values + position * heads.value_stride)
            for query, totals in enumerate(sums):
                for offset, total in zip(offsets, totals, strict=True):
                    results[query][offset] = total.get()


@kernel("out", "records")
def merge(
    job: Job,
    out: Rows,
    records: Rows,
    width: Value,
    partial: Rows,
    positions: Pointer,
    kv_heads: Value,
    *,
    heads: Heads,
    quantize: bool,
) -> None:
    """One job joins the shares of every head of one row."""
    row = job.index
    shares = minimum(positions[row] // SPAN + 1, SHARES)
    for query_head in loop(0, kv_heads * heads.group):
        head, query = query_head // heads.group, row * heads.group + query_head % heads.group
        results = Rows(partial[head] + query * heads.partial_stride, partial.stride * kv_heads)
        largest = Variable(results[0][heads.value_stride])
        for share in loop(1, shares):
            largest.set(maximum(largest.get(), results[share][heads.value_stride]))
        sums, weights = Variable(simd.zeros(heads.value_size)), Variable(simd.zeros(1))
        for share in loop(0, shares):
            fade = simd.exp(results[share][heads.value_stride] - largest.get())
            sums.set(simd.multiply_add(results[share].load(0, heads.value_size), fade, sums.get()))
            weights.set(simd.multiply_add(results[share][heads.value_stride + 1], fade, weights.get()))
        out[row][query_head * heads.value_size] = sums.get() * (1.0 / weights.get())
    write_row(
        out[row], records[row] if quantize else None, width, lambda column: out[row].load(column, GROUP)
    )
