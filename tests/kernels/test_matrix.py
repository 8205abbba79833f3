"""Type x operation x shape x backend, against the reference decoders and float64 products."""

import numpy as np
import pytest

from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from tests.kernels.harness import FLOAT_NMSE, nmse


def weights(ggml_type, rows, blocks, rng):
    # Plain rows end inside a group of 32. A deviation of 3 keeps integer types from being mostly zero.
    columns = blocks * (ggml_type.block_size if ggml_type.is_quantized else 37)
    data = random_blocks(ggml_type, rows, columns, rng, deviation=3)
    return data, decode(data, ggml_type)


def assert_same_bits(got, want):
    assert got.dtype == np.float32
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    np.testing.assert_array_equal(*(np.where(np.isnan(x), 0, x.view(np.uint32)) for x in (got, want)))


def test_dequantize_is_exact(backend, ggml_type):
    rng = np.random.default_rng(0)
    for rows, blocks in [(1, 1), (3, 5), (67, 33)]:
        data, want = weights(ggml_type, rows, blocks, rng)
        assert_same_bits(backend.dequantize(data, ggml_type), want)


def test_dequantize_is_exact_for_any_bytes(backend, ggml_type):
    """Subnormal, infinite and NaN scales included."""
    data = np.random.default_rng(1).integers(0, 256, (2, 3, 700 * ggml_type.block_bytes), dtype=np.uint8)
    assert_same_bits(backend.dequantize(data, ggml_type), decode(data, ggml_type))


def test_gather_is_exact(backend, ggml_type):
    data, want = weights(ggml_type, 35, 3, np.random.default_rng(2))
    numbers = np.array([34, 0, 17, 17, 8, 31])
    assert_same_bits(backend.gather(numbers, data, ggml_type), want[numbers])


@pytest.mark.parametrize(
    ("tokens", "rows", "blocks"),
    [
        pytest.param(1, 67, 33, id="decode-ragged-tile"),
        pytest.param(2, 33, 1, id="two-tokens-one-block"),
        pytest.param(17, 130, 23, id="every-batch-size-several-panels"),
        pytest.param(135, 1, 2, id="two-token-blocks-one-row"),
    ],
)
def test_matmul_matches_float64(backend, ggml_type, tokens, rows, blocks):
    rng = np.random.default_rng(3)
    data, w = weights(ggml_type, rows, blocks, rng)
    x = rng.standard_normal((tokens, w.shape[1]), dtype=np.float32)
    got = backend.matmul(x, data, ggml_type)
    assert (got.dtype, got.shape) == (np.float32, (tokens, rows))
    assert nmse(got, x.astype(np.float64) @ w.T) < backend.nmse_limit(ggml_type)


@pytest.mark.parametrize("tokens", [1, 9])
def test_matmul_loses_nothing_when_activations_fit_int8(backend, ggml_type, tokens):
    """This shows errors that the rounding of activations would hide."""
    rng = np.random.default_rng(4)
    data, w = weights(ggml_type, 40, 3, rng)
    x = rng.integers(-127, 128, (tokens, w.shape[1])).astype(np.float32)
    x[:, ::32] = 127
    assert nmse(backend.matmul(x, data, ggml_type), x.astype(np.float64) @ w.T) < FLOAT_NMSE


@pytest.mark.parametrize("tokens", [1, 3])
def test_matmul_does_not_saturate_on_the_largest_products(backend, ggml_type, tokens):
    """Each row meets activations of full size and of its own signs, and then of one sign."""
    data, w = weights(ggml_type, tokens, 2, np.random.default_rng(5))
    for x in (np.where(w < 0, -1, 1), np.ones_like(w), -np.ones_like(w)):
        got = backend.matmul(x.astype(np.float32), data, ggml_type)
        np.testing.assert_allclose(
            got, x @ w.T.astype(np.float64), rtol=0, atol=1e-5 * np.abs(w).sum(1).max()
        )


@pytest.mark.parametrize("tokens", [1, 2, 3, 63, 64])
def test_large_activations_stay_finite(backend, ggml_type, tokens):
    """Both a sum of 32 x 3000 and a value of 1e5 are beyond float16."""
    rng = np.random.default_rng(6)
    data, w = weights(ggml_type, 40, 2, rng)
    x = rng.standard_normal((tokens, w.shape[1]), dtype=np.float32)
    x[:, :32], x[:, 40] = 3000, 1e5
    assert nmse(backend.matmul(x, data, ggml_type), x.astype(np.float64) @ w.T) < backend.nmse_limit(
        ggml_type
    )


def test_a_bad_activation_spoils_its_own_row_only(backend, ggml_type):
    data, w = weights(ggml_type, 5, 2, np.random.default_rng(7))
    x = np.ones((5, w.shape[1]), np.float32)
    x[0, 3], x[1, -1], x[2], x[3] = np.nan, np.inf, 0, 1e-44
    got = backend.matmul(x, data, ggml_type)
    assert not np.isfinite(got[:2]).any()
    assert np.abs(got[2:4]).max() < 1e-38
    assert nmse(got[4], w.sum(axis=1, dtype=np.float64)) < backend.nmse_limit(ggml_type)
