"""Type x operation x backend on the host. tests/gpu runs the same checks on the GPU backends."""

from itertools import product

import pytest

from quantkit.kernels.checks import CHECKS
from quantkit.kernels.harness import cpu_backend, reference_backend
from quantkit.reference.types import ALL_TYPES
from tests.cpus import mark_for, require_cpu
from tests.sampling import sampled

BACKENDS = {
    "reference": (reference_backend(), "native"),
    "cpu-mapped": (cpu_backend(tiled=False), "native"),
    "cpu-tiled": (cpu_backend(tiled=True), "native"),
    "cpu-avx512": (cpu_backend(tiled=True), "avx512"),
    "cpu-avx2": (cpu_backend(tiled=True), "avx2"),
    "cpu-portable": (cpu_backend(tiled=True), "portable"),
}


def cells():
    """The host's own kernels all run. On a masked CPU each type takes one of its three kernels, in turn."""
    turns = {"dequantize": 0, "gather": 1, "gemv": 2, "gemm": 2}
    for (number, ggml_type), (shift, name), operation in product(
        enumerate(ALL_TYPES), enumerate(BACKENDS), turns
    ):
        _, cpu = BACKENDS[name]
        keep = cpu == "native" or (number + shift) % 3 == turns[operation]
        label = f"{ggml_type.name}-{name}-{operation}"
        yield sampled(name, operation, ggml_type, keep=keep, rest=mark_for(cpu), id=label)


@pytest.mark.parametrize(("name", "operation", "ggml_type"), list(cells()))
def test_cell(monkeypatch, name, operation, ggml_type):
    backend, cpu = BACKENDS[name]
    monkeypatch.setenv("QUANTKIT_CPU", cpu)
    require_cpu()
    for check in CHECKS[operation]:
        check(backend, ggml_type)
