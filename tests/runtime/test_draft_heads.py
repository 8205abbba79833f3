"""Draft heads: their logits, their files, their memory and their cache."""

import json

import numpy as np
import pytest

import quantkit
from quantkit.format import open_gguf
from tests.adapters.test_gguf import write_adapter
from tests.commands import run_cli
from tests.runtime.common import F16_CACHE_ERROR, some_tokens
from tests.runtime.drafts import HEADS, guesses, values_of
from tests.tiny_models import CASES

TOKENS = some_tokens(70)


def rms(x, gain):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5) * gain


@pytest.mark.parametrize("name", HEADS)
def test_a_head_against_llama_cpp(llama_cpp, tmp_path, name):
    """NumPy joins embeddings and states. llama.cpp gives the states, and runs the block as a model.

    With the identity for an output matrix, a model's logits are its final states.
    """
    case, identity = HEADS[name], np.eye(512, 256, dtype=np.float32)
    weights = values_of(path := case.write(tmp_path / "m.gguf"))
    index = case.keys["block_count"] - 1
    block = {key.split(".", 2)[2]: value for key, value in weights.items() if key.startswith(f"blk.{index}.")}

    def states(case, tokens, tensors):
        own = case.write(tmp_path / "own.gguf", tensors=tensors | {"output.weight": identity})
        return llama_cpp.logits(own, tokens, kv_type="F16")[:, :256]

    keys = {"block_count": index, "nextn_predict_layers": None}
    keys |= {
        key: value[:index]
        for key, value in case.keys.items()
        if isinstance(value, list) and "rope" not in key
    }
    tokens = [*TOKENS[:-1], 5]
    hidden = np.vstack([np.zeros(256), states(case.but(keys), tokens[:-1], {})])

    gain = block.pop("layer_output_norm.weight" if name == "bailingmoe2" else "nextn.shared_head_norm.weight")
    parts = {f"blk.0.{key}": value for key, value in block.items() if not key.startswith("nextn.")}
    keys |= {"block_count": 1} | dict.fromkeys(case.keys.keys() & {"leading_dense_block_count"}, 0)
    if name.startswith("qwen"):  # llama.cpp wants a recurrent block too, and this one adds nothing
        keys["block_count"], parts = 2, {key.replace("0", "1", 1): value for key, value in parts.items()}
        parts |= {k: 0 * v for k, v in weights.items() if k.startswith(("blk.0.ssm_out", "blk.0.ffn_down"))}
    elif name == "nemotron_h_moe":
        keys |= {"block_count": 3, "attention.head_count_kv": [0, 2, 0], "feed_forward_length": [0, 0, 256]}
        parts = {
            f"blk.{1 if key.startswith('blk.0.attn') else 2}{key[5:]}": value for key, value in parts.items()
        }
        parts["blk.2.attn_norm.weight"] = parts.pop("blk.2.post_attention_norm.weight")
        parts["blk.0.ssm_out.weight"] = 0 * weights["blk.0.ssm_out.weight"]
    want = []
    for further in (9, None):
        embedded = rms(weights["token_embd.weight"][tokens], block["nextn.enorm.weight"])
        table = np.zeros((512, 256), np.float32)
        joined = np.hstack([embedded, rms(hidden, block["nextn.hnorm.weight"])])
        table[: len(tokens)] = joined @ block["nextn.eh_proj.weight"].T
        outer = {"token_embd.weight": table, "output_norm.weight": np.ones(256, np.float32)}
        own = states(case.but(keys), range(len(tokens)), parts | outer)[-1]
        own = rms(own - own.mean() * (name == "nemotron_h_moe"), gain)
        want.append(weights["output.weight"] @ own)
        tokens, hidden = [*tokens, further], np.vstack([hidden, own])
    got = guesses(quantkit.load(path, backend="reference"), TOKENS, further=[9])
    np.testing.assert_allclose(got, want, rtol=0, atol=F16_CACHE_ERROR)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model with its head, the same without, and the head alone."""
    folder, case = tmp_path_factory.mktemp("heads"), HEADS["qwen35"]
    whole = case.write(folder / "whole.gguf")
    trunk = [name for name in open_gguf(whole).tensors if name.startswith(("blk.0.", "blk.1."))]
    head = case.write(folder / "head.gguf", tensors=dict.fromkeys(trunk))
    return whole, CASES["qwen35"].write(folder / "model.gguf"), head


def test_a_head_in_a_file_of_its_own(files, tmp_path):
    whole, bare, head = files
    want = guesses(quantkit.load(whole), TOKENS)
    np.testing.assert_array_equal(guesses(quantkit.load(bare, draft=head), TOKENS), want)
    assert not quantkit.load(bare)._engine.head
    for source, name in ((bare, "m.gguf"), (head, "mtp-m.gguf")):
        (tmp_path / name).write_bytes(source.read_bytes())
    np.testing.assert_array_equal(guesses(quantkit.load(tmp_path / "m.gguf"), TOKENS), want)
    assert not quantkit.load(tmp_path / "m.gguf", spec_type="none")._engine.head


def test_the_head_of_another_model_is_refused(files, tiny):
    with pytest.raises(quantkit.Error, match="head of a 2-layer qwen35"):
        quantkit.load(tiny, draft=files[2])


def test_a_damaged_head_stops_the_model_only_if_it_was_asked_for(tmp_path, caplog):
    path = HEADS["qwen35"].write(tmp_path / "m.gguf", tensors={"blk.2.nextn.hnorm.weight": None})
    assert not quantkit.load(path)._engine.head
    assert "Not using the draft head" in caplog.text
    with pytest.raises(quantkit.Error, match="hnorm"):
        quantkit.load(path, spec_type="draft-mtp")


def test_plan_counts_what_drafts(files):
    def planned(path, *flags):
        result = run_cli(
            "plan", path, "--json", "--ram", "8GiB", "--ram-bandwidth", "60GB", "-c", "256", *flags
        )
        return json.loads(result.stdout)["devices"][0]

    whole, bare, head = files
    none, own, apart = planned(whole, "--spec-type", "none"), planned(whole), planned(bare, "-md", head)
    block = sum(one.nbytes for name, one in open_gguf(whole).tensors.items() if name.startswith("blk.2."))
    assert own == apart
    assert own["weight_bytes"] - none["weight_bytes"] == pytest.approx(block, rel=0.01)
    assert own["kv_cache_bytes"] == 2 * none["kv_cache_bytes"]
    assert planned(bare, "-md", bare)["work_bytes"] > none["work_bytes"] + none["weight_bytes"]


def test_the_heads_cache_comes_back_with_a_prefix(tmp_path):
    """But for one cell, whose state was not kept."""
    path, tokens = HEADS["deepseek2"].write(tmp_path / "m.gguf"), some_tokens(200)
    first = quantkit.load(path, prompt_cache=tmp_path / "prefixes")
    want = guesses(first, tokens)
    first._engine._cache._archive.folder.flush()
    for model in (quantkit.load(path, prompt_cache=tmp_path / "prefixes"), first):
        assert model._engine.begin(tokens[:193]) == 192
        model._engine.next_logits(tokens[:193])
        assert np.abs(guesses(model, tokens) - want).max() < 0.1 * want.std()


def test_an_adapter_reaches_the_head_through_the_models_states(files, tmp_path):
    stems, keys = ["blk.1.attn_v", "blk.2.attn_v", "output"], {"general.architecture": "qwen35"}
    sums = write_adapter(adapter := tmp_path / "a.gguf", files[0], stems, keys=keys)
    values = values_of(files[0])
    merged = HEADS["qwen35"].write(tmp_path / "m.gguf", tensors={n: values[n] + sums[n] for n in sums})
    got, want = quantkit.load(files[0], lora=adapter), quantkit.load(merged)
    np.testing.assert_allclose(guesses(got, TOKENS), guesses(want, TOKENS), rtol=0, atol=F16_CACHE_ERROR)
