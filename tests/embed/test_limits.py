"""Rerankers that would score wrongly, and the other commands on an encoder."""

import json

import numpy as np
import pytest

import quantkit
from tests.adapters.test_gguf import succeeded, write_adapter
from tests.embed.models import TEXTS, WIDTH, write_encoder
from tests.rewriting import values_of

_NO_POOLER = {"cls.weight": None, "cls.bias": None}
_LAST_AS_FIRST = {"cls.weight": np.ones((1, WIDTH), np.float32), "cls.bias": np.ones(1, np.float32)}


@pytest.mark.parametrize(
    "tensors", [_NO_POOLER, _LAST_AS_FIRST | {"cls.output.weight": None, "cls.output.bias": None}]
)
def test_a_cross_encoder_without_its_pooler_is_refused(tensors, tmp_path):
    path = write_encoder(tmp_path / "m.gguf", "bert-reranker", tensors=tensors)
    with pytest.raises(quantkit.Error, match=r"lacks its classifier's pooler.*checkpoint"):
        quantkit.load(path)
    assert quantkit.load(path, backend="reference", pooling="mean").embed(["a"]).shape == (1, WIDTH)


@pytest.mark.parametrize("prompt", [None, "{document}", "{{ query }} {{ document }}"])
def test_a_decoder_cannot_rerank_without_its_prompt(prompt, tmp_path):
    keys = {"tokenizer.chat_template.rerank": prompt}
    model = quantkit.load(write_encoder(tmp_path / "m.gguf", "qwen3-reranker", metadata=keys))
    with pytest.raises(quantkit.Error, match="lacks a prompt"):
        model.rerank("a", ["b"])


def test_a_plan_has_no_rate_of_decoding(tiny):
    arguments = "plan", tiny("bert"), "--ram", "1GiB"
    report = json.loads(succeeded(*arguments, "--json").stdout)
    assert (report["fits"], report["estimated_decode_tokens_per_s"]) == (True, None)
    assert "tokens/s" not in succeeded(*arguments).stdout


def test_an_adapter_gives_the_vectors_of_the_summed_weights(tiny, tmp_path):
    def vectors(*arguments):
        options = "-p", TEXTS[1], "--backend", "reference", "--embd-output-format", "array"
        return np.array(json.loads(succeeded("embed", *arguments, *options).stdout))

    model, adapter = tiny("bert"), tmp_path / "adapter.gguf"
    stems = ["token_embd", "blk.0.attn_q", "blk.1.ffn_down"]
    sums = write_adapter(adapter, model, stems, keys={"general.architecture": "bert"})
    summed = {name: values_of(model)[name] + change for name, change in sums.items()}
    want = vectors(write_encoder(tmp_path / "summed.gguf", tensors=summed))
    np.testing.assert_allclose(vectors(model, "--lora", adapter), want, atol=1e-4)
    assert np.abs(vectors(model) - want).max() > 0.01
