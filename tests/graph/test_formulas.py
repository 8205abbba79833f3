"""Formulas and the forms of experts, on the reference and the CPU. The GPU runs the same cases."""

import math

import numpy as np
import pytest

from quantkit import graph
from quantkit.reference import formulas
from quantkit.runtime.devices.cpu.device import CpuDevice
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.reference.device import ReferenceDevice
from tests.graph.cases import CASES, check
from tests.runtime.test_cpu_nodes import on_both


@pytest.mark.parametrize("name", CASES)
def test_on_the_reference(name):
    check(name, lambda weights: ReferenceDevice(weights, Capacity(4)))


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(name):
    check(name, lambda weights: CpuDevice(weights, Capacity(4), threads=2))


def test_softplus_keeps_its_precision_at_both_ends():
    x = np.concatenate([np.linspace(-60, 60, 997), [-1e30, 1e30, np.nan]]).astype(np.float32)[None]
    with np.errstate(invalid="ignore"):
        want = np.logaddexp(0, x.astype(np.float64))
    for got in on_both({}, graph.elementwise(formulas.softplus, graph.Hidden(1000)), x):
        np.testing.assert_allclose(got, want, rtol=5e-7)


def test_exact_gelu_is_as_close_as_it_says():
    x = np.concatenate([np.linspace(-9, 9, 997), [-1e30, 1e30, np.nan]]).astype(np.float32)[None]
    want = [[value * math.erfc(-value / 2**0.5) / 2 for value in x[0].tolist()]]
    for got in on_both({}, graph.elementwise(formulas.exact_gelu, graph.Hidden(1000)), x):
        np.testing.assert_allclose(got, want, rtol=2e-7, atol=2e-7)


def test_layer_norm_keeps_a_variance_beside_a_large_mean():
    x = np.random.default_rng(0).normal(1000, 1, (3, 384)).astype(np.float32)
    centred = graph.elementwise(formulas.centred, graph.Hidden(384))
    for got in on_both({}, centred, x):
        np.testing.assert_allclose(got, x - x.astype(np.float64).mean(1, keepdims=True), atol=2e-4)


def test_operands_must_agree_on_their_heads():
    with pytest.raises(ValueError, match=r"widths \[3, 8\]"):
        graph.Hidden(8) * graph.Hidden(3)
