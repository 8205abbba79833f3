"""The weights with which a branch mixes residual streams, in two stages.

project  A job is STREAM_COLUMNS columns of one row: their products with each row of the matrix, and their sum
         of squares. Neighbouring jobs share the columns, so a prompt finds the matrix in cache.
balance  A job is a row. The square that Sinkhorn's method balances is one vector.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.values import Pointer, Rows, Value, maximum, minimum, select, target
from quantkit.kernels.cpu.rowwise import applied
from quantkit.kernels.cpu.sparse_shapes import STREAM_COLUMNS, stream_sums
from quantkit.reference import formulas

_AT_ONCE = 9
_SIGMOID = formulas.sigmoid(formulas.COPY)


@kernel("sums")
def project(
    job: Job, sums: Rows, x: Rows, matrix: Pointer, row_count: Pointer, width: Value, *, streams: int
) -> None:
    part, row, lanes = job.index // row_count[0], job.index % row_count[0], target().lanes
    logits, begin = streams * (streams + 2), part * STREAM_COLUMNS
    for first in range(0, logits + 1, _AT_ONCE):
        totals = {i: Variable(simd.zeros(lanes)) for i in range(first, min(first + _AT_ONCE, logits + 1))}
        for column in loop(begin, minimum(begin + STREAM_COLUMNS, width), lanes):
            values = select(simd.below(width - column, lanes), x[row].load(column, lanes), 0.0)
            for index, total in totals.items():
                other = matrix.load(index * width + column, lanes) if index < logits else values
                total.set(simd.multiply_add(values, other, total.get()))
        for index, total in totals.items():
            sums[row][part * stream_sums(streams) + index] = simd.total(total.get())


@kernel("out")
def balance(
    job: Job,
    out: Rows,
    sums: Rows,
    scale: Pointer,
    base: Pointer,
    width: Value,
    iterations: Value,
    floor: Value,
    epsilon: Value,
    *,
    streams: int,
) -> None:
    n, room, row = streams, stream_sums(streams), job.index
    found = Variable(simd.zeros(room))
    for part in loop(0, (width + (STREAM_COLUMNS - 1)) // STREAM_COLUMNS):
        found.set(found.get() + sums[row].load(part * room, room))
    mean = found.get().lane(n * (n + 2)) / width.astype(np.float32)
    norm = 1.0 / simd.square_root(mean + epsilon) + (mean - mean)  # an overflow stays in sight, as NaN

    def logits(part: int, count: int) -> Value:
        products = found.get().shuffle(range(part * n, part * n + count))
        return simd.multiply_add(products * norm, scale[part], base.load(part * n, count))

    def over(square: Value, axis: int, combine: Callable[[Value, Value], Value]) -> Value:
        lanes = np.arange(n * n).reshape(n, n)
        lines = (np.broadcast_to(lanes.take([index], axis), (n, n)).ravel().tolist() for index in range(n))
        return reduce(combine, map(square.shuffle, lines))

    def normalised(square: Value, axis: int) -> Value:
        return square / (over(square, axis, Value.__add__) + floor)

    out[row][0] = applied(_SIGMOID, logits(0, n)) + floor
    out[row][n] = applied(_SIGMOID, logits(1, n)) * 2.0
    square = logits(2, n * n)
    square = simd.exp(square - over(square, 1, maximum))
    carry = Variable(normalised(square / over(square, 1, Value.__add__) + floor, 0))
    for _ in loop(1, iterations):
        carry.set(normalised(normalised(carry.get(), 1), 0))
    out[row][2 * n] = carry.get()
