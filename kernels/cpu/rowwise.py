"""Kernels that turn one token's row into another; job i does row i.

Each can also write its result as int8 records, which saves the matmul after it a stage. All write zeros from
the row's width to the end of its last group.
"""

from collections.abc import Callable

import numpy as np

from quantkit.kernels.cpu import simd
from quantkit.kernels.cpu.activations import RECORD_WORDS, write_record
from quantkit.kernels.cpu.flow import Variable, loop
from quantkit.kernels.cpu.jit import Job, kernel
from quantkit.kernels.cpu.memory import GROUP
from quantkit.kernels.cpu.values import Pointer, Rows, Value, select


def _inside(values: Value, column: Value, width: Value) -> Value:
    return select(simd.below(width - column, GROUP), values, 0.0)


def write_row(out: Pointer, records: Pointer | None, width: Value, compute: Callable[[Value], Value]) -> None:
    """`compute` gives the group of values that starts at a column."""
    for column in loop(0, width, GROUP):
        out[column] = _inside(compute(column), column, width)
    if records is not None:  # in a loop of its own, several groups' long reductions overlap
        for column in loop(0, width, GROUP):
            write_record(records + column // GROUP * RECORD_WORDS, out.load(column, GROUP))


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
    mean = simd.total(squares.get()) / width.astype(np.float32)
    # An overflowed mean would give a row of zeros; `mean - mean` makes it NaN, which is reported.
    scale = 1.0 / simd.square_root(mean + epsilon) + (mean - mean)

    def normed(column: Value) -> Value:
        return x[row].load(column, GROUP) * scale * weight.load(column, GROUP)

    write_row(out[row], records[row] if quantize else None, width, normed)


@kernel("out", "records")
def swiglu(job: Job, out: Rows, records: Rows, width: Value, gate: Rows, up: Rows, *, quantize: bool) -> None:
    row = job.index

    def gated(column: Value) -> Value:
        values = gate[row].load(column, GROUP)
        return values / (simd.exp(-values) + 1.0) * up[row].load(column, GROUP)

    write_row(out[row], records[row] if quantize else None, width, gated)
