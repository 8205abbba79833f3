"""What a block unpacks to, and the bit operations that get it there. A word is 4 bytes of each row."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from quantkit.kernels.cpu.compiler import permutes
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Value, constant, target
from quantkit.kernels.cpu.unpack.blocks import Block

EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class Group:
    """Consecutive weights of each row, equal to `scale * (code - zero) + offset`."""

    words: Iterable[Value]
    """Four unsigned codes each, in order. For a plain type, one float32 weight each, with no scale."""
    scale: Value | None = None
    offset: Value | None = None
    unit: Value | None = None
    step: Value | None = None
    """See `stepped`."""


@dataclass(frozen=True)
class Coding:
    unpack: Callable[[Block], Iterator[Group]]
    largest: int | None
    """The largest code, which says how many products fit in 16 bits. None for plain types."""
    zero: int = 0
    """The code that stands for 0. It must be 128 if `largest` is above that."""
    size: int = GROUP
    has_offset: bool = False
    is_bf16: bool = False
    is_stepped: bool = False
    """Its groups come from `stepped`."""
    fits_byte: bool = False
    """Minus `step * (code - zero)` is always an int8."""

    @property
    def in_pairs(self) -> bool:
        """Then each word is two bf16 weights, and activations are rounded to match."""
        return self.is_bf16 and target().has_bf16

    @property
    def word_count(self) -> int:
        return self.size // (2 if self.in_pairs else 1 if self.largest is None else 4)


def byte_fields(word: Value, shift: int, bits: int, to: int = 0) -> Value:
    """From each byte take `bits` bits starting at bit `shift`, and move them to bit `to`."""
    if target().is_arm:  # which can shift bytes, so that a field at the top needs no mask
        octets = word.view(np.uint8)
        moved = octets >> shift - to if shift >= to else octets << to - shift
        return (moved & (1 << bits) - 1 << to).view(word.dtype)
    moved = word >> shift - to if shift >= to else word << to - shift
    return moved & ((1 << bits) - 1 << to) * EACH_BYTE


def nibbles(words: list[Value]) -> list[Value]:
    """The low nibbles of all the words, then the high ones."""
    return [byte_fields(word, shift, 4) for shift in (0, 4) for word in words]


def bit_field(word: Value, shift: int, bits: int) -> Value:
    return word >> shift & (1 << bits) - 1


def as_float(small: Value) -> Value:
    return small.view(np.int32).astype(np.float32)  # AVX2 converts only signed integers


def stepped(words: Iterable[Value], unit: Value, step: Value, offset: Value | None = None) -> Group:
    """A group whose scale is a unit that its whole block shares, times an integer that fits in a byte."""
    return Group(words, unit * as_float(step), offset, unit, step.view(np.int32))


def four_bits(word: Value, index: int) -> Value:
    """Spread nibble `index` into a condition on the four bytes of a word."""
    if target().has_vbmi:
        return permutes.bits_at(word, range(4 * index, 4 * index + 4))
    octets = word.view(np.uint8)
    copies = octets.shuffle([lane - lane % 4 + index // 2 for lane in range(octets.lanes)])
    bits = constant([1 << lane % 4 + index % 2 * 4 for lane in range(octets.lanes)], np.uint8)
    return (copies & bits).differs(0)


def spread(word: Value, shift: int, bits: int) -> Value:
    """Give each byte one of four fields that lie side by side from bit `shift` on."""
    if target().has_vbmi:
        return byte_fields(permutes.bytes_at(word, range(shift, shift + 4 * bits, bits)), 0, bits)
    pairs = bit_field(word, shift, 2 * bits) | bit_field(word, shift + 2 * bits, 2 * bits) << 16
    if bits <= 4:
        return byte_fields(pairs | pairs << 8 - bits, 0, bits)
    first = ((1 << bits) - 1) * 0x00010001
    return pairs & first | pairs << 8 - bits & first << 8
