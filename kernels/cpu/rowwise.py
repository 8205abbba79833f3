"""Kernels that turn one token's row into another; job i does row i.

Each can also write its result as int8 records, which saves the matmul after it a stage. All write zeros from
the row's width to the end of its last group.
"""

import math
from collections.abc import Callable

import numpy as np

from quantkit.kernels.cpu.activations import write_record
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.memory import GROUP, RECORD_WORDS
from quantkit.kernels.cpu.compiler.values import Operand, Pointer, Rows, Value, select


def _inside(values: Value, column: Value, width: Value) -> Value:
    return select(simd.below(width - column, GROUP), values, 0.0)


def write_row(out: Pointer, records: Pointer | None, width: Value, compute: Callable[[Value], Value]) -> None:
    """`compute` gives the group of values that starts at a column."""
    for column in loop(0, width, GROUP):
        out[column] = _inside(compute(column), column, width)
    if records is not None:  # in a loop of its own, several groups' long reductions overlap
        for column in loop(0, width, GROUP):
            write_record(records + column // GROUP * RECORD_WORDS, out.load(column, GROUP))


def finish_row(out: Pointer, records: Pointer | None, width: Value) -> None:
    """For a row that has been written some other way."""
    write_row(out, records, width, lambda column: out.load(column, GROUP))


@kernel("out", "records")
def copy(job: Job, out: Rows, records: Rows, width: Value, x: Rows, *, quantize: bool) -> None:
    row = job.index
    write_row(out[row], records[row] if quantize else None, width, lambda column: x[row].load(column, GROUP))


@kernel("out", "records")
def pick(
    job: Job, out: Rows, records: Rows, width: Value, x: Rows, numbers: Pointer, *, quantize: bool
) -> None:
    row, source = job.index, x[numbers[job.index]]
    write_row(out[row], records[row] if quantize else None, width, lambda column: source.load(column, GROUP))


@kernel("out", "records")
def add(job: Job, out: Rows, records: Rows, width: Value, left: Rows, right: Rows, *, quantize: bool) -> None:
    row = job.index

    def added(column: Value) -> Value:
        return left[row].load(column, GROUP) + right[row].load(column, GROUP)

    write_row(out[row], records[row] if quantize else None, width, added)


@kernel("out", "records")
def scale(
    job: Job,
    out: Rows,
    records: Rows,
    width: Value,
    x: Rows,
    factor: Value,
    cap: Value,
    *,
    capped: bool,
    quantize: bool,
) -> None:
    row = job.index

    def scaled(column: Value) -> Value:
        values = x[row].load(column, GROUP) * factor
        return cap * (1.0 - 2.0 / (simd.exp(values * (2.0 / cap)) + 1.0)) if capped else values

    write_row(out[row], records[row] if quantize else None, width, scaled)


def _inverse_rms(squares: Value, count: Operand, epsilon: Value) -> Value:
    mean = simd.total(squares) / count
    # An overflowed mean would give a row of zeros; `mean - mean` makes it NaN, which is reported.
    return 1.0 / simd.square_root(mean + epsilon) + (mean - mean)


@kernel("out", "records")
def rms_norm(
    job: Job,
    out: Rows,
    records: Rows,
    width: Value,
    x: Rows,
    weight: Pointer,
    epsilon: Value,
    *,
    quantize: bool,
) -> None:
    row, squares = job.index, Variable(simd.zeros(GROUP))
    for column in loop(0, width, GROUP):
        values = _inside(x[row].load(column, GROUP), column, width)
        squares.set(simd.multiply_add(values, values, squares.get()))
    factor = _inverse_rms(squares.get(), width.astype(np.float32), epsilon)

    def normed(column: Value) -> Value:
        return x[row].load(column, GROUP) * factor * weight.load(column, GROUP)

    write_row(out[row], records[row] if quantize else None, width, normed)


@kernel("out", "records")
def head_norm(
    job: Job,
    out: Rows,
    records: Rows,
    width: Value,
    x: Rows,
    weight: Pointer,
    epsilon: Value,
    *,
    size: int,
    quantize: bool,
) -> None:
    row = job.index
    for column in loop(0, width, size):
        values = x[row].load(column, size)
        squares = (values * values).padded(max(2, 1 << (size - 1).bit_length()))
        out[row][column] = values * _inverse_rms(squares, size, epsilon) * weight.load(0, size)
    finish_row(out[row], records[row] if quantize else None, width)


@kernel("out", "records")
def join(
    job: Job,
    out: Rows,
    records: Rows,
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
        out[row][head * size] = front[row].load(head * front_stride, sizes[0])
        if sizes[1]:
            out[row][head * size + sizes[0]] = back[row].load(head * back_stride, sizes[1])
    finish_row(out[row], records[row] if quantize else None, width)


@kernel("out", "records")
def gated(
    job: Job, out: Rows, records: Rows, width: Value, gate: Rows, up: Rows, *, gelu: bool, quantize: bool
) -> None:
    row = job.index

    def product(column: Value) -> Value:
        values = logits = gate[row].load(column, GROUP)
        if gelu:  # (1 + tanh(y)) / 2 is the sigmoid of 2y
            logits = values * simd.multiply_add(values * values, 0.044715, 1.0) * math.sqrt(8 / math.pi)
        return values / (simd.exp(-logits) + 1.0) * up[row].load(column, GROUP)

    write_row(out[row], records[row] if quantize else None, width, product)
