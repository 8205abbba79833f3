"""What an encoder sees: as many blocks as a vector has lanes, one block to a lane.

Blocks are transposed as they are loaded, so `values[i]` is value i of every block. An encoder then reads
like scalar code for one block, with `select` in place of branches, and needs no sum across lanes. No lane
may influence another: that is what makes a block's bytes independent of its neighbours and of the threads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.values import (
    Index,
    Operand,
    Pointer,
    Value,
    as_index,
    concatenate,
    constant,
    maximum,
    minimum,
    select,
    target,
)
from quantkit.reference.types import GGMLType

SCRATCH_BYTES = 1 << 18
LARGEST_HALF = 65504.0
LEAST_IMPORTANCE = 2.0**-24


def splat(number: float, dtype: DTypeLike = np.float32) -> Value:
    return constant(number, dtype).broadcast(target().lanes)


def magnitude(values: Value) -> Value:
    return (values.view(np.int32) & 0x7FFFFFFF).view(np.float32)


def ratio(top: Operand, bottom: Value) -> Value:
    """0 where the divisor is too small to matter, so that empty blocks give no NaN."""
    return select(magnitude(bottom) > 1e-30, (top if isinstance(top, Value) else splat(top)) / bottom, 0.0)


def as_half(values: Value) -> Value:
    """What float32 values become when stored as float16. They saturate."""
    return simd.from_half(simd.to_half(values))


class Column:
    """Vectors in scratch memory. Indices may be traced, and `column + n` starts n vectors later."""

    def __init__(self, start: Pointer) -> None:
        self.start = start

    def __add__(self, index: Index) -> "Column":
        return Column(self.start + index * target().lanes)

    def __getitem__(self, index: Index) -> Value:
        return self.start.load(index * target().lanes, target().lanes)

    def __setitem__(self, index: Index, value: Value) -> None:
        self.start[index * target().lanes] = value


class Blocks:
    values: Column
    """Finite, and clipped to the encoder's `largest`."""
    peak: Value
    """The largest magnitude among each block's values."""
    importance: Column
    """From LEAST_IMPORTANCE to 1, and all 1 if not `weighted`. The encoder may overwrite it, and `values`."""

    def __init__(self, ggml_type: GGMLType, out: Pointer, scratch: Pointer, weighted: bool) -> None:
        self.ggml_type = ggml_type
        self.size = ggml_type.block_size
        self.weighted = weighted
        self.unit = splat(1)
        """What an encoder that rescales the values has divided them by."""
        self._out = out
        self._scratch = scratch
        self._used = 0

    def column(self, count: int, dtype: DTypeLike = np.float32) -> Column:
        """Room for `count` vectors, holding anything at first."""
        start = self._used
        # An odd line more keeps equal indices of long columns out of each other's cache sets.
        self._used += (-(-count * target().lanes * np.dtype(dtype).itemsize // 64) | 1) * 64
        assert self._used <= SCRATCH_BYTES
        return Column((self._scratch + start).view(dtype))

    def load(self, values: Pointer, importance: Pointer, largest: float) -> Value:
        """Give the bits of each block's peak before clipping. As integers, NaN is the largest."""
        self.values, self.importance = self.column(self.size), self.column(self.size)
        peak = Variable(splat(0, np.int32))
        for first in loop(0, self.size, 4):
            # A step reads as many cache lines as it asks for of the next blocks.
            simd.prefetch(
                values + first * target().lanes, 4 * self.size * target().lanes, 16 * target().lanes
            )
            for index, value in enumerate(self._transposed(values + first)):
                peak.set(maximum(peak.get(), magnitude(value).view(np.int32)))
                self.values[first + index] = select(value > -largest, minimum(value, largest), -largest)
            weights = self._transposed(importance + first) if self.weighted else [splat(1)] * 4
            for index, weight in enumerate(weights):
                self.importance[first + index] = weight
        self.peak = minimum(peak.get(), int(np.float32(largest).view(np.int32))).view(np.float32)
        return peak.get()

    def place(self, index: Index) -> Value:
        """Where `values[index]` belongs in the block. Only with feedback is that anywhere else."""
        return as_index(index)

    def restore_order(self) -> None:
        """Move each of `values` to its `place`."""

    def _transposed(self, start: Pointer) -> list[Value]:
        quads = [start.load(lane * self.size, 4) for lane in range(target().lanes)]
        return simd.transpose_quads([concatenate(quads[first::4]) for first in range(4)])

    def _field(self, name: str) -> tuple[Pointer, int]:
        assert self.ggml_type.layout.fields
        dtype, offset, *_ = self.ggml_type.layout.fields[name]
        return self._out + offset, dtype.itemsize

    def write(self, name: str, words: Sequence[Value], first: Index = 0) -> None:
        """Store 32-bit words in a field from word `first` on, four at a time where there are that many.

        A field shorter than a word takes the low bytes.
        """
        start, size = self._field(name)
        start, stride = start + first * 4, self.ggml_type.block_bytes
        whole = len(words) // 4 * 4
        for index in range(0, whole, 4):
            quads = simd.transpose_quads([word.view(np.uint32) for word in words[index : index + 4]])
            for lane in range(target().lanes):
                start[lane * stride + 4 * index] = quads[lane % 4].split(4)[lane // 4].view(np.uint8)
        for index in range(whole, len(words)):
            word, unit = words[index].view(np.uint32), f"u{min(size, 4)}"
            for lane in range(target().lanes):
                (start + (lane * stride + 4 * index)).view(unit)[0] = word.lane(lane).astype(unit)

    def write_half(self, name: str, values: Value) -> None:
        self.write(name, [simd.to_half(values).astype(np.uint32)])

    def write_bits(self, name: str, codes: Column, bits: int, *, run: int = 1, shift: int = 0) -> None:
        """Fill a field with `bits` bits of each int32 code, from bit `shift` up. `run`: see `bit_fields`."""
        size, per_byte = self._field(name)[1], 8 // bits
        step = min(size, 16)
        for byte in loop(0, size, step):
            first = byte // run * (run * per_byte) + byte % run
            words = packed(codes + as_index(first), step, bits, run=min(run, step), stride=run, shift=shift)
            self.write(name, words, byte // 4)


def packed(
    codes: Column, size: int, bits: int, *, run: int = 1, stride: int = 0, shift: int = 0
) -> list[Value]:
    """The inverse of `bit_fields`, for `size` bytes. A byte's codes are `stride` (or `run`) apart."""
    words = [splat(0, np.int32)] * -(-size // 4)
    per_byte = 8 // bits
    for byte in range(size):
        for field in range(per_byte):
            code = codes[byte // run * run * per_byte + byte % run + field * (stride or run)]
            words[byte // 4] |= (code >> shift & (1 << bits) - 1) << byte % 4 * 8 + field * bits
    return words


@dataclass(frozen=True)
class Encoder:
    encode: Callable[[Blocks], None]
    """Writes every field of the blocks."""
    largest: float
    """The magnitude that the type reaches with its largest scale. Values beyond it are clipped."""
    group: int = 0
    """Values that share a scale, if not the whole block."""
    point: int = 1
    """Neighbouring values that are rounded together."""
