"""Rounds a matrix so that its output changes least, as GPTQ does: later columns make up for earlier errors.

With H the second moments of the inputs, a row's error d costs d @ H @ d. Write H = R @ R.T with R upper
triangular. Row i of R's inverse, over its diagonal entry, tells how the later columns best answer a miss in
column i, and R[i, i]**2 is what the miss then still costs.
"""

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.compiler.memory import round_up
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.encode import ENCODERS, launch
from quantkit.quantizer.algebra import ALONE, Workers
from quantkit.quantizer.encoders import Floats, check_range
from quantkit.reference.types import GGMLType

Nesting = tuple[int, int, int]


def nesting_of(ggml_type: GGMLType) -> Nesting:
    """The sizes of the runs of columns that must be rounded one after another, from the smallest."""
    encoder = ENCODERS[ggml_type.name]
    return encoder.point, encoder.group or ggml_type.block_size, ggml_type.block_size


def _busiest_first(energies: Floats, nesting: Nesting) -> NDArray[np.int64]:
    """The earlier a column is rounded, the more others are left to make up for it."""
    order = np.arange(len(energies), dtype=np.int64)
    for inner, outer in zip(nesting, [*nesting[1:], len(energies)], strict=True):
        runs = order.reshape(-1, outer // inner, inner)
        ranking = np.argsort(-energies[runs].sum(axis=2), kind="stable")
        order = np.take_along_axis(runs, ranking[..., None], axis=1).reshape(-1)
    return order


class Rounder:
    """Serves every matrix with these inputs, in every type of this nesting. Threads may share it."""

    def __init__(self, hessian: Floats, nesting: Nesting, workers: Workers = ALONE) -> None:
        self._order = _busiest_first(np.diagonal(hessian), nesting)
        self._spread = hessian.take(self._order, axis=0).take(self._order, axis=1)
        workers.invert_root(self._spread)
        self._stiffness = 1 / np.diagonal(self._spread)
        self._spread *= self._stiffness[:, None]

    def solve(self, rows: Floats) -> Floats:
        """`rows` times the inverse of the moments."""
        whitened = rows.take(self._order, axis=1) @ self._spread.T / np.square(self._stiffness)
        solved: Floats = (whitened @ self._spread).take(np.argsort(self._order), axis=1)
        return solved

    def encode(self, values: Floats, ggml_type: GGMLType) -> NDArray[np.uint8]:
        """[rows, columns] to [rows, row_bytes]."""
        check_range(float(max(values.max(), -values.min())), ggml_type)
        size, rows = ggml_type.block_size, round_up(len(values), current_target().lanes)
        # Transposed, a block of all rows is one run of memory. Once it is rounded, it holds its misses.
        columns = np.zeros((len(self._order), rows), np.float32)
        columns[:, : len(values)] = values.take(self._order, axis=1).T
        out = np.empty((len(columns) // size, rows, ggml_type.block_bytes), np.uint8)
        for first in range(0, len(columns), size):
            own = slice(first, first + size)
            columns[own] -= self._spread[:first, own].T @ columns[:first]
            importance = np.square(self._stiffness[own] / self._stiffness[own].max())
            places, stored = self._order[own] % size, out[self._order[first] // size].reshape(-1)
            call = launch.encode_with_feedback(
                stored, columns[own], rows, importance, self._spread[own, own], places, ggml_type=ggml_type
            )
            launch.run_jobs(call, 1, threads=1)
        return out[:, : len(values)].swapaxes(0, 1).reshape(len(values), -1)
