"""A cell is one of Arm's registers, holding four sums of a matmul. These are the ways to fill one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable
from quantkit.kernels.cpu.compiler.values import Pointer, Value, builder, constant, intrinsic
from quantkit.kernels.cpu.unpack import Coding

LANES = 4


class Strips:
    """One token by four rows. `sdot` and `fmla` take each word of the token straight from its lane."""

    tokens, rows = 1, 4

    def weights(self, words: Sequence[Value]) -> list[list[Value]]:
        """Four rows' words, as [step][cell]."""
        return [[word] for word in words]

    def inputs(self, quads: Sequence[Value]) -> list[Value]:
        """Four words of each of a cell's tokens, as [step]."""
        return [quads[0].shuffle([lane] * LANES) for lane in range(LANES)]

    def add(self, total: Value, weights: Value, inputs: Value) -> Value:
        if total.dtype == np.float32:
            return simd.multiply_add(weights, inputs, total)
        return _add_bytes("sdot", total, weights, inputs)

    def by_row(self, factors: Value) -> list[Value]:
        """Four rows' factors, as [cell]."""
        return [factors]

    def by_token(self, factors: Sequence[Value]) -> Value:
        return factors[0]


class Squares(Strips):
    """Two tokens by two rows. Each operand of `smmla` has eight bytes of its first, then of its second."""

    tokens, rows = 2, 2

    def weights(self, words: Sequence[Value]) -> list[list[Value]]:
        pairs = zip(words[::2], words[1::2], strict=True)
        return [[a.shuffle([i, i + 4, i + 1, i + 5], b) for i in (0, 2)] for a, b in pairs]

    def inputs(self, quads: Sequence[Value]) -> list[Value]:
        # In this order, one of the two is made in place.
        return [simd.in_turn(quads[0].shuffle([i, i + 1, i + 4, i + 5], quads[1])) for i in (2, 0)][::-1]

    def add(self, total: Value, weights: Value, inputs: Value) -> Value:
        return _add_bytes("smmla", total, inputs, weights)

    def by_row(self, factors: Value) -> list[Value]:
        return [factors.shuffle([i, i + 1] * 2) for i in (0, 2)]

    def by_token(self, factors: Sequence[Value]) -> Value:
        first, second = (hidden(factor.padded(LANES)) for factor in factors)
        return hidden(first.shuffle([0, 4, 1, 5], second)).shuffle([0, 0, 1, 1])


@dataclass
class Sum:
    """The float steps of a cell, which are the same for every shape."""

    total: Variable
    _earlier: Value | None = None

    def add(self, dot: Value, scale: Value | None, x_scale: Value | None) -> None:
        """Plain types have no scales. Of two groups that share `x_scale`, the second brings it."""
        if scale is None:
            self.total.set(self.total.get() + dot)
            return
        floats = dot.astype(np.float32)
        scaled = floats * scale if self._earlier is None else simd.multiply_add(floats, scale, self._earlier)
        self._earlier = scaled if x_scale is None else None
        if x_scale is not None:
            self.add_product(scaled, x_scale)

    def add_product(self, left: Value, right: Value) -> None:
        self.total.set(simd.multiply_add(left, right, self.total.get()))

    def settle(self) -> None:
        """Keep the groups in order. LLVM would load far ahead, and then spill."""
        self.total.set(simd.in_turn(self.total.get()))
        if self._earlier is not None:
            self._earlier = simd.in_turn(self._earlier)


def empty_dot(coding: Coding) -> Value:
    return constant(0, np.float32 if coding.largest is None else np.int32).broadcast(LANES)


def signed(word: Value, zero: int) -> Value:
    if zero == 128:  # this cancels against the step that made such codes unsigned
        return word ^ 0x80808080
    return (word.view(np.uint8) - zero).view(np.uint32) if zero else word


def quads(x_block: Pointer, first: int, coding: Coding) -> Iterator[Value]:
    """A token's words for the group that starts at value `first`, loaded as they are needed."""
    return (x_block.load(first // 4 + word, LANES) for word in range(0, coding.word_count, LANES))


def hidden(value: Value) -> Value:
    """The same address or register. LLVM no longer knows how it was made, so it cannot choose a worse way."""
    signature = ir.FunctionType(value.raw.type, [value.raw.type])
    rules = "=r,0" if value.lanes == 1 else "=w,0"
    return Value(builder().asm(signature, "", rules, [value.raw], side_effect=False), value.dtype)


def barrier() -> None:
    """Nothing that was loaded before is kept for later: loading it again is cheaper than spilling it."""
    builder().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _add_bytes(name: str, total: Value, left: Value, right: Value) -> Value:
    operands = total, left.view(np.int8), right.view(np.int8)
    return Value(intrinsic(f"llvm.aarch64.neon.{name}.v4i32.v16i8", total.raw.type, *operands), np.int32)
