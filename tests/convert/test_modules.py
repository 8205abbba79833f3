"""sentence-transformers' modules, from a repository."""

import numpy as np

import quantkit
from tests.convert.checkpoints import write_checkpoint
from tests.convert.test_hub import hub  # noqa: F401
from tests.embed.checkpoints import write_modules


def test_a_repositorys_pooling_length_and_projection_are_downloaded(hub):  # noqa: F811
    write_checkpoint(folder := hub.root / "owner/embedder")
    plain = quantkit.load(f"{folder}:F32", backend="reference", pooling="mean").embed(
        ["a b"], normalize=False
    )
    weight = np.random.default_rng(0).normal(size=(8, plain.shape[1]))
    write_modules(folder, "mean_tokens", 32, [(weight, None, "Identity")])
    for name in ("owner/embedder", folder):  # the folder's conversion is outdated now
        model = quantkit.load(f"{name}:F32", backend="reference")
        assert model.context == 32
        np.testing.assert_allclose(model.embed(["a b"], normalize=False), plain @ weight.T, atol=1e-4)
