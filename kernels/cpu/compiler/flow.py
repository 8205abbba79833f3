"""Loops, branches and variables that run natively, where Python's own would be unrolled or decided early."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from quantkit.kernels.cpu.compiler.values import Index, Operand, Pointer, Value, as_index, builder, matched


class Variable:
    """Carries a value across iterations or out of a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Index) -> None:
        first = initial if isinstance(initial, Value) else as_index(initial)
        with builder().goto_entry_block():
            self._slot = builder().alloca(first.raw.type)
        self._first = first
        self.set(first)

    def get(self) -> Value:
        return Value(builder().load(self._slot), self._first.dtype)

    def set(self, value: Operand) -> None:
        builder().store(matched(self._first, value)[1].raw, self._slot)


class Repeat:
    """`with Repeat() as again:` runs its body until `again.only_if(condition)` finds the condition false."""

    def __enter__(self) -> "Repeat":
        self._start, self._end = builder().append_basic_block(), builder().append_basic_block()
        builder().branch(self._start)
        builder().position_at_end(self._start)
        return self

    def only_if(self, condition: Value) -> None:
        rest = builder().append_basic_block()
        builder().cbranch(condition.raw, rest, self._end)
        builder().position_at_end(rest)

    def __exit__(self, *exception: object) -> None:
        builder().branch(self._start)
        builder().position_at_end(self._end)


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """`for index in loop(...)` is a native `range`: Python runs the body once."""
    counter = Variable(as_index(start))
    with Repeat() as again:
        index = counter.get()
        again.only_if(index < stop)
        yield index
        counter.set(index + step)


def in_batches(start: Index, stop: Index, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Cover a range with (first, size) batches, largest first. Python runs the body once for each size."""
    counter = Variable(as_index(start))
    for size in sorted(set(sizes) - {0}, reverse=True):
        with Repeat() as again:
            first = counter.get()
            again.only_if(first + size <= stop)
            yield first, size
            counter.set(first + size)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.raw):
        yield


def call(address: Value, *arguments: Value | Pointer) -> None:
    """Call native code, and ignore its result."""
    signature = ir.FunctionType(ir.VoidType(), [argument.raw.type for argument in arguments])
    builder().call(builder().inttoptr(address.raw, signature.as_pointer()), [a.raw for a in arguments])
