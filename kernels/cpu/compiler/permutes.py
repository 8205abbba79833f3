"""The byte and bit permutes of AVX-512 VBMI and BITALG, on uint32 words. Callers check `Target.has_vbmi`."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from quantkit.kernels.cpu.compiler.values import (
    Pointer,
    Value,
    builder,
    constant,
    intrinsic,
    ir_type,
    select,
    table,
)

_BYTES = 64


def _bit_numbers(starts: Sequence[int]) -> Value:
    """The instructions count through 64 bits, which are the words of two rows."""
    return constant(np.resize([*starts, *(start + 32 for start in starts)], _BYTES), np.uint8)


def bytes_at(word: Value, starts: Sequence[int]) -> Value:
    """Byte i gets the 8 bits from bit `starts[i]` on. Those past the word's end mean nothing."""
    numbers = _bit_numbers(starts)
    raw = intrinsic("llvm.x86.avx512.pmultishift.qb.512", numbers.raw.type, numbers, word.view(np.uint8))
    return Value(raw, np.uint8).view(np.uint32)


def bits_at(word: Value, places: Sequence[int]) -> Value:
    """A condition on byte i: that bit `places[i]` is set."""
    name = "llvm.x86.avx512.vpshufbitqmb.512"
    return Value(intrinsic(name, ir_type(bool, _BYTES), word.view(np.uint8), _bit_numbers(places)), bool)


def by_low_bits(entries: NDArray[np.uint8], word: Value) -> Value:
    """Each byte picks an entry by its low bits, with no need to mask them. There are 2, 4, ... or 64."""
    repeated = constant(np.resize(entries, _BYTES), np.uint8)
    raw = intrinsic("llvm.x86.avx512.permvar.qi.512", repeated.raw.type, repeated, word.view(np.uint8))
    return Value(raw, np.uint8).view(np.uint32)


def from_tables(
    tables: NDArray[np.uint8], indices: Sequence[tuple[Value, Value | None]]
) -> list[list[Value]]:
    """For each (lows, highs), and each row of `tables`, each byte's entry number `low + 256 * high`.

    One instruction searches 128 entries, and overwrites the indices that lie among them. Loading the entries
    takes longer than that, so several words of indices share the loads.
    """
    pieces = [lows >> 7 & 0x01010101 | (0 if highs is None else highs << 1) for lows, highs in indices]
    found = [[lows.view(np.uint8)] * len(tables) for lows, _ in indices]
    start = _in_place(table(tables))
    for piece in range(tables.shape[1] // (2 * _BYTES)):
        for row in range(len(tables)):
            first, second = (
                start.load(row * tables.shape[1] + (2 * piece + i) * _BYTES, _BYTES) for i in (0, 1)
            )
            for numbers, own in zip(pieces, found, strict=True):
                raw = intrinsic("llvm.x86.avx512.vpermi2var.qi.512", first.raw.type, first, own[row], second)
                own[row] = select(numbers.view(np.uint8).equals(piece), Value(raw, np.uint8), own[row])
    return [[entries.view(np.uint32) for entries in own] for own in found]


def _in_place(entries: Pointer) -> Pointer:
    """Hides that they are constants, which LLVM would load ahead of the loop and then spill."""
    signature = ir.FunctionType(entries.raw.type, [entries.raw.type])
    return Pointer(builder().asm(signature, "", "=r,0", [entries.raw], side_effect=True), entries.dtype)
