"""The sizes of a matrix's rows and columns, in one pass over its values."""

from functools import reduce
from operator import add

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.values import Pointer, Rows, Value, maximum, target
from quantkit.kernels.cpu.unpack.plain import to_floats
from quantkit.reference.types import GGMLType

COLUMN_STEP = 32


@kernel("sums", "peaks", "by_row")
def add_statistics(
    job: Job,
    sums: Pointer,
    peaks: Pointer,
    by_row: Rows,
    data: Pointer,
    rows: Value,
    columns: Value,
    *,
    stored: GGMLType,
) -> None:
    """One job, for F32, F16 or BF16 values whose rows COLUMN_STEP divides.

    `sums` and `peaks` gather each column's squares: the former in float64, so that it does not matter how a
    matrix is cut. `by_row` [2, rows] is set to the sums of the squares and of the fourth powers.
    """
    lanes, values = target().lanes, data.view(f"u{stored.block_bytes}")
    for row in loop(0, rows):
        totals = Variable(simd.zeros(lanes)), Variable(simd.zeros(lanes))
        for first in loop(0, columns, COLUMN_STEP):
            squares = []
            for column in (first + offset for offset in range(0, COLUMN_STEP, lanes)):
                value = to_floats(values.load(row * columns + column, lanes), stored)
                squares.append(square := value * value)
                sums[column] = sums.load(column, lanes) + square.astype(np.float64)
                peaks[column] = maximum(peaks.load(column, lanes), square)
            for total, terms in zip(totals, (squares, [one * one for one in squares]), strict=True):
                total.set(total.get() + reduce(add, terms))
        for index, total in enumerate(totals):
            by_row[index][row] = simd.total(total.get())
