"""Random models against llama.cpp, and the backends against each other."""

import numpy as np
import pytest

import quantkit
from quantkit.checks import POOLINGS
from tests.embed.models import EMBEDDERS, TEXTS, WIDTH, cosines, write_encoder
from tests.embed.oracle import their_results
from tests.kernels.harness import nmse

# llama.cpp's GELU is the tanh form, from a table of halves. A wrong window or RoPE gives over 1e-3.
FLOAT_NMSE = 1e-5


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_are_llama_cpps(name, tiny, llama_cpp):
    want = their_results(llama_cpp, tiny(name), TEXTS, WIDTH)
    assert cosines(want[0], want[1]) < 0.99  # or else agreement would say little
    for backend in ("reference", "cpu"):
        got = quantkit.load(tiny(name), backend=backend).embed(TEXTS, normalize=False)
        assert max(map(nmse, got, want)) < FLOAT_NMSE


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_a_decoders_text_may_take_several_steps(pooling, tiny, llama_cpp):
    texts = ["a", "~|" * 140, "the river"]
    model = quantkit.load(tiny("qwen3"), backend="cpu", pooling=pooling)
    assert len(model.tokenizer.encode(texts[1])) > 256
    want = their_results(llama_cpp, tiny("qwen3"), texts, WIDTH, POOLINGS.index(pooling))
    assert max(map(nmse, model.embed(texts, normalize=False), want)) < FLOAT_NMSE


def test_a_cross_encoder_scores_as_llama_cpp_but_for_token_types(tiny, tmp_path, llama_cpp):
    """llama.cpp gives every token the first type."""
    first = quantkit.open(tiny("bert-reranker")).tensors["token_types.weight"].data[0].view(np.float32)
    same = write_encoder(
        tmp_path / "m.gguf", "bert-reranker", tensors={"token_types.weight": np.stack([first] * 2)}
    )
    want = their_results(
        llama_cpp, same, [f"the town[SEP]{text}" for text in TEXTS], 1, POOLINGS.index("rank")
    )[:, 0]
    np.testing.assert_allclose(quantkit.load(same).rerank("the town", TEXTS), want, atol=3e-3)
    assert np.abs(quantkit.load(tiny("bert-reranker")).rerank("the town", TEXTS) - want).max() > 0.01


def test_a_decoders_score_is_the_logit_of_llama_cpps(tiny, llama_cpp):
    lines = [f"<|im_start|>Is {text} about the town?<|im_end|>" for text in TEXTS]
    want = their_results(llama_cpp, tiny("qwen3-reranker"), lines, 1)[:, 0]
    scores = quantkit.load(tiny("qwen3-reranker")).rerank("the town", TEXTS)
    np.testing.assert_allclose(1 / (1 + np.exp(-scores)), want, atol=1e-3)
