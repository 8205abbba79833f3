import gguf
import numpy as np
import pytest

from quantkit.errors import ArgumentError, NumericError, UnsupportedError
from quantkit.quantizer import quantize

SAME_AS_GGML = ["F32", "F16", "BF16", "Q8_0", "Q4_0"]


def oracle(values, name):
    return np.ascontiguousarray(gguf.quantize(values, gguf.GGMLQuantizationType[name])).view(np.uint8)


def decoded(data, name):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[name])


def sample(kind, shape=(70, 1056)):
    rng = np.random.default_rng(0)
    normal = rng.standard_normal(shape, dtype=np.float32)
    if kind == "every-magnitude":
        return normal * (10.0 ** rng.uniform(-30, 3, (*shape[:-1], 1))).astype(np.float32)
    if kind == "ties":  # peaks of both signs, and values halfway between two codes
        values = rng.integers(-254, 255, shape).astype(np.float32) / 2
        values[..., ::32], values[..., 5::32] = 127, -127
        return values
    if kind == "halfway-between-bfloats":
        return (normal.view(np.uint32) & 0xFFFF0000 | 0x8000).view(np.float32)
    if kind == "sparse":
        return np.where(rng.random(shape) < 0.02, normal, np.float32(0))
    return normal


@pytest.mark.parametrize("name", SAME_AS_GGML)
@pytest.mark.parametrize("kind", ["normal", "every-magnitude", "ties", "halfway-between-bfloats", "sparse"])
def test_bytes_equal_the_gguf_packages(name, kind):
    values = sample(kind)
    np.testing.assert_array_equal(quantize(values, name), oracle(values, name))


@pytest.mark.parametrize("name", SAME_AS_GGML)
@pytest.mark.parametrize("shape", [(32,), (3, 2, 64), (2, 65568)], ids=["vector", "experts", "long-rows"])
def test_leading_axes_are_kept(name, shape):
    values = sample("normal", shape)
    np.testing.assert_array_equal(quantize(values, name.lower()), oracle(values, name))


@pytest.mark.parametrize("name", SAME_AS_GGML)
def test_memory_order_and_float_width_do_not_matter(name):
    values = sample("normal", (64, 96))
    want = quantize(values, name)
    strided = np.repeat(values, 2, axis=1)[:, ::2]
    for form in (np.asfortranarray(values), strided, values.astype(">f4"), values.astype(np.float64)):
        np.testing.assert_array_equal(quantize(form, name), want)


def test_no_rows_give_no_bytes():
    assert quantize(np.zeros((0, 64), np.float32), "Q8_0").shape == (0, 68)


def test_q4_0_block_worked_by_hand():
    values = np.zeros(32, np.float32)
    values[0], values[16] = -4.0, 3.5
    assert quantize(values, "Q4_0").tolist() == [0x00, 0x38, 0xF0] + [0x88] * 15


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_a_subnormal_block_decodes_as_zero(name):
    assert not decoded(quantize(np.full(32, 1e-42, np.float32), name), name).any()


@pytest.mark.parametrize("name", SAME_AS_GGML)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_are_refused(name, bad):
    values = sample("normal")
    values[-1, -1] = bad
    with pytest.raises(NumericError, match="NaN or infinity"):
        quantize(values, name)


@pytest.mark.parametrize(
    ("name", "largest", "beyond"),
    [("F16", 65504, 65520), ("BF16", 3.38e38, 3.4e38), ("Q8_0", 8.3e6, 8.4e6), ("Q4_0", 5.2e5, 5.3e5)],
)
def test_overflow_is_refused_and_what_fits_is_not(name, largest, beyond):
    assert np.isfinite(decoded(quantize(np.full(32, -largest, np.float32), name), name)).all()
    with pytest.raises(NumericError, match=r"Use .*F32"):
        quantize(np.full(32, -beyond, np.float32), name)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_importance_lowers_the_weighted_error_and_raises_no_blocks(name):
    values = sample("normal", (16, 256))
    importance = np.random.default_rng(1).lognormal(0, 2, 256).astype(np.float32)

    def errors(data):
        return ((decoded(data, name) - values.astype(np.float64)) ** 2 * importance).reshape(-1, 32).sum(-1)

    plain, weighted = errors(quantize(values, name)), errors(quantize(values, name, importance))
    assert (weighted <= plain).all()
    assert weighted.sum() < 0.8 * plain.sum()


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_importance_of_zero_gives_the_plain_bytes(name):
    values = sample("sparse", (8, 64))
    np.testing.assert_array_equal(quantize(values, name, np.zeros(64)), quantize(values, name))


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ((np.ones(100), "Q4_0"), ArgumentError, "do not divide a row of 100"),
        ((np.ones(256), "I8"), UnsupportedError, "F32, F16, BF16, Q4_0"),
        ((np.ones(34, np.uint8), "F16"), ArgumentError, "uint8"),
        ((1.0, "F16"), ArgumentError, "at least one axis"),
        (([[1.0], [1.0, 2.0]], "F16"), ArgumentError, "rectangular"),
        ((np.ones(32), "Q4_0", np.ones(31)), ArgumentError, "one weight for each column"),
        ((np.ones(32), "Q4_0", -np.ones(32)), ArgumentError, "negative"),
        ((np.ones(32), "F16", np.ones(32)), ArgumentError, "importance cannot change it"),
    ],
)
def test_bad_arguments_are_explained(arguments, kind, words):
    with pytest.raises(kind, match=words):
        quantize(*arguments)
