"""The arguments of quantkit.dequantize and quantkit.matmul."""

import numpy as np
import pytest

import quantkit
from tests.kernels.harness import INT8_NMSE, nmse

WEIGHTS = np.random.default_rng(0).standard_normal((6, 64), dtype=np.float32)
DATA = quantkit.quantize(WEIGHTS, "Q8_0")
X = np.random.default_rng(1).standard_normal((4, 64), dtype=np.float32)

both = pytest.mark.parametrize("name", ["cpu", "reference"])


@both
def test_round_trip_in_any_letter_case(name):
    assert nmse(quantkit.dequantize(DATA, "q8_0", backend=name.upper()), WEIGHTS) < INT8_NMSE


@both
def test_leading_axes_strides_and_dtypes(name):
    want = quantkit.matmul(X, DATA, "Q8_0", name)
    close = np.testing.assert_allclose
    close(quantkit.matmul(X[0], DATA, "Q8_0", name), want[0], atol=1e-5)
    close(quantkit.matmul(X.reshape(2, 2, 64), DATA, "Q8_0", name), want.reshape(2, 2, 6), atol=1e-5)
    close(
        quantkit.matmul(np.asfortranarray(X, np.float64), DATA[::-2], "Q8_0", name), want[:, ::-2], atol=1e-5
    )
    whole = quantkit.dequantize(DATA, "Q8_0", name)
    np.testing.assert_array_equal(quantkit.dequantize(DATA[::2, 34:], "Q8_0", name), whole[::2, 32:])
    np.testing.assert_array_equal(quantkit.dequantize(DATA.tobytes(), "Q8_0", name), whole.ravel())


@both
def test_empty_axes(name):
    assert quantkit.dequantize(DATA[:0], "Q8_0", name).shape == (0, 64)
    assert quantkit.matmul(X[:0], DATA, "Q8_0", name).shape == (0, 6)
    assert quantkit.matmul(X, DATA[:0], "Q8_0", name).shape == (4, 0)
    np.testing.assert_array_equal(quantkit.matmul(X[:, :0], DATA[:, :0], "Q8_0", name), np.zeros((4, 6)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, DATA, "Q4_K_M"), "recipes"),
        ((X, DATA, "Q4_0"), "18-byte blocks"),
        ((X[:, :32], DATA, "Q8_0"), "64 columns"),
        ((X.astype(complex), DATA, "Q8_0"), "complex"),
        (([[1.0], [1.0, 2.0]], DATA, "Q8_0"), "rectangular"),
        ((X, WEIGHTS, "F32"), "uint8"),
        ((X, DATA[0], "Q8_0"), "one matrix"),
        ((X, DATA, "Q8_0", "metal"), "no backend 'metal'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(quantkit.Error, match=message):
        quantkit.matmul(*arguments)
