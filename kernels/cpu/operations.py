"""Dequantize and matmul on NumPy arrays."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu import dequantize as dequantize_kernels
from quantkit.kernels.cpu import rowwise
from quantkit.kernels.cpu.bounds import rows_for
from quantkit.kernels.cpu.compiler.memory import float_rows
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.parallel.machine import usable_cores
from quantkit.kernels.cpu.parallel.program import Program, run_once
from quantkit.kernels.cpu.shapes import BATCH_TOKENS, Batches
from quantkit.reference.types import GGMLType

_TOKENS_PER_PASS = 4 * BATCH_TOKENS  # bounds the working memory


def dequantize(
    data: NDArray[np.uint8], ggml_type: GGMLType, threads: int | None = None
) -> NDArray[np.float32]:
    out = np.empty((*data.shape[:-1], ggml_type.columns(data.shape[-1])), np.float32)
    flat, blocks = np.ascontiguousarray(data).reshape(-1), out.size // ggml_type.block_size
    call = dequantize_kernels.dequantize(out.reshape(-1), flat, blocks, ggml_type=ggml_type)
    run_once(call, -(-out.size // dequantize_kernels.VALUES_PER_JOB), threads or usable_cores())
    return out


def matmul(
    x: NDArray[np.float32], data: NDArray[np.uint8], ggml_type: GGMLType, threads: int | None = None
) -> NDArray[np.float32]:
    return multiply(x, Matrix.of(data, ggml_type), threads)


def multiply(x: NDArray[np.float32], matrix: Matrix, threads: int | None = None) -> NDArray[np.float32]:
    return Product([matrix], min(len(x), _TOKENS_PER_PASS), threads or usable_cores()).of(x)


class Product:
    """Multiplies up to `capacity` tokens at a time by any of some matrices of one type and shape."""

    def __init__(self, matrices: Sequence[Matrix], capacity: int, threads: int) -> None:
        self._first = first = matrices[0]
        self._inputs, self._out = float_rows(capacity, first.columns), float_rows(capacity, first.rows)
        self._tokens, self._batches = np.zeros(1, np.int64), Batches.empty(capacity, len(first.data))
        x = (
            rows_for([first.ggml_type], for_amx=current_target().has_amx)(capacity, first.columns)
            if first.ggml_type.is_quantized
            else self._inputs
        )
        self._programs = [Program(threads) for _ in matrices]
        for program, matrix in zip(self._programs, matrices, strict=True):
            if first.ggml_type.is_quantized:
                convert = rowwise.copy(self._inputs, x, first.columns, self._inputs, quantize=True)
                program.add(convert, times=self._tokens)
            program.add(matrix.multiply(self._out, x, self._batches), matrix.jobs, self._batches.count)

    def of(self, x: NDArray[np.float32], members: NDArray[np.int64] | None = None) -> NDArray[np.float32]:
        """By the first matrix. If it is a stack, `members` gives each token its own, in rising order."""
        capacity, result = len(self._inputs), np.empty((len(x), self._first.rows), np.float32)
        for first in range(0, len(x), capacity):
            part = x[first : first + capacity]
            self._inputs[: len(part), : self._first.columns] = part
            self._tokens[0] = len(part)
            if members is None:
                self._batches.cover(len(part))
            else:
                self._deal(members[first : first + capacity].tolist())
            self._programs[0].run()
            result[first : first + capacity] = self._out[: len(part), : self._first.rows]
        return result

    def _deal(self, members: list[int]) -> None:
        table: list[list[int]] = []
        for token, member in enumerate(members):
            if table and table[-1][0] == member and table[-1][2] < BATCH_TOKENS:
                table[-1][2] += 1
            else:
                table.append([member, token, 1])
        self._batches.table[: len(table)], self._batches.count[0] = table, len(table)

    def replay(self, index: int) -> Callable[[], None]:
        """Multiplies the last tokens by that matrix, with no copying: for timing."""
        return self._programs[index].run
