"""Dequantize and matmul on NumPy arrays."""

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu import dequantize as dequantize_kernels
from quantkit.kernels.cpu import rowwise
from quantkit.kernels.cpu.machine import usable_cores
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.memory import float_rows, record_rows
from quantkit.kernels.cpu.program import Program, run_once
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
    capacity = min(len(x), _TOKENS_PER_PASS)
    inputs, out = float_rows(capacity, matrix.columns), float_rows(capacity, matrix.rows)
    tokens, batches = np.zeros(1, np.int64), Batches.empty(capacity)
    program = Program(threads or usable_cores())
    if matrix.ggml_type.is_quantized:
        records = record_rows(capacity, matrix.columns)
        program.add(rowwise.copy(inputs, records, matrix.columns, inputs, quantize=True), times=tokens)
        program.add(matrix.multiply(out, records, batches), matrix.jobs, batches.count)
    else:
        program.add(matrix.multiply(out, inputs, batches), matrix.jobs, batches.count)
    result = np.empty((len(x), matrix.rows), np.float32)
    for first in range(0, len(x), capacity):
        part = x[first : first + capacity]
        inputs[: len(part), : matrix.columns] = part
        tokens[0] = len(part)
        batches.cover(len(part))
        program.run()
        result[first : first + capacity] = out[: len(part), : matrix.rows]
    return result
