"""Encoders on a GPU, against the reference."""

import pytest

import quantkit
from tests.embed.models import EMBEDDERS, TEXTS, write_encoder
from tests.gpu import ON_HARDWARE
from tests.kernels.harness import nmse


@pytest.mark.parametrize("name", EMBEDDERS if ON_HARDWARE else ["bert"])
def test_vectors_are_the_references(use_gpu, tmp_path, name):
    use_gpu("cuda", None if ON_HARDWARE else 90)
    path, texts = write_encoder(tmp_path / "m.gguf", name), TEXTS if ON_HARDWARE else TEXTS[::2]
    got, want = (quantkit.load(path, backend=backend).embed(texts) for backend in ("cuda", "reference"))
    assert nmse(got, want) < 1e-5
