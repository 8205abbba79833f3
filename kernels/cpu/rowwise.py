"""Kernels that turn one token's row into another; job i does row i.

Each can also quantize its result, which saves the matmul after it a stage. All write zeros from the row's
width to the end of its last group.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu import super_blocks
from quantkit.kernels.cpu.activations import write_x_block
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.jit import Argument, Call, Job, Kernel, kernel
from quantkit.kernels.cpu.compiler.memory import GROUP, SUPER_BLOCK, X_BLOCK_WORDS
from quantkit.kernels.cpu.compiler.values import (
    Index,
    Pointer,
    Rows,
    Value,
    as_index,
    constant,
    maximum,
    minimum,
    select,
)
from quantkit.reference.formulas import Formula, evaluate

_ONE_VECTOR = 512  # a head of up to this many values is summed as one
_PRIMITIVES: dict[str, Callable[..., Value]] = {
    "constant": lambda value: constant(value, np.float32),
    "add": Value.__add__,
    "subtract": Value.__sub__,
    "multiply": Value.__mul__,
    "divide": Value.__truediv__,
    "negative": Value.__neg__,
    "exp": simd.exp,
    "sqrt": simd.square_root,
    "minimum": minimum,
    "maximum": maximum,
    "multiply_add": simd.multiply_add,
}


def call(
    kernel: Kernel,
    result: tuple[NDArray[np.float32], NDArray[np.int32] | None],
    width: int,
    *inputs: Argument,
    **constants: object,
) -> Call:
    """Of a kernel like those here. `result` is the floats, and the quantized rows if they are wanted."""
    out, quantized = result
    quantize = quantized is not None
    return kernel(
        out, out if quantized is None else quantized, width, *inputs, quantize=quantize, **constants
    )


def applied(formula: Formula, *operands: Value) -> Value:
    """For other kernels: a formula without a norm, of values that they hold."""
    return evaluate(formula, {read: operands[read.operand] for read in formula.reads}, _PRIMITIVES)


def _inside(values: Value, column: Value, width: Value) -> Value:
    return select(simd.below(width - column, GROUP), values, 0.0)


def write_row(
    out: Pointer, quantized: Pointer | None, width: Value, compute: Callable[[Value], Value]
) -> None:
    """`compute` gives the group of values that starts at a column."""
    for column in loop(0, width, GROUP):
        out[column] = _inside(compute(column), column, width)
    if quantized is not None:  # in a loop of its own, several groups' long reductions overlap
        is_wide = super_blocks.is_used(quantized)
        write, size = (super_blocks.write, SUPER_BLOCK) if is_wide else (write_x_block, GROUP)
        for column in loop(0, width, size):
            write(quantized + column // GROUP * X_BLOCK_WORDS, out.load(column, size))


def finish_row(out: Pointer, quantized: Pointer | None, width: Value) -> None:
    """For a row that has been written some other way."""
    write_row(out, quantized, width, lambda column: out.load(column, GROUP))


@kernel("out", "quantized")
def copy(job: Job, out: Rows, quantized: Rows, width: Value, x: Rows, *, quantize: bool) -> None:
    row = job.index
    write_row(
        out[row], quantized[row] if quantize else None, width, lambda column: x[row].load(column, GROUP)
    )


@kernel("out", "quantized")
def pick(
    job: Job, out: Rows, quantized: Rows, width: Value, x: Rows, numbers: Pointer, *, quantize: bool
) -> None:
    row, source = job.index, x[numbers[job.index]]
    write_row(
        out[row], quantized[row] if quantize else None, width, lambda column: source.load(column, GROUP)
    )


class _Head:
    """A formula over one head of a row. What is the same all along it is loaded or computed once."""

    def __init__(
        self, formula: Formula, operands: Sequence[Any], row: Value, head: Index, size: int, out: Pointer
    ) -> None:
        self._formula, self._out = formula, out
        self._same: dict[Formula, Value] = {}
        self._sources: dict[Formula, Pointer] = {}
        for read in formula.reads:
            if isinstance(operand := operands[read.operand], Value):
                self._same[read] = operand
                continue
            start = operand[row] + read.first + head * (size if read.stride is None else read.stride)
            if read.step:
                self._sources[read] = start
            else:
                self._same[read] = start[0]

    def _part(self, part: Formula, column: Index, lanes: int) -> Value:
        loaded = {read: source.load(column, lanes) for read, source in self._sources.items()}
        return evaluate(part, self._same | loaded, _PRIMITIVES).broadcast(lanes)

    def result(self, column: Index, lanes: int = GROUP) -> Value:
        return self._part(self._formula, column, lanes)

    def settle_norm(self, size: Index) -> None:
        """What is normed waits in `out`, unless it is an operand."""
        if (norm := self._formula.norm) is None:
            return
        x, is_rms = norm.arguments[0], norm.primitive == "inverse_rms"
        if x not in self._sources:
            for column, lanes in _groups(size):
                self._out[column] = self._part(x, column, lanes)
            self._sources[x] = self._out
        mean = _sum(self._sources[x], size, squared=is_rms) / (
            size.astype(np.float32) if isinstance(size, Value) else size
        )
        if not is_rms:
            self._same[norm] = mean
            return
        epsilon = norm.arguments[1]
        # An overflowed mean would give a row of zeros; `mean - mean` makes it NaN, which is reported.
        self._same[norm] = 1.0 / simd.square_root(mean + self._part(epsilon, 0, 1)) + (mean - mean)


def _groups(size: Index) -> Iterator[tuple[Index, int]]:
    """(column, lanes). A whole row, whose size is a Value, has room for its last group; a head has not."""
    rest = 0 if isinstance(size, Value) else size % GROUP
    for column in loop(0, size - rest, GROUP):
        yield column, GROUP
    if rest:
        yield size - rest, rest


def _sum(x: Pointer, size: Index, *, squared: bool) -> Value:
    if isinstance(size, int) and size <= _ONE_VECTOR:
        values = x.load(0, size)
        terms = values * values if squared else values
        return simd.total(terms.padded(max(2, 1 << (size - 1).bit_length())))
    sums = Variable(simd.zeros(GROUP))
    for column in loop(0, size, GROUP):
        values = _inside(x.load(column, GROUP), column, as_index(size))
        sums.set(simd.multiply_add(values, values, sums.get()) if squared else values + sums.get())
    return simd.total(sums.get())


@kernel("out", "quantized")
def elementwise(
    job: Job,
    out: Rows,
    quantized: Rows,
    width: Value,
    *operands: Rows | Value,
    formula: Formula,
    size: int,
    quantize: bool,
) -> None:
    """`size` is that of a head, or 0 for whole rows: one kernel then serves every width."""
    row = job.index
    own_quantized = quantized[row] if quantize else None
    if not size:
        whole = _Head(formula, operands, row, 0, 0, out[row])
        whole.settle_norm(width)
        write_row(out[row], own_quantized, width, whole.result)
        return
    for index in loop(0, width // size):
        target = out[row] + index * size
        head = _Head(formula, operands, row, index, size, target)
        head.settle_norm(size)
        for column, lanes in _groups(size):
            target[column] = head.result(column, lanes)
    finish_row(out[row], own_quantized, width)


@kernel("out", "quantized")
def join(
    job: Job,
    out: Rows,
    quantized: Rows,
    width: Value,
    front: Rows,
    front_stride: Value,
    back: Rows,
    back_stride: Value,
    *,
    sizes: tuple[int, int],
    quantize: bool,
) -> None:
    """Each head is so many values of the front's, then so many of the back's."""
    row, size = job.index, sum(sizes)
    for head in loop(0, width // size):
        _move(out[row] + head * size, front[row] + head * front_stride, sizes[0])
        _move(out[row] + (head * size + sizes[0]), back[row] + head * back_stride, sizes[1])
    finish_row(out[row], quantized[row] if quantize else None, width)


def _move(to: Pointer, source: Pointer, count: int) -> None:
    for column, lanes in _groups(count):
        to[column] = source.load(column, lanes)
