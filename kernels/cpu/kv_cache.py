"""The paged KV cache, and the kernel that rotates queries and keys and adds a step's rows to it.

Pages    One row of bytes per (page, KV head), in an array of keys and another of values.
Keys     [size][position], so that a vector holds one value of many positions and scores need no horizontal
         sums.
Values   [position][size, padded to whole vectors]. Latent keys are values too, so they lie this way.
q8_0     A page's int8 codes in that order, then its float16 scales in that order, one for each 32 of a head.
q4_0     Signed codes in words: of each 16 values, value i is nibble i // 2 of word i % 2. Keys are
         [word][position] and values [position][word]. The scales of both follow, as [group][position].
Queries  One row per KV head, as [step row][query head of the group][size, padded], rotated and scaled.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantkit.kernels.cpu.activations import to_codes
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import in_batches, loop, when
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Index, Pointer, Rows, Value, constant, target
from quantkit.kernels.cpu.kv_rounding import to_nibbles, transformed
from quantkit.kernels.cpu.shapes import Heads
from quantkit.reference.kv_cache import CacheFormat

NIBBLE_UNIT = 2.0**28
"""A code of q4_0 is read from the top of its word, so it comes out that many times too large."""


@dataclass(frozen=True)
class Page:
    start: Pointer
    positions: int
    size: int
    format: CacheFormat

    @classmethod
    def pair(cls, keys: Pointer, values: Pointer, heads: Heads) -> "tuple[Page, Page]":
        if heads.latent:
            both = cls(keys, heads.page, heads.key_stride, heads.keys)
            return both, both
        return (
            cls(keys, heads.page, heads.key_size, heads.keys),
            cls(values, heads.page, heads.value_stride, heads.values),
        )

    @property
    def _elements(self) -> Pointer:
        return self.start.view({16: np.uint16, 8: np.int8, 4: np.int32}[self.format.bits])

    @property
    def _scales(self) -> Pointer:
        return (self.start + self.positions * self.size * self.format.bits // 8).view(np.uint16)

    def _row_scale(self, position: Index, group: Value) -> Pointer:
        if self.format.bits == 4:
            return self._scales + group * self.positions + position
        return self._scales + position * (self.size // GROUP) + group

    def _floats(self, element: Value, scale: Value | None) -> Value:
        stored = self._elements.load(element, target().lanes)
        return simd.from_half(stored) if scale is None else stored.astype(np.int32).astype(np.float32) * scale

    def scales(self, first: Value, position: Value) -> Value:
        """For a vector of positions, those of the group of value `first`. The rows of q8_0 have none such."""
        return simd.from_half(self._scales.load(first // GROUP * self.positions + position, target().lanes))

    def row(self, position: Value, first: Value, offset: int) -> Value:
        """One position's values from `first + offset` on. `first` is a multiple of the offsets' range."""
        scale = None
        if self.format.is_quantized:  # written so that the vectors of a group are seen to share it
            scale = simd.from_half(self._row_scale(position, first // GROUP + offset // GROUP)[0])
            if self.format.bits == 4:
                return self.row_nibbles(position, first, offset) * (scale * (1 / NIBBLE_UNIT))
        return self._floats(position * self.size + first + offset, scale)

    def row_nibbles(self, position: Value, first: Value, offset: int) -> Value:
        """The codes of `row`, in NIBBLE_UNIT."""
        lanes = range(offset % 16, offset % 16 + target().lanes)
        both = self.start.view(np.int64)[position * (self.size // 16) + first // 16 + offset // 16]
        words = both.broadcast(len(lanes) // 2).view(np.int32)
        return _top_nibbles(words << constant([28 - lane // 2 * 4 for lane in lanes], np.int32))

    def columns(self, first: Value, position: Value) -> Callable[[Value], Value]:
        """Gives one value of a vector of positions. If quantized, it must share its group with `first`."""
        scale = self.scales(first, position) if self.format.is_quantized else None
        return lambda index: self._floats(index * self.positions + position, scale)

    def column_nibbles(self, word: Value, nibble: int, position: Value) -> Value:
        """For a vector of positions, in NIBBLE_UNIT."""
        words = self._elements.load(word * self.positions + position, target().lanes)
        return _top_nibbles(words << 28 - 4 * nibble)

    def prefetch(self, value: Value, count: int) -> None:
        bits = self.format.bits
        simd.prefetch(self.start, value // 2 if bits == 4 else value * (bits // 8), count * bits // 8)

    def write_row(self, position: Index, floats: Pointer, size: int) -> None:
        row = (self.start + position * (self.size * self.format.bits // 8)).view(self._elements.dtype)
        if not self.format.is_quantized:
            row[0] = simd.to_half(floats.load(0, size))
            return
        for index in loop(0, size, GROUP):
            if self.format.bits == 4:
                row[index // 8], scale = to_nibbles(floats.load(index, GROUP), self.format.peaks)
            else:
                codes, scale = to_codes(floats.load(index, GROUP))
                row[index] = codes.astype(np.int8)
            self._row_scale(position, index // GROUP)[0] = simd.to_half(scale)

    def write_column(self, position: Value, floats: Pointer, scratch: Pointer) -> None:
        row = Page(scratch, 1, self.size, self.format)
        row.write_row(0, floats, self.size)
        for first, count in in_batches(0, self.size // 8 if self.format.bits == 4 else self.size, [8, 1]):
            for offset in range(count):
                self._elements[(first + offset) * self.positions + position] = row._elements[first + offset]
        if self.format.is_quantized:
            for group in loop(0, self.size // GROUP):
                self._scales[group * self.positions + position] = row._scales[group]


def _top_nibbles(words: Value) -> Value:
    return (words & -(1 << 28)).astype(np.float32)


@kernel("queries", "keys", "values")
def store(
    job: Job,
    queries: Rows,
    keys: Rows,
    values: Rows,
    q: Rows,
    k: Rows,
    v: Rows,
    rope_table: Rows,
    cells: Pointer,
    row_count: Pointer,
    kv_heads: Value,
    scale: Value,
    *,
    heads: Heads,
    distance: int,
    writes: bool,
) -> None:
    """One job takes one part of the queries of one KV head of one row, and the first its key and value.

    A row of `rope_table` has each value's factor, then that of its partner, `distance` after or before it.
    Unless it `writes`, there are only queries.
    """
    part, outer = job.index % heads.parts, job.index // heads.parts
    head, row, size = outer // row_count[0], outer % row_count[0], heads.key_size
    partners = [min(i - distance if i // distance % 2 else i + distance, size - 1) for i in range(size)]

    def rotated(start: Pointer) -> Value:
        vector = start.load(0, size)
        own = vector * rope_table[row].load(0, size)
        turned = simd.multiply_add(vector.shuffle(partners), rope_table[row].load(size, size), own)
        return transformed(turned, heads.keys.block, job.scratch)

    for member in loop(part, heads.group, heads.parts):
        query = rotated(q[row] + (head * heads.group + member) * size) * scale
        queries[head][(row * heads.group + member) * heads.key_stride] = query.padded(heads.key_stride)
    if not writes:
        return
    with when(part.equals(0)):
        page, position = cells[row] // heads.page * kv_heads + head, cells[row] % heads.page
        key_page, value_page = Page.pair(keys[page], values[page], heads)
        floats = job.scratch.view(np.float32)
        floats[0] = rotated(k[row] + head * size)
        if heads.latent:
            key_page.write_row(position, floats, size)
        else:
            key_page.write_column(position, floats, job.scratch + 4 * heads.key_stride)
            value = v[row].load(head * heads.value_size, heads.value_size)
            floats[0] = transformed(value, heads.values.block, job.scratch)
            value_page.write_row(position, floats, heads.value_size)
