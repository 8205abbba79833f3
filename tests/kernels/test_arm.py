"""Arm, as far as it can be checked on any host. `python -m fuzz.platforms arm` runs its kernels."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from quantkit.kernels.cpu.compiler.arm_features import arm_features
from quantkit.kernels.cpu.compiler.target import Target
from quantkit.reference.types import type_named
from tests.kernels.test_jit import product


def linux(entries):
    def getauxval(entry):
        return entries.get(entry.value, 0)

    return {"getauxval": getauxval}


def macos(names):
    def sysctlbyname(name, answer, *_):
        answer._obj.value = names.get(name.decode().rpartition("_")[2], 0)
        return 0 if name.decode().rpartition("_")[2] in names else -1

    return {"sysctlbyname": sysctlbyname}


def windows(numbers):
    return {"IsProcessorFeaturePresent": numbers.__contains__}


@pytest.mark.parametrize(
    ("platform", "library", "features"),
    [
        pytest.param("linux", linux({16: 0x887}), "", id="raspberry-pi-4"),
        pytest.param("linux", linux({16: 0x10119FFF}), "dotprod lse", id="graviton-2"),
        pytest.param("linux", linux({16: 0xDFFFFFFF, 26: 0x1F201}), "dotprod i8mm lse", id="graviton-3"),
        pytest.param("darwin", macos({}), "dotprod lse", id="macos-11"),
        pytest.param("darwin", macos({"DotProd": 1, "I8MM": 0}), "dotprod lse", id="m1"),
        pytest.param("darwin", macos({"DotProd": 1, "I8MM": 1}), "dotprod i8mm lse", id="m2"),
        pytest.param("win32", windows({34, 43}), "dotprod lse", id="snapdragon-8cx"),
        pytest.param("win32", windows({34, 43, 66}), "dotprod i8mm lse", id="snapdragon-x"),
        pytest.param("freebsd14", {}, "", id="unknown"),
    ],
)
def test_features_are_the_systems(monkeypatch, platform, library, features):
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(**library))
    assert sorted(arm_features(platform)) == features.split()


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_i8mm_multiplies_without_spilling(name):
    kernel, kinds, constants = product(type_named(name))
    target = Target("aarch64-unknown-linux-gnu", "generic", frozenset({"dotprod", "i8mm"}))
    code = kernel.compile(target, "the_kernel", kinds, constants)
    instructions = np.frombuffer(code, "<u4", len(code) // 4)

    def count(mask, pattern):
        return np.sum(instructions & mask == pattern)

    assert count(0xFFC0F400, 0x4F80E000) == 128  # SDOT by element: a block of eight rows
    assert count(0xFFE0FC00, 0x4E80A400) == 32 + 16  # SMMLA: four tokens, and two
    # STR and STP of vectors to the stack. The result's factor may wait there until the end.
    assert count(0xFFC003E0, 0x3D8003E0) + count(0xFFC003E0, 0xAD0003E0) <= 1
