"""Scalars, vectors and pointers that write LLVM IR as Python operates on them.

A kernel is an ordinary Python function, run once. Operators follow NumPy: the dtype decides between signed
and unsigned, scalars broadcast, `astype` converts and `view` reinterprets. Python loops unroll; those of
`flow.py` run natively. Float operations are never reordered, which keeps results reproducible.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike, NDArray

from quantkit.kernels.cpu.compiler.target import Target

Operand: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"

_TRACE: ContextVar[tuple[ir.IRBuilder, Target]] = ContextVar("trace")


@contextmanager
def tracing(into: ir.IRBuilder, for_target: Target) -> Iterator[None]:
    token = _TRACE.set((into, for_target))
    try:
        yield
    finally:
        _TRACE.reset(token)


def builder() -> ir.IRBuilder:
    return _TRACE.get()[0]


def target() -> Target:
    return _TRACE.get()[1]


def ir_type(dtype: DTypeLike, lanes: int = 1) -> ir.Type:
    kind, size = np.dtype(dtype).kind, np.dtype(dtype).itemsize
    if kind == "f":
        element = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[size]()
    else:
        element = ir.IntType(1 if kind == "b" else 8 * size)
    return element if lanes == 1 else ir.VectorType(element, lanes)


class Value:
    def __init__(self, raw: ir.Value, dtype: DTypeLike) -> None:
        self.raw = raw
        self.dtype = np.dtype(dtype)
        self.lanes: int = raw.type.count if isinstance(raw.type, ir.VectorType) else 1

    @classmethod
    def from_lanes(cls, scalars: "Sequence[Value]") -> "Value":
        raw = ir.Constant(ir_type(scalars[0].dtype, len(scalars)), ir.Undefined)
        for lane, scalar in enumerate(scalars):
            raw = builder().insert_element(raw, scalar.raw, _i32(lane))
        return cls(raw, scalars[0].dtype)

    @property
    def mangled(self) -> str:
        """The type, as spelled in the name of an overloaded intrinsic."""
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __bool__(self) -> bool:
        raise TypeError("A traced value is unknown until the kernel runs: use when() or select().")

    def _binary(self, other: Operand, signed: str, unsigned: str = "", floating: str = "") -> "Value":
        left, right = matched(self, other)
        name = {"i": signed, "f": floating}.get(self.dtype.kind, unsigned or signed)
        return Value(getattr(builder(), name)(left.raw, right.raw), self.dtype)

    def __add__(self, other: Operand) -> "Value":
        return self._binary(other, "add", floating="fadd")

    def __sub__(self, other: Operand) -> "Value":
        return self._binary(other, "sub", floating="fsub")

    def __mul__(self, other: Operand) -> "Value":
        return self._binary(other, "mul", floating="fmul")

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary(other, "", floating="fdiv")

    def __floordiv__(self, other: Index) -> "Value":
        """For operands that are not negative, as with `%`."""
        return self._binary(other, "udiv")

    def __mod__(self, other: Index) -> "Value":
        return self._binary(other, "urem")

    def __and__(self, other: Index) -> "Value":
        return self._binary(other, "and_")

    def __or__(self, other: Index) -> "Value":
        return self._binary(other, "or_")

    def __xor__(self, other: Index) -> "Value":
        return self._binary(other, "xor")

    def __lshift__(self, other: Index) -> "Value":
        return self._binary(other, "shl")

    def __rshift__(self, other: Index) -> "Value":
        return self._binary(other, "ashr", "lshr")

    def __radd__(self, other: float) -> "Value":
        return self + other

    def __rmul__(self, other: float) -> "Value":
        return self * other

    def __rsub__(self, other: float) -> "Value":
        return constant(other, self.dtype) - self

    def __rtruediv__(self, other: float) -> "Value":
        return constant(other, self.dtype) / self

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.raw), self.dtype) if self.dtype.kind == "f" else 0 - self

    def _compare(self, operator: str, other: Operand) -> "Value":
        left, right = matched(self, other)
        name = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(self.dtype.kind, "icmp_unsigned")
        return Value(getattr(builder(), name)(operator, left.raw, right.raw), bool)

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("<", other)

    def __le__(self, other: Operand) -> "Value":
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> "Value":
        return self._compare(">=", other)

    def equals(self, other: Operand) -> "Value":
        return self._compare("==", other)

    def differs(self, other: Operand) -> "Value":
        return self._compare("!=", other)

    def astype(self, dtype: DTypeLike) -> "Value":
        """Convert each lane. Floats do not convert to integers: that is undefined for NaN."""
        old, new = self.dtype, np.dtype(dtype)
        wider = new.itemsize > old.itemsize
        if new.kind == "f":
            name = {"i": "sitofp", "u": "uitofp", "f": "fpext" if wider else "fptrunc"}[old.kind]
        else:
            name = {"i": "sext", "u": "zext"}[old.kind] if wider else "trunc"
        return Value(getattr(builder(), name)(self.raw, ir_type(new, self.lanes)), new)

    def view(self, dtype: DTypeLike) -> "Value":
        lanes = self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize
        return Value(builder().bitcast(self.raw, ir_type(dtype, lanes)), dtype)

    def broadcast(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        empty = ir.Constant(ir_type(self.dtype, lanes), ir.Undefined)
        return Value(builder().insert_element(empty, self.raw, _i32(0)), self.dtype).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Pick lanes; those of `other` are numbered after this value's."""
        order = ir.Constant(ir_type(np.int32, len(lanes)), [_i32(lane) for lane in lanes])
        return Value(
            builder().shuffle_vector(self.raw, (self if other is None else other).raw, order), self.dtype
        )

    def lane(self, index: int) -> "Value":
        return Value(builder().extract_element(self.raw, _i32(index)), self.dtype)

    def padded(self, lanes: int) -> "Value":
        """With zeros after the last lane."""
        if self.lanes == 1:
            return Value.from_lanes([self, *[constant(0, self.dtype)] * (lanes - 1)]) if lanes > 1 else self
        zeros = constant(0, self.dtype).broadcast(self.lanes)
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], zeros)

    def split(self, lanes: int) -> "list[Value]":
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]


class Pointer:
    """Indices count elements, in 64 bits. Nothing needs to be aligned."""

    def __init__(self, raw: ir.Value, dtype: DTypeLike) -> None:
        self.raw = raw
        self.dtype = np.dtype(dtype)

    @classmethod
    def at(cls, address: Value, dtype: DTypeLike) -> "Pointer":
        return cls(builder().inttoptr(address.raw, ir.PointerType()), dtype)

    def address(self) -> Value:
        return Value(builder().ptrtoint(self.raw, ir.IntType(64)), np.int64)

    def __add__(self, index: Index) -> "Pointer":
        offset = as_index(index).raw
        return Pointer(builder().gep(self.raw, [offset], source_etype=ir_type(self.dtype)), self.dtype)

    def view(self, dtype: DTypeLike) -> "Pointer":
        return Pointer(self.raw, dtype)

    def load(self, index: Index, lanes: int) -> Value:
        return Value(builder().load((self + index).raw, typ=ir_type(self.dtype, lanes), align=1), self.dtype)

    def __getitem__(self, index: Index) -> Value:
        return self.load(index, 1)

    def __setitem__(self, index: Index, value: Operand) -> None:
        """Store a scalar, or all of a vector's lanes from `index` on."""
        stored = value if isinstance(value, Value) else constant(value, self.dtype)
        assert stored.dtype == self.dtype, (stored.dtype, self.dtype)
        builder().store(stored.raw, (self + index).raw, align=1)


class Rows:
    """A two-dimensional array: `rows[i]` points at row i."""

    def __init__(self, start: Pointer, stride: Value) -> None:
        self.start = start
        self.stride = stride

    def __getitem__(self, row: Index) -> Pointer:
        return self.start + self.stride * row

    def starting_at(self, row: Index, column: Index) -> "Rows":
        return Rows(self[row] + column, self.stride)

    def where(self, condition: Value, otherwise: "Rows") -> "Rows":
        start = builder().select(condition.raw, self.start.raw, otherwise.start.raw)
        return Rows(Pointer(start, self.start.dtype), select(condition, self.stride, otherwise.stride))


def _i32(number: int) -> ir.Constant:
    return ir.Constant(ir.IntType(32), number)


def constant(numbers: float | Sequence[float] | NDArray[Any], dtype: DTypeLike) -> Value:
    """A scalar, or a vector with one lane for each number."""
    array = np.array(numbers, dtype)
    return Value(ir.Constant(ir_type(dtype, array.size), array.tolist()), dtype)


def table(numbers: NDArray[Any]) -> Pointer:
    """Place an array among the kernel's constants."""
    module, content = builder().module, bytearray(numbers.tobytes())
    name = f"table{hash(bytes(content)) & 0xFFFFFFFFFFFF}"
    if name not in module.globals:
        kind = ir.ArrayType(ir.IntType(8), len(content))
        variable = ir.GlobalVariable(module, kind, name)
        variable.initializer = ir.Constant(kind, content)
        variable.global_constant, variable.linkage, variable.align = True, "private", 64
    return Pointer(builder().bitcast(module.globals[name], ir.PointerType()), numbers.dtype)


def as_index(index: Index) -> Value:
    return index.astype(np.int64) if isinstance(index, Value) else constant(index, np.int64)


def matched(*operands: Operand) -> list[Value]:
    """Give numbers the dtype of the values among them, and broadcast scalars to their lanes."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    dtype, lanes = values[0].dtype, max(value.lanes for value in values)
    assert all(v.dtype == dtype and v.lanes in (1, lanes) for v in values), [v.mangled for v in values]
    return [(o if isinstance(o, Value) else constant(o, dtype)).broadcast(lanes) for o in operands]


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    first, second = matched(if_true, if_false)
    lanes = max(condition.lanes, first.lanes)
    return Value(
        builder().select(condition.raw, first.broadcast(lanes).raw, second.broadcast(lanes).raw), first.dtype
    )


def minimum(value: Value, limit: Operand) -> Value:
    """NaN in `value` stays NaN, here and in `maximum`."""
    return select(value > limit, limit, value)


def maximum(value: Value, limit: Operand) -> Value:
    return select(value < limit, limit, value)


def concatenate(parts: Sequence[Value]) -> Value:
    """Join a power of two of equal vectors."""
    if len(parts) == 1:
        return parts[0]
    first, second = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


def intrinsic(name: str, returns: ir.Type, *arguments: Value | Pointer) -> ir.Value:
    module = builder().module
    if name not in module.globals:
        # llvmlite keeps what a table or a stack slot points at, and would refuse any other pointer later.
        kinds = [ir.PointerType() if isinstance(a, Pointer) else a.raw.type for a in arguments]
        ir.Function(module, ir.FunctionType(returns, kinds), name)
    return builder().call(module.globals[name], [argument.raw for argument in arguments])
