"""Type x operation x backend on the host. tests/gpu runs the same checks on the GPU backends."""

import pytest

from tests.cpus import require_cpu
from tests.kernels.checks import CHECKS
from tests.kernels.harness import cpu_backend, reference_backend

BACKENDS = {
    "reference": (reference_backend(), "native"),
    "cpu-mapped": (cpu_backend(tiled=False), "native"),
    "cpu-tiled": (cpu_backend(tiled=True), "native"),
    "cpu-avx512": (cpu_backend(tiled=True), "avx512"),
    "cpu-avx2": (cpu_backend(tiled=True), "avx2"),
    "cpu-portable": (cpu_backend(tiled=True), "portable"),
}


@pytest.mark.parametrize("operation", ["dequantize", "gather", "gemv", "gemm"])
@pytest.mark.parametrize("name", BACKENDS)
def test_cell(monkeypatch, name, operation, ggml_type):
    backend, cpu = BACKENDS[name]
    monkeypatch.setenv("QUANTKIT_CPU", cpu)
    require_cpu()
    for check in CHECKS[operation]:
        check(backend, ggml_type)
