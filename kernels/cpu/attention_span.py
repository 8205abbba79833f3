"""The inner loops of `attention.py`: scores, softmax and weighted values over one span of positions."""

from typing import NamedTuple

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, in_batches, loop, when
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import (
    Index,
    Pointer,
    Rows,
    Value,
    maximum,
    minimum,
    select,
    target,
)
from quantkit.kernels.cpu.kv_cache import NIBBLE_UNIT, Page
from quantkit.kernels.cpu.shapes import SPAN, Heads

MOST_QUERIES = 6


class Ahead(NamedTuple):
    """The span that this thread takes next, in a sequence with these pages."""

    pages: Pointer
    start: Value
    last_position: Value


class Span:
    """The steps that fold one span into the running softmax of a few queries, through scores in scratch."""

    def __init__(
        self,
        heads: Heads,
        keys: Rows,
        values: Rows,
        pages: Pointer,
        ahead: Ahead,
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
        return queries < MOST_QUERIES or self._heads.group >= MOST_QUERIES

    def absorb(self, queries: Pointer, results: Rows, bounds: list[tuple[Value, Value]]) -> None:
        """Each query has its bounds, which count from the start of the span."""
        lowest, end = bounds[0][0], minimum(bounds[-1][1], SPAN)
        begin = lowest // self._heads.page * self._heads.page
        with when(lowest < end):
            score = self._score_nibbles if self._heads.keys.bits == 4 else self._score
            score = self._score_latents if self._heads.latent else score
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
        run = GROUP if heads.keys.is_quantized else heads.key_size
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

    def _score_nibbles(self, queries: Pointer, size: int, begin: Value, end: Value) -> None:
        """Scaling each group's sums, and not its keys, pays for taking the codes apart."""
        heads, offsets = self._heads, range(0, self._width, self._lanes)
        for position in loop(begin, end, self._width):
            (keys, values), within = self._page(position), position % heads.page
            for query in range(size):
                self._at(query, position)[0] = simd.zeros(self._width)
            for first in loop(0, heads.key_size, GROUP):
                sums = self._zeros(size)
                for word in loop(first // 8, (first + GROUP) // 8):
                    if self._is_decoding(size):
                        values.prefetch(within * heads.value_stride + word * 8 * self._width, 8 * self._width)
                    own = queries + word // 2 * 16 + word % 2
                    for nibble in range(8):
                        factors = [own[query * heads.key_stride + 2 * nibble] for query in range(size)]
                        codes = [keys.column_nibbles(word, nibble, within + offset) for offset in offsets]
                        _add_products(sums, factors, codes)
                scales = [keys.scales(first, within + offset) * (1 / NIBBLE_UNIT) for offset in offsets]
                for query, totals in enumerate(sums):
                    for offset, total, scale in zip(offsets, totals, scales, strict=True):
                        scores = self._at(query, position) + offset
                        scores[0] = simd.multiply_add(total.get(), scale, scores.load(0, self._lanes))

    def _score_latents(self, queries: Pointer, size: int, begin: Value, end: Value) -> None:
        """Their rows are so long that a horizontal sum for each score costs little."""
        heads, lanes = self._heads, self._lanes
        run = GROUP if heads.keys.is_quantized else lanes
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
        heads, lanes, size = self._heads, self._lanes, len(fades)
        has_nibbles = heads.values.bits == 4
        unit = NIBBLE_UNIT if has_nibbles else 1.0
        for first, width in in_batches(
            0, heads.value_stride, [self._width, heads.value_stride % self._width]
        ):
            offsets, part = range(0, width, lanes), results.starting_at(0, first)
            sums = [
                [Variable(part[i].load(o, lanes) * fade * unit) for o in offsets]
                for i, fade in enumerate(fades)
            ]
            for start in loop(begin, end, heads.page):
                _, values = self._page(start)
                keys, _ = self._page(start, ahead=True)
                run, read = (GROUP, values.row_nibbles) if has_nibbles else (width, values.row)
                weights = {column: self._at(0, start) for column in range(0, width, run)}
                if has_nibbles:
                    weights = {c: self._scaled(values, first + c, start, size, c // run) for c in weights}
                for position in loop(maximum(lowest - start, 0), minimum(end - start, heads.page)):
                    if self._is_decoding(size) and not heads.latent:
                        keys.prefetch(first * heads.page + position * width, width)
                    for column, own in weights.items():
                        shared = slice(column // lanes, (column + run) // lanes)
                        factors = [(own + position)[query * SPAN] for query in range(size)]
                        vectors = [read(position, first, offset) for offset in offsets[shared]]
                        _add_products([row[shared] for row in sums], factors, vectors)
            for query, totals in enumerate(sums):
                for offset, total in zip(offsets, totals, strict=True):
                    part[query][offset] = total.get() * (1 / unit)

    def _scaled(self, values: Page, first: Value, start: Value, size: int, slot: int) -> Pointer:
        """A page's weights times the scales of one group, so that its codes need none."""
        scaled = self._at(MOST_QUERIES, slot * self._heads.page)  # after the scores
        for position in loop(0, self._heads.page, self._lanes):
            scales = values.scales(first, position)
            for query in range(size):
                scaled[position + query * SPAN] = self._at(query, start).load(position, self._lanes) * scales
        return scaled


def _add_products(sums: list[list[Variable]], factors: list[Value], vectors: list[Value]) -> None:
    for factor, row in zip(factors, sums, strict=True):
        for vector, total in zip(vectors, row, strict=True):
            total.set(simd.multiply_add(vector, factor, total.get()))
