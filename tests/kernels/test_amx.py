"""The matrix unit beside other code. `test_cpu_matmul.py` shows that it gives the bits of a single token."""

import os

import numpy as np
import pytest
from llvmlite import ir

from quantkit.kernels.cpu.compiler import target
from quantkit.kernels.cpu.compiler.jit import kernel
from quantkit.kernels.cpu.compiler.values import intrinsic
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.operations import multiply
from quantkit.kernels.cpu.parallel.program import run_once
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import type_named

pytestmark = pytest.mark.skipif(
    bool(os.environ.get("QUANTKIT_TEST_CPU")) or not target.current_target().has_amx, reason="needs real AMX"
)


@kernel("found")
def swap_settings(job, found, settings):
    intrinsic("llvm.x86.sttilecfg", ir.VoidType(), found)
    intrinsic("llvm.x86.ldtilecfg", ir.VoidType(), settings)


def product():
    rng, q4_0 = np.random.default_rng(0), type_named("Q4_0")
    matrix = Matrix.of(random_blocks(q4_0, 40, 96, rng), q4_0)
    return multiply(rng.standard_normal((50, 96), dtype=np.float32), matrix, threads=1)


@pytest.mark.parametrize("in_use", [False, True])
def test_the_settings_of_another_library_survive(in_use):
    before, theirs, after = np.zeros((3, 64), np.uint8)
    if in_use:
        theirs[[0, 16, 48]] = 1, 64, 7
    run_once(swap_settings(before, theirs), 1, 1)
    product()
    run_once(swap_settings(after, before), 1, 1)
    np.testing.assert_array_equal(after, theirs)


def test_masking_it_changes_no_bit(monkeypatch):
    want = product()
    monkeypatch.setenv("QUANTKIT_CPU", "vbmi")
    assert str(target.current_target()).endswith("AVX-512 VBMI")
    np.testing.assert_array_equal(product(), want)


def test_it_is_left_alone_if_the_system_refuses(monkeypatch):
    monkeypatch.setattr(target, "_amx_is_granted", lambda: False)
    host = target._host()
    assert host.has_vbmi
    assert not host.has_amx
