"""Rounding with error feedback, and the algebra and the knapsack beside it."""

import itertools

import numpy as np
import pytest

from quantkit.errors import NumericError
from quantkit.quantizer.algebra import started_workers
from quantkit.quantizer.calibrated.budget import cheapest
from quantkit.quantizer.calibrated.hessian import Sums, output_error
from quantkit.quantizer.encoders import encode
from quantkit.quantizer.rounding import Rounder, nesting_of
from quantkit.reference.decode import decode
from quantkit.reference.types import QUANTIZED_TYPES, type_named
from tests.cpus import require_cpu

COLUMNS = 512
VALUES = np.random.default_rng(0).standard_normal((21, COLUMNS), dtype=np.float32) * 0.02


def correlated(columns, rank):
    """Moments of inputs that lie near a few directions, with columns of unequal energy."""
    rng = np.random.default_rng(1)
    directions, sizes = rng.standard_normal((columns, rank)), rng.lognormal(0, 0.3, columns)
    hessian = directions @ directions.T / rank + 0.1 * np.eye(columns)
    return (hessian * sizes * sizes[:, None]).astype(np.float32)


MOMENTS = correlated(COLUMNS, 32)


def rounded(values, ggml_type, hessian=MOMENTS):
    return decode(Rounder(hessian, nesting_of(ggml_type)).encode(values, ggml_type), ggml_type)


@pytest.mark.parametrize("ggml_type", QUANTIZED_TYPES, ids=lambda t: t.name)
def test_feedback_works_within_a_block_and_between_blocks(ggml_type):
    plain = decode(encode(VALUES, ggml_type, np.diagonal(MOMENTS)), ggml_type)
    got = rounded(VALUES, ggml_type)
    assert output_error(got - VALUES, MOMENTS) < 0.4 * output_error(plain - VALUES, MOMENTS)
    among_zeros = np.where(np.arange(len(VALUES))[:, None] == 3, VALUES, 0)
    np.testing.assert_array_equal(rounded(among_zeros, ggml_type)[3], got[3])
    blocks = np.arange(COLUMNS) // ggml_type.block_size
    apart = correlated(COLUMNS, 4) * (blocks == blocks[:, None])
    plain = decode(encode(VALUES, ggml_type, np.diagonal(apart)), ggml_type)
    assert output_error(rounded(VALUES, ggml_type, apart) - VALUES, apart) < 0.7 * output_error(
        plain - VALUES, apart
    )


@pytest.mark.parametrize("ggml_type", QUANTIZED_TYPES, ids=lambda t: t.name)
def test_extreme_rows_stay_finite(ggml_type):
    shapes = np.array([np.ones(COLUMNS), np.arange(COLUMNS) % 97 == 0, VALUES[0] * 10])
    largest = 5 if ggml_type.name in ("Q8_0", "Q4_0") else 30  # they refuse more
    sizes = np.array([0, *10.0 ** np.arange(-45, largest + 1, 5)])
    got = rounded((sizes[:, None, None] * shapes).reshape(-1, COLUMNS).astype(np.float32), ggml_type)
    assert np.isfinite(got).all()
    assert not got[:3].any()
    with pytest.raises(NumericError, match="NaN or infinity"):
        rounded(np.full((1, COLUMNS), np.nan, np.float32), ggml_type)


def test_codes_are_those_of_textbook_gptq():
    """Given the scales that were chosen. Energies fall from column to column, so they keep their order."""
    q4_0, hessian = type_named("Q4_0"), correlated(64, 8).astype(np.float64)
    sizes = np.linspace(2, 1, 64) / np.sqrt(np.diagonal(hessian))
    hessian *= sizes * sizes[:, None]
    data = Rounder(hessian.astype(np.float32), nesting_of(q4_0)).encode(VALUES[:, :64], q4_0)
    scales, rest = data.view(q4_0.layout)["d"].astype(np.float64), VALUES[:, :64].astype(np.float64)
    for column in range(64):
        answer, scale = np.linalg.inv(hessian[column:, column:])[0], scales[:, column // 32]
        miss = rest[:, column] - scale * np.clip(np.rint(rest[:, column] / scale), -8, 7)
        rest[:, column:] -= miss[:, None] * answer / answer[0]
    np.testing.assert_allclose(decode(data, q4_0), rest, atol=1e-7)


@pytest.mark.parametrize(("cpu", "name"), [("avx2", "IQ3_S"), ("portable", "Q4_K")])
def test_other_cpus_are_as_exact(monkeypatch, cpu, name):
    want = output_error(rounded(VALUES, type_named(name)) - VALUES, MOMENTS)
    monkeypatch.setenv("QUANTKIT_CPU", cpu)
    require_cpu()
    assert output_error(rounded(VALUES, type_named(name)) - VALUES, MOMENTS) == pytest.approx(want, rel=0.05)


@pytest.mark.parametrize("samples", [0, 1, 40])
def test_few_samples_do_no_harm(samples):
    """The true inputs are uncorrelated, so all that feedback could learn from them is chance."""
    x, q4_k = np.random.default_rng(2).standard_normal((samples, COLUMNS), np.float32), type_named("Q4_K")
    (sums := Sums(COLUMNS)).add(x)
    got = rounded(VALUES, q4_k, sums.hessian())
    assert np.square(got - VALUES).sum() < 1.1 * np.square(decode(encode(VALUES, q4_k), q4_k) - VALUES).sum()


def test_threads_give_lapacks_answers():
    x, hessian = VALUES[:, :333], correlated(333, 50)
    with started_workers(3) as workers:
        np.testing.assert_allclose(workers.gram(x), x.T @ x, atol=1e-7)
        workers.invert_root(inverse := hessian.copy())
    np.testing.assert_allclose(np.tril(inverse, -1), 0, atol=1e-6)
    np.testing.assert_allclose(inverse.T @ inverse, np.linalg.inv(hessian), atol=1e-3)
    solved = Rounder(MOMENTS, nesting_of(type_named("Q4_K"))).solve(VALUES)
    np.testing.assert_allclose(solved @ MOMENTS, VALUES, atol=1e-4)


@pytest.mark.parametrize("unit", [1, 10**9], ids=["exact", "shared-cells"])
def test_the_knapsack_finds_the_best_choice(unit):
    rng = np.random.default_rng(3)
    for _ in range(10):
        sizes = rng.integers(unit, 40 * unit, (5, 3)).tolist()
        costs, most = rng.random((5, 3)).tolist(), sum(map(min, sizes)) + 35 * unit

        def summed(table, picks):
            return sum(row[pick] for row, pick in zip(table, picks, strict=True))

        fitting = [picks for picks in itertools.product(range(3), repeat=5) if summed(sizes, picks) <= most]
        least = most - 3 * unit
        wanted = [picks for picks in fitting if summed(sizes, picks) >= least] or fitting
        assert tuple(cheapest(sizes, costs, least, most)) == min(wanted, key=lambda p: summed(costs, p))
