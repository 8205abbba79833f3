"""Runs a test with part of the host's instruction set masked."""

import pytest

import quantkit
from quantkit.kernels.cpu.compiler.target import current_target

CPUS = ("native", "avx2", "portable")


def mark_for(cpu):
    """For that CPU's cases outside the sample. Where AVX2 is the host's best, they repeat `native`."""
    host = current_target()
    repeats = cpu == "avx2" and host.has_avx2 and not host.has_vnni
    return pytest.mark.exhaustive if repeats else pytest.mark.slow


def require_cpu():
    try:
        current_target()
    except quantkit.Error as error:
        pytest.skip(str(error))
