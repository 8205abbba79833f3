"""The backends of the kernel matrix. A new one joins by adding a row to BACKENDS."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import quantkit
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.memory import float_rows
from quantkit.kernels.cpu.operations import multiply
from quantkit.kernels.cpu.program import run_once

# Rounding 32 normal values to int8 leaves about 3e-5 of their energy as error.
INT8_NMSE = 1e-4
FLOAT_NMSE = 1e-11


@dataclass(frozen=True)
class Backend:
    name: str
    dequantize: Callable
    matmul: Callable
    gather: Callable
    quantized_nmse: float
    environment: dict = field(default_factory=dict)

    def nmse_limit(self, ggml_type):
        return self.quantized_nmse if ggml_type.is_quantized else FLOAT_NMSE


def nmse(got, want):
    return np.sum((got - want) ** 2, dtype=np.float64) / np.sum(np.square(want, dtype=np.float64))


def _public_dequantize(backend, data, ggml_type):
    return quantkit.dequantize(data, ggml_type.name, backend=backend)


def _public_matmul(backend, x, data, ggml_type):
    return quantkit.matmul(x, data, ggml_type.name, backend=backend)


def _tiled_matmul(x, data, ggml_type):
    return multiply(x, Matrix.of(data, ggml_type).repacked(threads=2))


def _cpu_gather(tiled, numbers, data, ggml_type):
    matrix = Matrix.of(data, ggml_type)
    out = float_rows(len(numbers), matrix.columns)
    run_once((matrix.repacked(threads=2) if tiled else matrix).gather(out, numbers), len(numbers), threads=2)
    return out[:, : matrix.columns]


def _reference_gather(numbers, data, ggml_type):
    return _public_dequantize("reference", data[numbers], ggml_type)


def _cpu(name, *, tiled, cpu="native"):
    return Backend(
        name,
        partial(_public_dequantize, "cpu"),
        _tiled_matmul if tiled else partial(_public_matmul, "cpu"),
        partial(_cpu_gather, tiled),
        INT8_NMSE,
        {"QUANTKIT_CPU": cpu},
    )


BACKENDS = [
    Backend(
        "reference",
        partial(_public_dequantize, "reference"),
        partial(_public_matmul, "reference"),
        _reference_gather,
        FLOAT_NMSE,
    ),
    _cpu("cpu", tiled=False),
    _cpu("cpu-tiled", tiled=True),
    _cpu("cpu-avx2", tiled=True, cpu="avx2"),
    _cpu("cpu-portable", tiled=True, cpu="portable"),
]
