"""Runs a test with part of the host's instruction set masked."""

import pytest

import quantkit
from quantkit.kernels.cpu.compiler.target import current_target

CPUS = ("native", "avx2", "portable")


def require_cpu():
    try:
        current_target()
    except quantkit.Error as error:
        pytest.skip(str(error))
