"""Measures the rows and columns of a source's matrices."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.encode.launch import run_jobs
from quantkit.kernels.cpu.encode.statistics import COLUMN_STEP, add_statistics
from quantkit.quantizer.encoders import floats_of
from quantkit.quantizer.source import Piece, Source
from quantkit.reference.types import type_named

Floats = NDArray[np.float32]

_PIECES_PER_TASK = 4
_READ_DIRECTLY = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class Statistics:
    """The first axis of each is the tensor's experts, or 1."""

    column_squares: Floats
    """Summed."""
    column_peaks: Floats
    """The largest square."""
    row_squares: Floats
    row_fourth_powers: Floats


def is_measurable(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and math.prod(shape) > 0 and shape[-1] % COLUMN_STEP == 0


def measure(source: Source, name: str, pool: Executor, rows: slice = slice(None)) -> Statistics:
    """Of those `rows` of each matrix. The result does not depend on the pool's size."""
    *stack, height, columns = source.header.tensors[name].shape
    wanted = range(height)[rows]
    sums = np.zeros((math.prod(stack), columns))
    peaks = np.zeros(sums.shape, np.float32)
    by_row = np.zeros((len(sums), 2, height), np.float32)

    def measured(pieces: list[Piece]) -> tuple[int, NDArray[np.float64], Floats]:
        own = np.zeros(columns), np.zeros(columns, np.float32)
        for piece in pieces:
            matrix, top = divmod(piece.rows.start, height)
            first, stop = max(top, wanted.start), min(top + len(piece.rows), wanted.stop)
            if first < stop:
                _add(*own, by_row[matrix, :, first:stop], piece, slice(first - top, stop - top))
        return matrix, *own

    def task_of(numbered: tuple[int, Piece]) -> tuple[int, int]:
        return numbered[1].rows.start // height, numbered[0] // _PIECES_PER_TASK

    tasks = ([piece for _, piece in task] for _, task in groupby(enumerate(source.pieces(name)), task_of))
    with np.errstate(all="ignore"):
        for matrix, own_sums, own_peaks in pool.map(measured, tasks):
            sums[matrix] += own_sums
            np.maximum(peaks[matrix], own_peaks, out=peaks[matrix])
        squares = sums.astype(np.float32)
    return Statistics(squares, peaks, by_row[:, 0, rows], by_row[:, 1, rows])


def _add(sums: NDArray[np.float64], peaks: Floats, by_row: Floats, piece: Piece, rows: slice) -> None:
    data, stored = piece.read()
    data = np.ascontiguousarray(data[rows])
    if stored.name not in _READ_DIRECTLY:
        data, stored = floats_of(data, stored).view(np.uint8), type_named("F32")
    call = add_statistics(sums, peaks, by_row, data.reshape(-1), len(data), len(sums), stored=stored)
    run_jobs(call, 1, threads=1)
    piece.release()
