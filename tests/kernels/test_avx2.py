"""Sums in 16 bits, and the bounded activations that lengthen them."""

import numpy as np
import pytest

from quantkit import graph
from quantkit.kernels.cpu import rowwise
from quantkit.kernels.cpu.bounds import LOOSE, TIGHT
from quantkit.kernels.cpu.compiler.memory import float_rows
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.operations import multiply
from quantkit.kernels.cpu.parallel.program import run_once
from quantkit.kernels.harness import Rounding
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import type_named
from quantkit.runtime.devices.cpu.device import CpuDevice
from quantkit.runtime.devices.device import Capacity
from tests.cpus import require_cpu
from tests.kernels.harness import INT8_NMSE, nmse
from tests.runtime.test_cpu_nodes import LooseWeights, runner, step_of

IQ4_XS = type_named("IQ4_XS")


@pytest.fixture(autouse=True)
def avx2(monkeypatch):
    if current_target().has_vnni or not current_target().has_avx2:
        monkeypatch.setenv("QUANTKIT_CPU", "avx2")
        require_cpu()


def bounded(x, bounds):
    """The codes, and the scale of each."""
    floats, rows = float_rows(*x.shape), bounds.rows(*x.shape)
    floats[:, : x.shape[1]] = x
    run_once(rowwise.copy(floats, rows, x.shape[1], floats, quantize=True), len(x), 1)
    blocks = rows.reshape(len(x), -1, 16)[:, : x.shape[1] // 32]
    codes = blocks[..., :8].copy().view(np.int8).reshape(x.shape).astype(int)
    return codes, np.repeat(blocks[..., 8].view(np.float32), 32, axis=1)


def hard_rows(count):
    """Few distinct values to a row, in patterns that fill a pair or a lane."""
    rng = np.random.default_rng(0)
    patterns = rng.choice([-1, -0.5, -0.06, 0, 0, 0.06, 0.5, 1], (count, 16))
    patterns[::3] = np.abs(patterns[::3])
    patterns[::2] *= rng.random((len(patterns[::2]), 16)) < 0.3
    return (np.tile(patterns, 16) * rng.uniform(0.95, 1, (count, 256))).astype(np.float32)


@pytest.mark.parametrize("bounds", [LOOSE, TIGHT], ids=["loose", "tight"])
def test_bounds_hold_and_are_reached(bounds):
    x = hard_rows(2000)
    codes, scales = bounded(x, bounds)
    words = codes.reshape(-1, 4, 2, 2)
    assert np.abs(codes).max() == 127
    assert bounds.pair - 1 <= np.abs(words.sum(axis=3)).max() <= bounds.pair
    assert bounds.eight - 2 <= np.abs(words).sum(axis=(1, 3)).max() <= bounds.eight
    stated = Rounding(bounds=(134, 248) if bounds is TIGHT else (254, 504))
    np.testing.assert_allclose(scales, stated.int8_steps(x), rtol=1e-6)


def test_with_outliers_bounding_loses_less_than_a_scale_for_256():
    """Tails like these cost that scale 1.6e-4. The inputs of real models cost it 1.7e-4 or more."""
    x = np.random.default_rng(1).standard_t(4, (2000, 256)).astype(np.float32)
    codes, scales = bounded(x, TIGHT)
    step = np.abs(x).max(axis=1, keepdims=True) / 127
    assert nmse(codes * scales, x) < min(nmse(np.rint(x / step) * step, x), INT8_NMSE)


@pytest.mark.parametrize(
    ("name", "bounds"),
    [
        *((name, TIGHT) for name in ("IQ4_XS", "IQ2_XXS", "Q6_K", "Q8_0")),
        *((name, LOOSE) for name in ("IQ3_XXS", "IQ2_S", "Q5_K", "Q5_0")),
    ],
)
def test_any_type_multiplies_bounded_rows_exactly(name, bounds, monkeypatch):
    """Matrices of several types may share them. Blocks of one byte repeated have the extreme codes."""
    ggml_type = type_named(name)
    monkeypatch.setattr("quantkit.kernels.cpu.operations.rows_for", lambda _, for_amx: bounds.rows)
    data = random_blocks(ggml_type, 300, 256, np.random.default_rng(2))
    data.view(ggml_type.layout)["ql" if name == "Q6_K" else "qs"][:256] = (
        np.arange(256).astype(np.uint8).reshape(-1, 1, 1)
    )
    x, w, matrix = hard_rows(500), decode(data, ggml_type), Matrix.of(data, ggml_type).repacked(1)
    codes, scales = bounded(x, bounds)
    got, rounded = multiply(x, matrix), codes * scales
    assert (np.abs(got - rounded @ w.T) <= Rounding().limit(rounded, w)).all()
    np.testing.assert_array_equal(multiply(x[:1], matrix), got[:1])


@pytest.mark.parametrize("tokens", [1, 5])
def test_offsets_count_in_a_block_whose_unit_is_zero(tokens):
    q4_k = type_named("Q4_K")
    data = random_blocks(q4_k, 9, 512, np.random.default_rng(3))
    data.view(q4_k.layout)["d"][:, 0] = 0
    x, w = np.ones((tokens, 512), np.float32), decode(data, q4_k)
    assert (np.abs(multiply(x, Matrix.of(data, q4_k).repacked(1)) - x @ w.T) <= Rounding().limit(x, w)).all()


def test_joined_jobs_cover_a_ragged_matrix_once(monkeypatch):
    """With 200 jobs on two cores, each third does three, if it has 32 tokens. A row has two panels."""
    monkeypatch.setattr("quantkit.kernels.cpu.matrix._cores", lambda: 2)
    q4_k, rng = type_named("Q4_K"), np.random.default_rng(4)
    for jobs in (201, 202):
        matrix = Matrix.of(random_blocks(q4_k, 16 * jobs - 5, 1280, rng), q4_k).repacked(2)
        x = rng.standard_normal((33, 1280), dtype=np.float32)
        want = np.concatenate([multiply(part, matrix) for part in (x[:20], x[20:])])
        np.testing.assert_array_equal(multiply(x, matrix, threads=2), want)


def test_a_model_bounds_the_input_of_a_matrix_that_gains():
    weights, x = LooseWeights(), hard_rows(3)
    node = graph.Matmul(32, graph.Hidden(256), weights.add("w", 32, 256, "IQ4_XS"))
    got = runner(CpuDevice(weights, Capacity(4), threads=1), node)(step_of(3), x)
    np.testing.assert_array_equal(got, multiply(x, Matrix.of(weights["w"].data, IQ4_XS).repacked(1)))
