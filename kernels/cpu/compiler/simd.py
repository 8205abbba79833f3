"""Vector primitives. Choices of instruction set are here or in `dot.py`, beside a portable form."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from quantkit.kernels.cpu.compiler.values import (
    Index,
    Operand,
    Pointer,
    Value,
    builder,
    concatenate,
    constant,
    intrinsic,
    ir_type,
    matched,
    maximum,
    minimum,
    select,
    table,
    target,
)

CACHE_LINE = 64
_HALF_MAX = 65504.0
_NO_SUBNORMALS = 0x8040  # MXCSR's flush-to-zero and denormals-are-zero
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits of a float32


class _Bfloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BF16_VECTOR = ir.VectorType(_Bfloat(), 32)


def _generic(name: str, *operands: Operand) -> Value:
    values = matched(*operands)
    return Value(intrinsic(f"llvm.{name}.{values[0].mangled}", values[0].raw.type, *values), values[0].dtype)


def multiply_add(left: Operand, right: Operand, addend: Operand) -> Value:
    return _generic("fmuladd", left, right, addend)


def to_pairs(floats: Value) -> Value:
    """Round 32 floats to bf16, two to a word. This and `multiply_add_pairs` need `Target.has_bf16`."""
    low, high = floats.split(16)
    raw = intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _BF16_VECTOR, high, low)
    return Value(builder().bitcast(raw, ir_type(np.uint32, 16)), np.uint32)


def multiply_add_pairs(left: Value, right: Value, addend: Value) -> Value:
    pairs = (Value(builder().bitcast(words.raw, _BF16_VECTOR), np.uint16) for words in matched(left, right))
    return Value(intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", addend.raw.type, addend, *pairs), np.float32)


def byte_products(unsigned: Value, signed: Value) -> Value:
    """int16 sums of the products of neighbouring bytes. This and `short_products` need `Target.has_avx2`."""
    name = "llvm.x86.avx512.pmaddubs.w.512" if unsigned.lanes == 64 else "llvm.x86.avx2.pmadd.ub.sw"
    return Value(intrinsic(name, ir_type(np.int16, unsigned.lanes // 2), unsigned, signed), np.int16)


def short_products(shorts: Value, factor: Operand) -> Value:
    """int32 sums of neighbouring int16, times a factor."""
    return Value(
        intrinsic("llvm.x86.avx2.pmadd.wd", ir_type(np.int32, 8), *matched(shorts, factor)), np.int32
    )


def square_root(value: Value) -> Value:
    return _generic("sqrt", value)


def count_ones(value: Value) -> Value:
    return _generic("ctpop", value)


def zeros(lanes: int) -> Value:
    return constant(0, np.float32).broadcast(lanes)


def reduce(values: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Fold a power of two of lanes into a scalar, always in the same order."""
    while values.lanes > 2:
        values = combine(*values.split(values.lanes // 2))
    return combine(values.lane(0), values.lane(1))


def total(values: Value) -> Value:
    return reduce(values, Value.__add__)


def below(limit: Value, lanes: int) -> Value:
    """True in the first `limit` lanes."""
    return constant(range(lanes), np.int32) < limit.astype(np.int32)


def nearest_integers(values: Value) -> Value:
    """Round floats of magnitude under 2**22 to int32, ties to even."""
    return (values + _ROUNDER).view(np.int32) - int(np.float32(_ROUNDER).view(np.int32))


def rounded(values: Value) -> Value:
    """The same integers, as floats."""
    if target().has_avx2 or target().is_arm:
        return _generic("roundeven", values)
    return values + _ROUNDER - _ROUNDER


def truncated(values: Value) -> Value:
    """Round toward zero to int32. The caller must rule out NaN and whatever does not fit."""
    return Value(builder().fptosi(values.raw, ir_type(np.int32, values.lanes)), np.int32)


def exp(values: Value) -> Value:
    """Good to 2 units in the last place. Results under e**-64 are 0, which keeps slow subnormals away."""
    clamped = minimum(maximum(values, -64.0), 88.0)
    exponent = nearest_integers(clamped * math.log2(math.e))
    whole = exponent.astype(np.float32)
    ln2_head = 0.693359375  # few enough bits that its product with the exponent is exact
    rest = multiply_add(whole, ln2_head - math.log(2), multiply_add(whole, -ln2_head, clamped))
    series = constant(1 / math.factorial(7), np.float32)
    for power in reversed(range(7)):
        series = multiply_add(series, rest, 1 / math.factorial(power))
    return select(values < -64.0, 0.0, series * ((exponent + 127) << 23).view(np.float32))


@contextmanager
def flushing_subnormals() -> Iterator[None]:
    """Many x86 CPUs take a hundred cycles over each, and Arm none. For arithmetic from loads to stores."""
    if not target().is_x86:
        yield
        return
    saved = in_memory(constant(0, np.int32))
    intrinsic("llvm.x86.sse.stmxcsr", ir.VoidType(), saved)
    intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), in_memory(saved[0] | _NO_SUBNORMALS))
    in_memory(saved[0])  # no load or store crosses this
    yield
    intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), in_memory(saved[0]))


def _converts_halves() -> bool:
    return target().is_arm or "f16c" in target().features


def from_half(bits: Value) -> Value:
    """float16, held as uint16, to float32."""
    if _converts_halves():
        return bits.view(np.float16).astype(np.float32)
    wide = bits.astype(np.uint32)
    shifted = (wide & 0x7FFF) << 13
    normal = shifted + (112 << 23)
    subnormal = ((normal + (1 << 23)).view(np.float32) - 2.0**-14).view(np.uint32)
    finite = select(shifted < 1 << 23, subnormal, normal)
    magnitude = select(shifted >= 31 << 23, shifted | 0x7F800000, finite)
    return (magnitude | (wide & 0x8000) << 16).view(np.float32)


def to_half(values: Value) -> Value:
    """float32 to the nearest finite float16, held as uint16. NaN stays NaN."""
    values = minimum(maximum(values, -_HALF_MAX), _HALF_MAX)
    if _converts_halves():
        return values.astype(np.float16).view(np.uint16)
    bits = values.view(np.uint32)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    subnormal = (magnitude.view(np.float32) + 0.5).view(np.uint32) - (126 << 23)
    half = select(magnitude > 0x7F800000, 0x7E00, select(magnitude < 113 << 23, subnormal, normal))
    return (half | bits >> 16 & 0x8000).astype(np.uint16)


def look_up(entries: Sequence[int] | NDArray[Any], words: Value) -> Value:
    """Replace each byte of uint32 words, which must be under 16, with that entry of a table of bytes."""
    indices, levels = words.view(np.uint8), np.resize(np.array(entries, np.uint8), 16)
    if target().has_avx2:
        name = "llvm.x86.avx512.pshuf.b.512" if indices.lanes == 64 else "llvm.x86.avx2.pshuf.b"
        repeated = constant(np.resize(levels, indices.lanes), np.uint8)
        return Value(intrinsic(name, indices.raw.type, repeated, indices), np.uint8).view(np.uint32)
    if target().is_arm:
        flip = int(levels.max()) & 0x80  # `sdot` wants such codes signed, and the two flips cancel
        name, one = "llvm.aarch64.neon.tbl1.v16i8", constant(levels ^ flip, np.uint8)
        parts = [Value(intrinsic(name, part.raw.type, one, part), np.uint8) for part in indices.split(16)]
        return concatenate(parts).view(np.uint32) ^ flip * 0x01010101
    choices = [constant(level, np.uint8) for level in levels.tolist()]
    for bit in (1, 2, 4, 8):
        is_set = (indices & bit).differs(0)
        choices = [select(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0].view(np.uint32)


def shuffle_bytes(entries: Value, indices: Value, used: Sequence[int]) -> Value:
    """Pick from 16 bytes that are known only at run time. `used` lists the values that indices can have."""
    if not (target().has_avx2 or target().is_arm):
        found = constant(0, np.uint8).broadcast(indices.lanes)
        for index in used:
            found |= select(indices.equals(index), entries.lane(index), 0)
        return found
    width = 16 if target().is_arm else min(indices.lanes, 4 * target().lanes)
    x86 = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}
    name = "llvm.aarch64.neon.tbl1.v16i8" if target().is_arm else f"llvm.x86.{x86[width]}"
    repeated = entries.shuffle([lane % 16 for lane in range(width)])
    return concatenate(
        [Value(intrinsic(name, part.raw.type, repeated, part), np.uint8) for part in indices.split(width)]
    )


def saturating_add(left: Value, right: Value) -> Value:
    """For unsigned lanes, as is `least`."""
    return _generic("uadd.sat", left, right)


def least(values: Value) -> Value:
    name = f"llvm.vector.reduce.umin.{values.mangled}"
    return Value(intrinsic(name, values.raw.type.element, values), values.dtype)


def first_true(conditions: Value) -> Value:
    """The number of the first true lane, of 8 to 64. There must be one."""
    bits = Value(builder().bitcast(conditions.raw, ir.IntType(conditions.lanes)), f"u{conditions.lanes // 8}")
    count = builder().cttz(bits.raw, ir.Constant(ir.IntType(1), 1))
    return Value(count, bits.dtype).astype(np.int64)


def gather(entries: Pointer, indices: Value) -> Value:
    """Load one 32-bit entry for each lane."""
    lanes, signed = indices.lanes, indices.view(np.int32)
    if target().has_avx2:
        every: Value = constant(-1, np.int32).broadcast(lanes)
        blank = constant(0, np.int32).broadcast(lanes)
        if lanes == 16:
            name, every, size = "avx512.mask.gather.dpi.512", every < 0, constant(4, np.int32)
        else:
            name, size = "avx2.gather.d.d.256", constant(4, np.int8)
        raw = intrinsic(f"llvm.x86.{name}", blank.raw.type, blank, entries, signed, every, size)
        return Value(raw, np.int32).view(entries.dtype)
    return Value.from_lanes([entries[indices.lane(lane)] for lane in range(lanes)])


def in_memory(value: Value) -> Pointer:
    """A copy on the stack. Loading its lanes is cheaper than extracting them, as LLVM would."""
    with builder().goto_entry_block():
        slot = builder().alloca(value.raw.type)
    builder().store(value.raw, slot)
    start = builder().bitcast(slot, ir.PointerType())
    builder().asm(ir.FunctionType(ir.VoidType(), [start.type]), "", "r,~{memory}", [start], side_effect=True)
    return Pointer(start, value.dtype)


def pick(entries: NDArray[Any], indices: Value) -> Value:
    """Like `gather`, from 16 constant entries, which fit in registers."""
    signed = indices.view(np.int32)
    if not target().has_avx2:
        return gather(table(entries), signed)
    name = "llvm.x86.avx512.permvar.si.512" if indices.lanes == 16 else "llvm.x86.avx2.permd"
    parts = [constant(part, np.int32) for part in entries.view(np.int32).reshape(-1, indices.lanes)]
    picked = [Value(intrinsic(name, signed.raw.type, part, signed), np.int32) for part in parts]
    return (picked[0] if len(picked) == 1 else select(signed < 8, *picked)).view(entries.dtype)


def transpose_quads(vectors: Sequence[Value]) -> list[Value]:
    """Transpose the 4 x 4 words at each 128-bit position of four vectors, which is cheap on every CPU."""

    def mix(first: Value, second: Value, picks: tuple[int, ...]) -> Value:
        lanes = first.lanes
        order = [quad + pick % 4 + pick // 4 * lanes for quad in range(0, lanes, 4) for pick in picks]
        return first.shuffle(order, second)

    a, b, c, d = vectors
    pairs = [(mix(a, b, picks), mix(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(*pair, picks) for pair in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def prefetch(pointer: Pointer, byte_offset: Index, size: int = 1, *, level: int = 1) -> None:
    """Ask for `size` bytes in that level of the cache. It is harmless past the end of an array."""
    read, keep, data = (constant(number, np.int32) for number in (0, 4 - level, 1))
    start = pointer.view(np.uint8) + byte_offset
    for line in range(0, size, CACHE_LINE):
        intrinsic("llvm.prefetch.p0", ir.VoidType(), start + line, read, keep, data)


def share_of_lines(size: int, part: int, parts: int) -> tuple[int, int]:
    """Where one part of `size` bytes starts and stops, cut at whole cache lines."""
    lines = -(-size // CACHE_LINE)
    return lines * part // parts * CACHE_LINE, lines * (part + 1) // parts * CACHE_LINE


def in_turn(value: Value) -> Value:
    """Finish computing a vector before any later load or prefetch is issued.

    Left alone, LLVM gathers all prefetches of an unrolled block into one burst, which the CPU mostly drops.
    """
    size = value.lanes * value.dtype.itemsize
    if target().is_arm and size > 16:
        return concatenate([in_turn(half) for half in value.split(value.lanes // 2)])
    if not (target().has_avx2 or (target().is_arm and size == 16)):
        return value
    signature = ir.FunctionType(value.raw.type, [value.raw.type])
    rules = f"={'w' if target().is_arm else 'v'},0,~{{memory}}"
    return Value(builder().asm(signature, "", rules, [value.raw], side_effect=True), value.dtype)
