"""Products with a model's matrices and with their transposes.

Quantized ones go through our int8 kernels. Blocks run along rows, so the way back needs a transposed copy,
which is in Q5_0: with AVX2, Q8_0 is hardly quicker than floats. Plain ones are multiplied in floats.
"""

from collections.abc import Container, Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantkit.graph.weights import Weight, Weights
from quantkit.kernels.cpu import rowwise
from quantkit.kernels.cpu.bounds import rows_for
from quantkit.kernels.cpu.compiler.memory import GROUP, float_rows, round_up, tiled_bytes
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.parallel.program import Program
from quantkit.kernels.cpu.shapes import BATCH_TOKENS, Batches
from quantkit.quantizer.algebra import Workers
from quantkit.quantizer.encoders import Floats, encode, floats_of
from quantkit.quantizer.gradients.scratch import mapped_zeros
from quantkit.quantizer.source import row_ranges
from quantkit.reference.types import type_named

Indices = NDArray[np.int64]
Q8_0, TRANSPOSED = type_named("Q8_0"), type_named("Q5_0")
_BLOCK = np.dtype((np.void, TRANSPOSED.block_bytes))


def runs_of(counts: Sequence[int]) -> Iterator[tuple[int, slice]]:
    """Each member that has rows, and those rows."""
    for member, (first, stop) in enumerate(pairwise(accumulate(counts, initial=0))):
        if stop > first:
            yield member, slice(first, stop)


class Matrices:
    """A weight stacks `len(counts)` matrices, each of which takes the next so many rows."""

    def __init__(
        self,
        weights: Weights,
        workers: Workers,
        threads: int,
        in_q8_0: Container[str] = (),
        lasting: tuple[Weights, Path] | None = None,
    ) -> None:
        """With `lasting`, transposes are made once, from those weights, and kept in that folder."""
        self.weights, self.workers, self._threads = weights, workers, threads
        self._in_q8_0, self._originals = in_q8_0, lasting[0] if lasting else weights
        self._folder = lasting[1] if lasting else None
        self._packed: dict[str, Matrix] = {}
        self._transposed: dict[str, Matrix] = {}

    def release(self) -> None:
        """Forget the copies that are in memory."""
        self._packed.clear()
        if not self._folder:
            self._transposed.clear()

    def rows(self, name: str, numbers: Indices | slice) -> Floats:
        weight = self.weights.read(name)
        return floats_of(np.ascontiguousarray(weight.data[numbers]), weight.ggml_type)

    def forward(self, name: str, x: Floats, counts: Sequence[int], sources: Indices | None = None) -> Floats:
        """`x[sources] @ weight.T`"""
        if not self._is_packed(name):
            return self._in_floats(name, x if sources is None else x[sources], counts, transposed=False)
        if name not in self._packed:
            self._packed[name] = self._pack(self.weights.read(name), len(counts))
        return self._in_int8(self._packed[name], x, counts, sources)

    def backward(self, name: str, gradient: Floats, counts: Sequence[int]) -> Floats:
        """`gradient @ weight`"""
        if not self._is_packed(name):
            return self._in_floats(name, gradient, counts, transposed=True)
        if name not in self._transposed:
            self._transposed[name] = self._transpose(self._originals.read(name), len(counts))
        if padding := -gradient.shape[1] % GROUP:
            gradient = np.pad(gradient, ((0, 0), (0, padding)))
        return self._in_int8(self._transposed[name], gradient, counts, None)

    def _is_packed(self, name: str) -> bool:
        form = self.weights.form(name)
        return form.ggml_type.is_quantized or (name in self._in_q8_0 and form.columns % GROUP == 0)

    def _pack(self, weight: Weight, members: int) -> Matrix:
        if weight.ggml_type.is_quantized:
            return Matrix.of(weight.data, weight.ggml_type, members)
        data = np.empty((len(weight.data), Q8_0.row_bytes(weight.shape[1])), np.uint8)

        def convert(rows: range) -> None:
            data[rows.start : rows.stop] = encode(_decoded(weight, rows), Q8_0)

        self.workers.map(convert, row_ranges(range(len(data)), weight.shape[1]))
        return Matrix.of(data, Q8_0, members).repacked(1)

    def _transpose(self, weight: Weight, members: int) -> Matrix:
        height, columns = len(weight.data) // members, weight.shape[1]
        data = np.empty((members, columns, TRANSPOSED.row_bytes(round_up(height, GROUP))), np.uint8)

        def convert(rows: range) -> None:
            member, first = divmod(rows.start, height)
            values = _decoded(weight, rows)
            if padding := -len(rows) % GROUP:
                values = np.pad(values, ((0, padding), (0, 0)))
            blocks = encode(values.reshape(-1, GROUP, columns).swapaxes(1, 2), TRANSPOSED).view(_BLOCK)[
                ..., 0
            ]
            data.view(_BLOCK)[member, :, first // GROUP :][:, : len(blocks)] = blocks.T

        wholes = (range(member * height, (member + 1) * height) for member in range(members))
        self.workers.map(convert, [rows for whole in wholes for rows in row_ranges(whole, columns, GROUP)])
        size = members * tiled_bytes(TRANSPOSED, columns, height)
        into = mapped_zeros(self._folder, [size], np.uint8) if self._folder else None
        return Matrix.of(data.reshape(members * columns, -1), TRANSPOSED, members).repacked(1, into)

    def _in_int8(self, matrix: Matrix, x: Floats, counts: Sequence[int], sources: Indices | None) -> Floats:
        x, codes = np.require(x, np.float32, ["C", "W"]), rows_for([matrix.ggml_type])(*x.shape)
        table = [
            (member, first, min(BATCH_TOKENS, rows.stop - first))
            for member, rows in runs_of(counts)
            for first in range(rows.start, rows.stop, BATCH_TOKENS)
        ]
        sources = np.arange(len(x), dtype=np.int64) if sources is None else sources
        batches = Batches(np.array(table, np.int64), np.array([len(table)], np.int64), sources)
        out, program = float_rows(len(sources), matrix.rows), Program(self._threads)
        program.add(rowwise.copy(x, codes, x.shape[1], x, quantize=True), len(x))
        program.add(matrix.multiply(out, codes, batches), matrix.jobs * len(table))
        program.run()
        return out[:, : matrix.rows]

    def _in_floats(self, name: str, x: Floats, counts: Sequence[int], *, transposed: bool) -> Floats:
        weight = self.weights.read(name)
        height, columns = len(weight.data) // len(counts), weight.shape[1]
        out = np.zeros((len(x), columns if transposed else height), x.dtype)
        for member, rows in runs_of(counts):
            for band in row_ranges(range(member * height, (member + 1) * height), columns):
                values, own = _decoded(weight, band), slice(band.start % height, band[-1] % height + 1)
                if transposed:
                    out[rows] += x[rows, own] @ values
                else:
                    out[rows, own] = x[rows] @ values.T
        return out


def _decoded(weight: Weight, rows: range) -> Floats:
    return floats_of(weight.data[rows.start : rows.stop], weight.ggml_type)
