"""The decoders of `tiny_decoders.py` give libllama's logits, and each of their features matters to that."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import quantkit
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from tests.models.test_against_llama_cpp import BACKENDS, ask_llama_cpp
from tests.placement.test_segments import REFERENCE, logits_in_steps, plan_of, scattered
from tests.tiny_decoders import DECODERS
from tests.tiny_parts import Uniform


def require(llama_cpp, architecture):
    if f"{architecture}\0".encode() not in llama_cpp.library("llama").read_bytes():
        pytest.skip(f"this llama.cpp is older than {architecture}")


@pytest.fixture(scope="module")
def oracle(llama_cpp, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders")

    @cache
    def make(name, recipe="F32"):
        require(llama_cpp, DECODERS[name].architecture)
        path = folder / f"{name}-{recipe}.gguf"
        if recipe == "F32":
            return ask_llama_cpp(llama_cpp, DECODERS[name].write(path), 24)
        llama_cpp.quantize(make(name).path, path, recipe)
        return ask_llama_cpp(llama_cpp, path, 16, is_quantized=True)

    return make


@pytest.mark.parametrize("name", DECODERS)
def test_logits_match(oracle, name):
    assert oracle(name).logits.std() > 1.5
    assert max(oracle(name).error(backend) for backend in BACKENDS) < 1


@pytest.mark.parametrize(
    ("name", "recipe"), [("gemma4", "Q8_0"), ("gemma4-experts", "Q4_K_M"), ("gpt-oss", "MXFP4_MOE")]
)
def test_quantized_logits_match(oracle, name, recipe):
    assert oracle(name, recipe).error("cpu") < 1


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {"attention.sliding_window": 14}) for name in ("gemma2", "gemma4", "gpt-oss", "laguna")),
        ("gemma2", {"attn_logit_softcapping": 0.0}),
        ("gemma4", {"rope.freq_base_swa": 100.0}),
        ("mistral3", {"attention.temperature_scale": 0.0}),
        ("mistral3", {"rope.scaling.yarn_log_multiplier": 0.07}),
        ("phi3", {"rope.scaling.original_context_length": 512}),
        ("smollm3", {"attention.rope_pattern": True}),
        ("spark2_5", {"rope.dimension_count_swa": 32}),
    ],
)
def test_with_another_key_they_differ(oracle, tmp_path, name, keys):
    path = DECODERS[name].but(keys).write(tmp_path / "model.gguf")
    assert replace(oracle(name), path=path).error("reference") > 5


def _gate_by_value(block):
    return {"attn_gate": (block["attention.head_count"] * 64, block.width)}


def _unused_by_readers(block):
    size = 32 if block["attention.sliding_window_pattern"] else 64
    return {
        "attn_k": (2 * size, 256),
        "attn_v": (2 * size, 256),
        "attn_k_norm.weight": Uniform((size,), 1, 2),
    }


def _with(name, part):
    return replace(DECODERS[name], block=(*DECODERS[name].block, part))


VARIANTS = {
    "gemma4-keys-in-every-block": _with("gemma4", _unused_by_readers).but({"final_logit_softcapping": None}),
    "phi3-short-table": DECODERS["phi3"].but({"rope.scaling.original_context_length": 512}),
    "glm4-for-images": DECODERS["glm4"].but({"rope.dimension_sections": [4, 6, 6, 0]}),
    "glm4moe-draft-block": DECODERS["glm4moe"].but({"block_count": 3, "nextn_predict_layers": 1}),
    "laguna-gate-by-value": _with("laguna", _gate_by_value).but(
        dict.fromkeys(["attention.sliding_window", "rope.dimension_count_swa", "rope.freq_base_swa"])
    ),
}


@pytest.mark.parametrize("case", VARIANTS.values(), ids=VARIANTS)
def test_variants_match(llama_cpp, tmp_path, case):
    require(llama_cpp, case.architecture)
    assert ask_llama_cpp(llama_cpp, case.write(tmp_path / "model.gguf"), 16).error("reference") < 1


def engine_of(case, folder):
    return Engine(quantkit.open(case.write(folder / "model.gguf")), Settings(backend="reference"))


@pytest.mark.parametrize(
    ("name", "sections", "axes"),
    [
        ("qwen2vl", [8, 12, 12, 0], [0] * 8 + [1] * 12 + [2] * 12),
        ("qwen3vl", [12, 10, 10, 0], [0, 1, 2] * 10 + [0, 0]),
    ],
)
def test_sections_give_each_pair_an_axis(tmp_path, name, sections, axes):
    engine = engine_of(DECODERS[name].but({"rope.dimension_sections": sections}), tmp_path)
    assert list(engine.architecture.rope.axes) == axes


def test_gemma4_has_no_cache_for_its_readers_and_loads_no_per_layer_table(tmp_path):
    nodes = engine_of(DECODERS["gemma4"], tmp_path).recording.nodes
    assert {node.cache.layer for node in nodes if node.cache} == {0, 1}
    assert "per_layer_token_embd.weight" not in {name for node in nodes for name in node.weights}


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("gemma4", {"attention.shared_kv_layers": 3}, "shared_kv_layers is 3.*a cache to each kind"),
        ("qwen3vl", {"rope.dimension_sections": [8, 8, 8, 8]}, "three counts and a zero"),
        ("qwen3vl", {"rope.section_order": "yxtz"}, "rope.section_order"),
        ("mistral3", {"realtime.delay_tokens": 6}, "realtime.delay_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, name, keys, message):
    with pytest.raises(quantkit.Error, match=message):
        engine_of(DECODERS[name].but(keys), tmp_path)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-experts", "gpt-oss", "mistral3"])
def test_any_cut_between_devices_leaves_it_exact(tmp_path, name):
    engine = engine_of(DECODERS[name], tmp_path)
    want = logits_in_steps(plan_of(engine, engine.new_device(REFERENCE)))
    np.testing.assert_array_equal(logits_in_steps(scattered(engine, [REFERENCE] * 3, seed=0)), want)
