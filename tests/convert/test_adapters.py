"""Checkpoints that come with a PEFT adapter."""

import json
import shutil

import numpy as np
import pytest

import quantkit
from quantkit.convert.checkpoint import Checkpoint
from quantkit.format import open_gguf
from quantkit.quantizer import source
from quantkit.sources.resolve import resolve_model
from tests.commands import run_cli
from tests.convert.adapters import ADAPTERS, RECORD, write_adapted, write_adapter
from tests.convert.checkpoints import SHARDS, edit_json, save_weights, write_checkpoint
from tests.convert.families import TOKENS, save_tensors, write_family
from tests.convert.oracles import sample
from tests.convert.test_hub import REPO, as_from_0_1_0, disconnect, failure, hub  # noqa: F401
from tests.convert.test_resolve import never
from tests.runtime.common import F16_CACHE_ERROR

RECORDED = json.loads(RECORD.read_text(encoding="utf-8"))
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model"


def adapt(folder, weights, seed=0, **settings):
    """Return what blk.0.ffn_up should become."""
    tensors = write_adapter(folder, weights, seed, target_modules=["up_proj"], **settings)
    a, b = (tensors[f"base_model.model.{UP}.lora_{x}.weight"] for x in "AB")
    return weights[f"{UP}.weight"] + 6 / 4 * b @ a


def assert_up_is(path, want, name="blk.0.ffn_up.weight"):
    with open_gguf(path) as file:
        tensor = file.tensors[name]
        np.testing.assert_allclose(
            quantkit.dequantize(tensor.data, tensor.type, backend="reference"), want, atol=1e-6
        )


@pytest.mark.parametrize("name", ADAPTERS)
def test_quantkit_computes_pefts_logits(name, model, convert, monkeypatch):
    monkeypatch.setattr(source, "PIECE_VALUES", 37 * 64)  # so that matrices are merged in several pieces
    write_adapted(model, name)
    file = convert(model)
    got = sample(quantkit.load(file.path, backend="reference", context=64).logits(TOKENS))
    np.testing.assert_allclose(got, RECORDED[name], atol=F16_CACHE_ERROR, rtol=0)
    assert "Merging the adapter" in file.stderr
    assert ("output.weight" in file.tensors) == ("output.weight" in Checkpoint(model, "").header().tensors)


@pytest.mark.parametrize(("family", "tensors"), [("qwen3moe-fp8", ["q_proj"]), ("ling", ["dense"])])
def test_fp8_weights_and_lings_tied_embedding(family, tensors, model, convert):
    weights = write_family(model, family, tie_word_embeddings=True)
    name = "blk.0.attn_output.weight" if family == "ling" else "blk.0.attn_q.weight"
    before = convert(model).tensors[name].data.view(np.float32)
    weights["model.embed_tokens.weight"] = np.zeros((1, 1))
    a, b, *_ = write_adapter(model, weights, target_modules=tensors).values()
    assert_up_is(convert(model).path, before + 6 / 4 * b @ a, name)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_some_later_variant": True}, "use_some_later_variant"),
        ({"r": 8}, "rank 8, but its tensors have 4"),
        ({"lora_alpha": "16"}, "should be a number"),
        ({"alpha_pattern": {"(": 1}}, "cannot be matched"),
        ({"use_dora": True}, "lacks lora_magnitude_vector"),
        ({"target_modules": ["v_proj"]}, "q_proj, which is not a target"),
    ],
)
def test_settings_that_cannot_be_merged(settings, words, model, refusal):
    write_adapter(model, write_checkpoint(model))
    edit_json(model / "adapter_config.json", **settings)
    assert words in refusal(model)


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("score.weight", (2, 64), "score.weight' has no place"),
        ("model.layers.0.self_attn.q_proj.lora_E", (4, 1), "lora_E"),
        ("model.layers.0.self_attn.q_proj.lora_B.weight", (64, 4), "the model needs [128, 4]"),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", (0,), "has shape [0]"),
        ("model.layers.5.self_attn.q_proj.lora_A.weight", (4, 64), "lacks lora_B"),
        ("model.embed_tokens.weight", (290, 64), "config.json implies [288, 64]"),
    ],
)
def test_tensors_that_do_not_fit(name, shape, words, model, refusal):
    tensors = write_adapter(model, write_checkpoint(model))
    tensors[f"base_model.model.{name}"] = np.ones(shape, np.float32)
    save_tensors(model / "adapter_model.safetensors", tensors)
    assert words in refusal(model)


def test_half_of_a_pair_is_refused(model, refusal):
    write_adapter(model, write_checkpoint(model))
    (model / "adapter_model.safetensors").rename(model / "adapter_model.bin")
    assert "adapter_model.bin is not read" in refusal(model)
    (model / "adapter_model.bin").rename(model / "adapter_model.safetensors")
    for name in ("model.safetensors", "config.json"):
        (model / name).unlink()
        assert "not the model that it changes" in refusal(model)


def test_the_cache_follows_the_adapter(model, cache):
    weights = write_checkpoint(model)
    want = adapt(model, weights)
    config = (model / "adapter_config.json").rename(model / "aside")
    assert_up_is(resolve_model(f"{model}:F32"), weights[f"{UP}.weight"])
    config.rename(model / "adapter_config.json")
    assert_up_is(resolve_model(f"{model}:F32"), want)
    edit_json(model / "adapter_config.json", lora_alpha=12)
    assert_up_is(resolve_model(f"{model}:F32"), 2 * want - weights[f"{UP}.weight"])
    want = adapt(model, weights, seed=1)
    assert_up_is(resolve_model(f"{model}:F32"), want)


def test_quantize_merges_too(model, convert, tmp_path):
    adapt(model, write_checkpoint(model))
    assert run_cli("quantize", model, "-o", tmp_path / "q.gguf", "--type", "Q8_0").exit_code == 0
    assert (tmp_path / "q.gguf").read_bytes() == convert(model, "Q8_0").path.read_bytes()


@pytest.mark.parametrize("base", [None, "/home/trainer/base", "models/base", REPO])
def test_on_the_hub_with_no_other_base(base, hub):  # noqa: F811
    want = adapt(
        hub.root / REPO, write_checkpoint(hub.root / REPO, sharded=True), base_model_name_or_path=base
    )
    assert_up_is(resolve_model(f"{REPO}:F32"), want)


def test_on_the_hub_an_adapter_is_not_merged_twice(hub, disconnect, convert):  # noqa: F811
    weights = write_checkpoint(tuned := hub.root / "Owner/Tuned")
    want = adapt(tuned, weights, base_model_name_or_path=REPO)
    save_weights(tuned / "model.safetensors", weights | {f"{UP}.weight": want})
    assert_up_is(resolve_model("Owner/Tuned:F32"), want)
    assert "model.safetensors" not in hub.downloads
    disconnect()
    assert_up_is(convert("Owner/Tuned").path, want)


def test_on_the_hub_a_refusal_comes_before_the_weights(hub):  # noqa: F811
    adapt(hub.root / REPO, write_checkpoint(hub.root / REPO, sharded=True), init_lora_weights="olora")
    assert "olora" in failure(REPO)
    assert not {*SHARDS, "adapter_model.safetensors"} & set(hub.downloads)


def test_a_cached_conversion_that_left_the_adapter_out_is_replaced(hub, tmp_path):  # noqa: F811
    as_from_0_1_0(resolve_model(f"{REPO}:F32"))
    shutil.rmtree(tmp_path / "downloads")
    want = adapt(hub.root / REPO, write_checkpoint(hub.root / REPO, sharded=True))
    assert_up_is(path := resolve_model(f"{REPO}:F32"), want)
    assert resolve_model(f"{REPO}:F32", never) == path
