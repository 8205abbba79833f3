"""PEFT folders given with --lora, against the logits that PEFT itself computes."""

import json
import shutil

import numpy as np
import pytest

import quantkit
from quantkit.convert.checkpoint import Checkpoint
from quantkit.quantizer.recipes import RECIPES
from tests.adapters.test_gguf import succeeded
from tests.convert.adapters import ADAPTERS, RECORD, write_adapter
from tests.convert.families import FAMILIES, TOKENS, write_family
from tests.convert.oracles import sample
from tests.rewriting import largest_difference, logits, values_of
from tests.runtime.common import F16_CACHE_ERROR

RECORDED = json.loads(RECORD.read_text(encoding="utf-8"))
ONLY_MERGED = {
    "dora": "DoRA",
    **dict.fromkeys(["biases", "reordered-rows-new-bias", "tied-rows"], "no plain LoRA"),
    **dict.fromkeys(
        [
            "latent-attention",
            "each-expert",
            "stacks-onto-each-expert",
            "stacks-onto-stacks",
            "ungated-stacks",
        ],
        "stack of experts, heads or streams",
    ),
}


def write_apart(folder, family, **settings):
    """The checkpoint, its GGUF file, and the adapter alone."""
    checkpoint, model, adapter = folder / "base", folder / "base.gguf", folder / "adapter"
    adapter.mkdir()
    write_adapter(adapter, write_family(checkpoint, family), **settings)
    Checkpoint(checkpoint, "base").convert(model, RECIPES["F32"])
    return checkpoint, model, adapter


def assert_pefts(name, got):
    np.testing.assert_allclose(sample(got), RECORDED[name], atol=F16_CACHE_ERROR, rtol=0)


@pytest.mark.parametrize("name", ADAPTERS)
def test_applied_or_else_merged_it_gives_pefts_logits(name, tmp_path):
    checkpoint, model, adapter = write_apart(tmp_path, ADAPTERS[name][0], **ADAPTERS[name][1])
    out = tmp_path / "merged.gguf"
    if name in ONLY_MERGED:
        with pytest.raises(quantkit.Error, match=f"{ONLY_MERGED[name]}.*convert --lora"):
            quantkit.load(model, lora=adapter)
        succeeded("convert", checkpoint, "-o", out, "--type", "F32", "--lora", adapter)
    else:
        assert_pefts(name, logits(model, TOKENS, lora=adapter))
        succeeded("quantize", model, "-o", out, "--type", "F32", "--lora", adapter)
    assert_pefts(name, logits(out, TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in FAMILIES if "fp8" not in name])
def test_each_familys_file_tells_how_it_was_converted(family, tmp_path):
    targets = ["q_proj", "k_proj", "o_proj", "q_a_proj", "qkv_proj", "query_key_value", "out_proj"]
    checkpoint, model, adapter = write_apart(tmp_path, family, target_modules=targets)
    if family.startswith("ling"):  # transformers has no such model, so quantkit derives no configuration
        with pytest.raises(
            quantkit.Error, match=r"Put the config\.json of that model in the adapter's folder"
        ):
            quantkit.load(model, lora=adapter)
        shutil.copy(checkpoint / "config.json", adapter)
    for source in (checkpoint, model):
        options = ("--type", "F32", "--lora-scaled", f"{adapter / 'adapter_model.safetensors'}:0.5")
        succeeded("quantize", source, "-o", tmp_path / f"from {source.name}.gguf", *options)
    want, got, before = map(values_of, (tmp_path / "from base.gguf", tmp_path / "from base.gguf.gguf", model))
    assert max(largest_difference(got[name], want[name]) for name in want) < 1e-6
    assert max(largest_difference(before[name], want[name]) for name in want) > 1e-2


def test_scales_add_up(tmp_path):
    _, model, adapter = write_apart(tmp_path, ADAPTERS["plain"][0], **ADAPTERS["plain"][1])
    assert_pefts("plain", logits(model, TOKENS, lora=[(adapter, 1.5), (str(adapter), -0.5)]))


def test_another_models_adapter_is_refused(tmp_path):
    _, model, adapter = write_apart(tmp_path, "qwen2")
    write_adapter(adapter, write_family(tmp_path / "other", "qwen2", hidden_size=128))
    with pytest.raises(quantkit.Error, match="Check that the adapter was trained on this model"):
        quantkit.load(model, lora=adapter)
