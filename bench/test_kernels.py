"""The CPU kernels of every type, on one thread: `pytest bench -k "Q4_K or Q8_0"`."""

from collections.abc import Callable
from itertools import cycle

import numpy as np
import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from quantkit.kernels.cpu import operations
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import ALL_TYPES, GGMLType

SIZE = 4096
BEYOND_THE_CACHE_BYTES = 300_000_000

every_type = pytest.mark.parametrize("ggml_type", ALL_TYPES, ids=lambda ggml_type: ggml_type.name)


def measure(benchmark: BenchmarkFixture, group: str, work: Callable[[], object]) -> None:
    work()  # compiles
    benchmark.group = group
    benchmark(work)


@every_type
@pytest.mark.parametrize("layout", ["tiled", "mapped"])
@pytest.mark.parametrize("tokens", [1, 16, 256])
def test_matmul(benchmark: BenchmarkFixture, ggml_type: GGMLType, layout: str, tokens: int) -> None:
    """Quantizing the activations is included, and each call meets weights that have left the cache."""
    rng = np.random.default_rng(0)
    data = random_blocks(ggml_type, SIZE, SIZE, rng, deviation=3)
    x = rng.standard_normal((tokens, SIZE), dtype=np.float32)
    copies = (Matrix.of(data.copy(), ggml_type) for _ in range(BEYOND_THE_CACHE_BYTES // data.size + 1))
    matrices = cycle([matrix.repacked(threads=1) if layout == "tiled" else matrix for matrix in copies])
    want = x @ decode(data[:64], ggml_type).T
    error = operations.multiply(x, next(matrices))[:, :64] - want
    assert np.sum(error**2) < 1e-4 * np.sum(want**2)
    group = f"matmul, {tokens} x {SIZE} x {SIZE}"
    measure(benchmark, group, lambda: operations.multiply(x, next(matrices), threads=1))


@every_type
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_dequantize(benchmark: BenchmarkFixture, ggml_type: GGMLType, backend: str) -> None:
    data = random_blocks(ggml_type, SIZE // 4, SIZE, np.random.default_rng(0), deviation=3)
    works = {
        "cpu": lambda: operations.dequantize(data, ggml_type, threads=1),
        "reference": lambda: decode(data, ggml_type),
    }
    np.testing.assert_array_equal(works["cpu"](), works["reference"]())
    measure(benchmark, f"dequantize, {SIZE // 4} x {SIZE}", works[backend])
