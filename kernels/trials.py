"""Small computations that a GPU and the CPU both do, and how near their results must be."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.gpu.gpu import Workspace
from quantkit.kernels.gpu.launch import Kernel, Rows
from quantkit.kernels.gpu.matrix import Input, Shape, span_values
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import GGMLType

ROW_COUNTS = (1, 2, 3, 7, 13, 29, 61, 125, 253, 509, 1024)
"""No kernel serves only counts that lie between two of these. Most leave a tile part filled."""
SMALL_ROWS, SMALL_COLUMNS = 160, 1280
"""Of a matrix: more than a block's rows, and enough columns to be split."""

# As parts of a result's root mean square. Halves in attention cost about 0.1%. Rounding 32 activations to
# int8 costs about 2.3 / 127 / sqrt(12) = 0.5%, and in the worst row after a gate nearly 2%; bf16 costs less.
# With AVX2, the bounded activations of IQ4_XS cost 1%, and little more than the others after a gate.
_FLOAT_ERROR, _ROUNDING_ERROR = 0.005, 0.035
_WORST_TO_TYPICAL = 5


class Trial(Hashable, Protocol):
    """It must pickle, its repr must say all that it does, and its str says it to users."""

    def run(self, backend: GpuBackend, rng: np.random.Generator) -> str | None:
        """What was wrong, if anything."""


def error_limit(types: Iterable[GGMLType]) -> float:
    """For a result that comes through matrices of these types."""
    roundings = sum(kind.is_quantized or kind.name in ("BF16", "F8_E4M3") for kind in types)
    return _FLOAT_ERROR + _ROUNDING_ERROR * roundings


def mismatch(got: NDArray[Any], want: NDArray[Any], limit: float) -> str | None:
    """Each row is held to the limit, and each value to a few times that, so that neither hides among many."""
    step = f"with {len(want):,} token{'s' * (len(want) > 1)}"
    if not np.isfinite(got).all():
        return f"gave NaN or infinity {step}"
    sizes = _root_mean_square(want)  # a row whose terms happen to cancel has the error of any other
    errors = np.abs(got - want, dtype=np.float64) / np.maximum(sizes, np.median(sizes))
    if _root_mean_square(errors).max() > limit or errors.max() > _WORST_TO_TYPICAL * limit:
        return f"gave wrong values {step}"
    return None


def _root_mean_square(rows: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.sqrt(np.mean(np.square(rows, dtype=np.float64), axis=1, keepdims=True)))


def at_both_sizes(backend: GpuBackend) -> Iterator[GpuBackend]:
    """A whole card splits a small matrix. One processor takes it as a card does a large one, in big tiles.

    The second also tries the GEMV that applies a norm or a gate, which tuning may choose.
    """
    yield backend
    fusing = replace(backend.gpu.choices, gemv_fuses=True)
    yield GpuBackend(backend.gpu.variant(processors=1, choices=fusing), backend.kernels)


@dataclass(frozen=True)
class DequantizeTrial:
    ggml_type: GGMLType

    def __str__(self) -> str:
        return f"{self.ggml_type.name} dequantize"

    def run(self, backend: GpuBackend, rng: np.random.Generator) -> str | None:
        columns = 2 * span_values(self.ggml_type) + self.ggml_type.block_size
        data = random_blocks(self.ggml_type, 67, columns, rng)
        is_right = np.array_equal(backend.dequantize(data, self.ggml_type), decode(data, self.ggml_type))
        return None if is_right else "gave wrong values"


@dataclass(frozen=True)
class MatmulTrial:
    ggml_type: GGMLType
    rows: int = SMALL_ROWS - 1
    columns: int = SMALL_COLUMNS

    def __str__(self) -> str:
        return f"{self.ggml_type.name} matmul"

    def run(self, backend: GpuBackend, rng: np.random.Generator) -> str | None:
        gpu, data = backend.gpu, random_blocks(self.ggml_type, self.rows, self.columns, rng)
        matrix = backend.matrix(data, Shape(self.ggml_type, self.rows, self.columns))
        weights, workspace = decode(data, self.ggml_type), Workspace(gpu)
        x, out = (Rows(gpu.allocate(4 * ROW_COUNTS[-1] * n), n) for n in (self.columns, self.rows))
        tried: set[frozenset[Kernel]] = set()
        for sized in at_both_sizes(backend):
            for count in ROW_COUNTS:
                launches = sized.kernels.matmul(sized.gpu, matrix, Input(x), count, out, None, workspace)
                if (kernels := frozenset(launch.kernel for launch in launches)) in tried:
                    continue
                tried.add(kernels)
                values = rng.standard_normal((count, self.columns), np.float32)
                gpu.upload(values, x.buffer)
                gpu.run(launches)
                got = gpu.download(out.buffer, (count, self.rows), np.float32)
                if finding := mismatch(got, values @ weights.T, error_limit([self.ggml_type])):
                    return finding
        return None
