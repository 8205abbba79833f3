"""Rotated files on the GPU backends."""

import numpy as np
import pytest

from quantkit.kernels.backends import Choice
from quantkit.kernels.cuda.hadamard import hadamard
from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.gpu.launch import Rows
from tests.gpu.test_architectures import (
    FLOAT_MODEL_NMSE,
    GPU,
    REFERENCE,
    assert_agree,
    logits_of,
    narrow,
    plan_of,
)
from tests.models.test_hadamard import sylvester, write_pair


def test_a_rotated_model_gives_the_plain_ones_logits(use_gpu, tmp_path):
    use_gpu("cuda")
    plain, rotated = write_pair(tmp_path, narrow("qwen35moe"), 64)
    got, want = logits_of(plan_of(rotated, GPU)), logits_of(plan_of(plain, REFERENCE))
    assert_agree(got, want, FLOAT_MODEL_NMSE, has_experts=True)


@pytest.mark.parametrize(("block", "width"), [(2, 6), (1024, 2048)])
def test_the_transform(use_gpu, block, width):
    use_gpu("cuda")
    gpu, rng = Choice("cuda", 0).open_gpu().gpu, np.random.default_rng(0)
    x, signs = rng.standard_normal((3, width), np.float32), rng.choice(np.float32([-1, 1]), width)
    out, inputs = gpu.allocate(x.nbytes), [Rows(gpu.upload(each), width) for each in (x, signs)]
    gpu.run([hadamard(Output(3, width, Rows(out, width)), *inputs, block)])
    want = ((x * signs).reshape(-1, block) @ sylvester(block)).reshape(x.shape)
    np.testing.assert_allclose(gpu.download(out, x.shape, np.float32), want, atol=1e-5)
