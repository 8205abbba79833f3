"""A sample of the paths that this machine may lack, on a model of their instructions."""

import numpy as np
import pytest

from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.operations import multiply
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import type_named
from tests.kernels.harness import INT8_NMSE, nmse
from tests.kernels.modelled import model_cpu

pytestmark = pytest.mark.skipif(not current_target().has_avx2, reason="needs AVX2")


@pytest.mark.parametrize(
    ("model", "name"), [("vbmi", "IQ3_XXS"), ("vbmi", "BF16"), ("amx", "Q4_0"), ("avx-vnni", "Q4_0")]
)
def test_products_are_right_and_have_the_same_bits_in_any_batch(model, name, monkeypatch):
    model_cpu(model, monkeypatch)
    rng, ggml_type = np.random.default_rng(0), type_named(name)
    data, x = random_blocks(ggml_type, 40, 1280, rng), rng.standard_normal((50, 1280), dtype=np.float32)
    matrix = Matrix.of(data, ggml_type).repacked(threads=1)
    got = multiply(x, matrix, threads=1)
    assert nmse(got, x @ decode(data, ggml_type).T) < INT8_NMSE
    for tokens in (1, 7):
        np.testing.assert_array_equal(multiply(x[-tokens:], matrix, threads=1), got[-tokens:])
