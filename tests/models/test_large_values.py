"""Gemma 3's hidden values pass what float16 holds."""

import numpy as np
import pytest

import quantkit
from tests.gpu.conftest import use_gpu  # noqa: F401
from tests.kernels.harness import nmse
from tests.runtime.common import some_tokens
from tests.tiny_models import CASES


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_hidden_values_of_1e5_leave_the_logits_close(use_gpu, tmp_path, backend):  # noqa: F811
    if backend == "cuda":
        use_gpu()
    gains = {f"blk.0.post_{part}_norm.weight": np.full(256, 1e5, np.float32) for part in ("attention", "ffw")}
    path, tokens = CASES["gemma3"].write(tmp_path / "model.gguf", tensors=gains), some_tokens(16)
    got, want = (quantkit.load(path, backend=name).logits(tokens) for name in (backend, "reference"))
    assert nmse(got, want) < 1e-5
