"""Words that threads share. Each access names its ordering, since Arm keeps no other."""

import numpy as np
from llvmlite import ir

from quantkit.kernels.cpu.compiler.values import (
    Index,
    Pointer,
    Value,
    as_index,
    builder,
    constant,
    intrinsic,
    target,
)


def load(word: Pointer, ordering: str) -> Value:
    return Value(builder().load_atomic(word.raw, ordering, 8, typ=ir.IntType(64)), np.int64)


def store(word: Pointer, value: Index, ordering: str) -> None:
    place = builder().inttoptr(word.address().raw, ir.IntType(64).as_pointer())  # llvmlite wants it typed
    builder().store_atomic(as_index(value).raw, place, ordering, 8)


def add(word: Pointer, amount: Index, ordering: str) -> Value:
    """Give the sum."""
    return Value(builder().atomic_rmw("add", word.raw, as_index(amount).raw, ordering), np.int64) + amount


def swap(word: Pointer, expected: Value, new: Value) -> Value:
    """Give whether it held `expected`. This orders nothing else."""
    outcome = builder().cmpxchg(word.raw, expected.raw, new.raw, "monotonic", "monotonic")
    return Value(builder().extract_value(outcome, 1), bool)


def pause() -> None:
    """For some tens of cycles. Arm's `yield` takes none."""
    if target().is_x86:
        intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    elif target().is_arm:
        intrinsic("llvm.aarch64.isb", ir.VoidType(), constant(15, np.int32))
