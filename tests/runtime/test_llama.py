"""The llama architecture against llama.cpp, and the CPU against the NumPy interpreter."""

import logging
from itertools import product

import numpy as np
import pytest

import quantkit
from tests.cpus import CPUS, mark_for
from tests.kernels.harness import nmse
from tests.runtime.common import F16_CACHE_ERROR, INT8_MODEL_NMSE, some_tokens
from tests.sampling import only, sampled
from tests.tiny_models import write_llama

YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.original_context_length": 64}
VARIANTS = {
    "plain": {},
    "head-size-from-width": {"key_length": None},
    "one-kv-head-each": {"kv_heads": 8},
    "one-kv-head-for-all": {"kv_heads": 1},
    "biases": {"biases": True},
    "tied-output": {"tied_output": True},
    "rope-freqs": {"rope_freqs": True},
    "linear-without-a-type": {"metadata": {"llama.rope.scaling.factor": 4.0}},
    "old-linear-key": {"metadata": {"llama.rope.scale_linear": 2.0}},
    "scaling-of-none": {"metadata": {"llama.rope.scaling.factor": 4.0, "llama.rope.scaling.type": "none"}},
    "yarn": {"metadata": YARN | {"llama.rope.scaling.factor": 8.0}},
    "attn-factor": {"metadata": {"llama.rope.scaling.attn_factor": 1.1}},
}


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_logits_match_llama_cpp(llama_cpp, tmp_path, options):
    path, tokens = write_llama(tmp_path / "model.gguf", **options), some_tokens(300)
    want = llama_cpp.logits(path, tokens)
    for backend in ("cpu", "reference"):
        got = quantkit.load(path, backend=backend).logits(tokens)
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, want, rtol=0, atol=F16_CACHE_ERROR)


@pytest.mark.parametrize(
    "override",
    [
        {"rope_scaling": "linear", "rope_scale": 3.0},
        {"rope_scaling": "yarn", "rope_scale": 4.0, "yarn_orig_ctx": 128},
    ],
    ids=["linear", "yarn"],
)
def test_rope_overrides_match_llama_cpp(llama_cpp, tiny, override):
    tokens = some_tokens(100)
    got = quantkit.load(tiny, **override).logits(tokens)
    np.testing.assert_allclose(got, llama_cpp.logits(tiny, tokens, **override), rtol=0, atol=F16_CACHE_ERROR)
    assert np.abs(got - quantkit.load(tiny).logits(tokens)).max() > 0.5


def test_yarn_without_a_scale_stretches_to_the_context(tiny, caplog):
    tokens = some_tokens(20)
    with caplog.at_level(logging.INFO, "quantkit"):
        got = quantkit.load(tiny, context=2048, rope_scaling="YaRN", yarn_orig_ctx=256).logits(tokens)
    assert "yarn, 8 x 256 tokens" in caplog.text
    assert "beyond" not in caplog.text
    want = quantkit.load(tiny, rope_scaling="yarn", yarn_orig_ctx=256, rope_scale=8).logits(tokens)
    np.testing.assert_array_equal(got, want)


ODD_SHAPES = {
    "nothing-divides": {"width": 100, "ffn": 75, "heads": 7, "kv_heads": 1, "key_length": 22, "vocab": 301},
    "wide-heads": {"heads": 3, "kv_heads": 3, "key_length": 144},
    "partial-rope": {"rope_dimensions": 24, "biases": True},
    "kv-heads-by-layer": {"layers": 4, "kv_heads": [0, 8, 0, 2]},
}


@pytest.mark.parametrize(
    ("cpu", "shape"),
    [
        sampled(cpu, shape, keep=cpu == "native" or shape == "nothing-divides", rest=mark_for(cpu))
        for cpu, shape in product(CPUS, ODD_SHAPES)
    ],
    indirect=["cpu"],
)
def test_cpu_matches_numpy(cpu, tmp_path, shape):
    path, tokens = write_llama(tmp_path / "model.gguf", **ODD_SHAPES[shape]), some_tokens(270, vocabulary=301)
    got, want = (quantkit.load(path, backend=name).logits(tokens) for name in ("cpu", "reference"))
    np.testing.assert_allclose(got, want, rtol=0, atol=F16_CACHE_ERROR)


def test_a_context_long_enough_for_spans_to_share_a_softmax(tmp_path):
    path = write_llama(tmp_path / "model.gguf", layers=1, context_length=2400, rope_freqs=True)
    got, want = (quantkit.load(path, backend=name).logits(some_tokens(2400)) for name in ("cpu", "reference"))
    np.testing.assert_allclose(got, want, rtol=0, atol=F16_CACHE_ERROR)


@pytest.mark.parametrize(
    "cpu", [sampled(cpu, keep=cpu == "native", rest=mark_for(cpu)) for cpu in CPUS], indirect=True
)
def test_types_can_differ_within_a_layer(cpu, mixed):
    got, want = (quantkit.load(mixed, backend=name).logits(some_tokens(40)) for name in ("cpu", "reference"))
    assert nmse(got, want) < INT8_MODEL_NMSE


def test_a_model_larger_than_memory_runs_from_its_file(mixed, monkeypatch, caplog):
    want = quantkit.load(mixed).logits(some_tokens(20))
    monkeypatch.setattr("quantkit.runtime.placement.hardware.available_memory", lambda: 1 << 20)
    np.testing.assert_array_equal(quantkit.load(mixed).logits(some_tokens(20)), want)
    assert "read from the file as they are used" in caplog.text


@pytest.mark.parametrize("lattices", only([False], [False, True]), ids=["others", "IQ1-to-IQ3"])
def test_every_llama_quantize_recipe_runs(llama_cpp, llama_quantize, tmp_path, lattices):
    source, tokens = write_llama(tmp_path / "source.gguf"), some_tokens(24)
    assert len(llama_cpp.recipes) > 30
    for recipe in llama_cpp.recipes:
        if recipe.startswith(("IQ1", "IQ2", "IQ3")) != lattices:
            continue
        path = llama_quantize(source, tmp_path / f"{recipe}.gguf", recipe)
        got, exact = (quantkit.load(path, backend=name).logits(tokens) for name in ("cpu", "reference"))
        assert nmse(got, exact) < INT8_MODEL_NMSE, recipe
        # llama.cpp rounds activations more coarsely, 256 at a time for K and IQ types.
        assert nmse(llama_cpp.logits(path, tokens), exact) < 2 * INT8_MODEL_NMSE, recipe
