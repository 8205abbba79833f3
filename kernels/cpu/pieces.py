"""Cuts a row whose columns are independent into several jobs, so that one token uses many threads."""

from collections.abc import Callable

from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.memory import GROUP, X_BLOCK_WORDS
from quantkit.kernels.cpu.compiler.values import Rows, Value, maximum, select
from quantkit.kernels.cpu.rowwise import _Head, write_row
from quantkit.reference.formulas import Formula

_COLUMNS = 1024  # about a microsecond: less would not pay for the barrier


def piece_count(width: int) -> int:
    """The last one takes the rest."""
    return max(width // _COLUMNS, 1)


def write_piece(
    job: Job,
    out: Rows,
    quantized: Rows | None,
    width: Value,
    start_row: Callable[[Value], Callable[[Value], Value]],
) -> None:
    """`start_row(row)(column)` gives the group of values that starts there."""
    count = maximum(width // _COLUMNS, 1)
    row, piece = job.index // count, job.index % count
    first, compute = piece * _COLUMNS, start_row(row)
    own_quantized = None if quantized is None else quantized[row] + first // GROUP * X_BLOCK_WORDS
    columns = select(piece + 1 < count, _COLUMNS, width - first)
    write_row(out[row] + first, own_quantized, columns, lambda column: compute(first + column))


@kernel("out", "quantized")
def columnwise(
    job: Job,
    out: Rows,
    quantized: Rows,
    width: Value,
    *operands: Rows | Value,
    formula: Formula,
    quantize: bool,
) -> None:
    """As `rowwise.elementwise`, for a formula that uses no heads."""
    write_piece(
        job,
        out,
        quantized if quantize else None,
        width,
        lambda row: _Head(formula, operands, row, 0, 0, out[row]).result,
    )
