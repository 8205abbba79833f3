"""The paged KV cache, and the kernel that rotates queries and keys and adds a step's rows to it.

Pages    One row of bytes per (page, KV head), in an array of keys and another of values.
Keys     [size][position], so that a vector holds one value of many positions and scores need no horizontal
         sums.
Values   [position][size, padded to whole vectors]. Latent keys are values too, so they lie this way.
q8_0     A page's int8 codes in that order, then its float16 scales in that order, one for each 32 of a head.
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
from quantkit.kernels.cpu.compiler.values import Index, Pointer, Rows, Value, target
from quantkit.kernels.cpu.shapes import Heads


@dataclass(frozen=True)
class Page:
    start: Pointer
    positions: int
    size: int
    quantized: bool

    @classmethod
    def pair(cls, keys: Pointer, values: Pointer, heads: Heads) -> "tuple[Page, Page]":
        if heads.latent:
            both = cls(keys, heads.page, heads.key_stride, heads.quantized_keys)
            return both, both
        return (
            cls(keys, heads.page, heads.key_size, heads.quantized_keys),
            cls(values, heads.page, heads.value_stride, heads.quantized_values),
        )

    @property
    def _elements(self) -> Pointer:
        return self.start.view(np.int8 if self.quantized else np.uint16)

    @property
    def _scales(self) -> Pointer:
        return (self.start + self.positions * self.size).view(np.uint16)

    def _floats(self, element: Value, scale: Value | None) -> Value:
        stored = self._elements.load(element, target().lanes)
        return simd.from_half(stored) if scale is None else stored.astype(np.int32).astype(np.float32) * scale

    def row(self, position: Value, first: Value, offset: int) -> Value:
        """One position's values from `first + offset` on. `first` is a multiple of the offsets' range."""
        scale = None
        if self.quantized:  # written so that the vectors of a group are seen to share it
            scales = self._scales + position * (self.size // GROUP) + first // GROUP
            scale = simd.from_half(scales[offset // GROUP])
        return self._floats(position * self.size + first + offset, scale)

    def columns(self, first: Value, position: Value) -> Callable[[Value], Value]:
        """Gives one value of a vector of positions. If quantized, it must share its group with `first`."""
        scale = None
        if self.quantized:
            scale = simd.from_half(
                self._scales.load(first // GROUP * self.positions + position, target().lanes)
            )
        return lambda index: self._floats(index * self.positions + position, scale)

    def prefetch(self, element: Value, count: int) -> None:
        simd.prefetch(self._elements + element, 0, count * self._elements.dtype.itemsize)

    def write_row(self, position: Index, floats: Pointer, size: int) -> None:
        elements = self._elements + position * self.size
        if not self.quantized:
            elements[0] = simd.to_half(floats.load(0, size))
            return
        for index in loop(0, size, GROUP):
            codes, scale = to_codes(floats.load(index, GROUP))
            elements[index] = codes.astype(np.int8)
            self._scales[(position * self.size + index) // GROUP] = simd.to_half(scale)

    def write_column(self, position: Value, floats: Pointer, scratch: Pointer) -> None:
        row = Page(scratch, 1, self.size, self.quantized)
        row.write_row(0, floats, self.size)
        for first, count in in_batches(0, self.size, [8, 1]):
            for offset in range(count):
                self._elements[(first + offset) * self.positions + position] = row._elements[first + offset]
        if self.quantized:
            for group in loop(0, self.size // GROUP):
                self._scales[group * self.positions + position] = row._scales[group]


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
        return simd.multiply_add(vector.shuffle(partners), rope_table[row].load(size, size), own)

    for member in loop(part, heads.group, heads.parts):
        query = rotated(q[row] + (head * heads.group + member) * size) * scale
        queries[head][(row * heads.group + member) * heads.key_stride] = query.padded(heads.key_stride)
    if not writes:
        return
    with when(part.equals(0)):
        page, position = cells[row] // heads.page * kv_heads + head, cells[row] % heads.page
        key_page, value_page = Page.pair(keys[page], values[page], heads)
        key = job.scratch.view(np.float32)
        key[0] = rotated(k[row] + head * size)
        if heads.latent:
            key_page.write_row(position, key, size)
        else:
            key_page.write_column(position, key, job.scratch + 4 * heads.key_stride)
            value_page.write_row(position, v[row] + head * heads.value_size, heads.value_size)
