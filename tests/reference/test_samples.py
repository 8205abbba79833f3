import numpy as np
import pytest

from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import ALL_TYPES, type_named

FRACTIONAL_TYPES = [t for t in ALL_TYPES if t.layout.kind != "i"]


def sample(ggml_type, rows=64, seed=0, **options):
    return random_blocks(ggml_type, rows, 1024, np.random.default_rng(seed), **options)


@pytest.mark.parametrize("deviation", [0.02, 1, 30])
@pytest.mark.parametrize("ggml_type", FRACTIONAL_TYPES, ids=lambda t: t.name)
def test_values_have_the_size_asked_for_and_no_bias(ggml_type, deviation):
    values = decode(sample(ggml_type, deviation=deviation), ggml_type)
    assert values.shape == (64, 1024)
    assert np.sqrt(np.mean(values**2)) == pytest.approx(deviation, rel=0.2)
    assert abs(values.mean()) < 0.2 * deviation


@pytest.mark.parametrize("ggml_type", ALL_TYPES, ids=lambda t: t.name)
def test_the_seed_decides_the_bytes(ggml_type):
    np.testing.assert_array_equal(sample(ggml_type, 2), sample(ggml_type, 2))
    assert not np.array_equal(sample(ggml_type, 2), sample(ggml_type, 2, seed=1))


@pytest.mark.parametrize("ggml_type", ALL_TYPES, ids=lambda t: t.name)
def test_no_rows(ggml_type):
    assert sample(ggml_type, 0).shape == (0, ggml_type.row_bytes(1024))


def test_stored_sums_agree_with_the_codes():
    q8_1, q8_k = type_named("Q8_1"), type_named("Q8_K")
    data = sample(q8_1)
    sums = decode(data, q8_1).reshape(64, -1, 32).sum(axis=2)
    np.testing.assert_array_equal(data.view(q8_1.layout)["s"], sums.astype(np.float16))
    blocks = sample(q8_k).view(q8_k.layout)
    np.testing.assert_array_equal(blocks["bsums"].ravel(), blocks["qs"].reshape(-1, 16).sum(axis=1))
