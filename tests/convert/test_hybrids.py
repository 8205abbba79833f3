"""What is particular to checkpoints with recurrent layers. `test_families.py` checks their numbers."""

import subprocess
import sys

import numpy as np
import pytest

from quantkit.convert.checkpoint import Checkpoint
from quantkit.models import architectures
from tests.convert.adapters import write_adapter
from tests.convert.checkpoints import byte_level_tokenizer, edit_json, write_json
from tests.convert.families import FAMILIES, save_tensors, write_family
from tests.text.test_pretokenizers import BYTES, split, tokenizer_json
from tests.tiny_models import write_llama

_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_START = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_LLAMA3 = _START + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_QWEN35 = _START + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = "|".join(r"[^\r\n\p{L}\p{N}]?" + word for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*"))
_TEKKEN += r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model"


def test_every_architecture_that_runs_also_converts():
    """tests/torch/test_coverage.py demands a case for each."""
    assert architectures("checkpoint") == architectures()


@pytest.mark.parametrize(
    "command", [("plan", "--ram", "1GiB"), ("run", "-p", "a", "-n", "1", "--backend", "reference")]
)
def test_a_gguf_file_needs_nothing_of_conversion(command, tmp_path):
    path = write_llama(tmp_path / "m.gguf", layers=1, width=32, ffn=32)
    arguments = [sys.executable, "-X", "importtime", "-m", "quantkit", command[0], path, *command[1:]]
    done = subprocess.run(arguments, capture_output=True, encoding="utf-8", errors="replace", check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "quantkit.models.decoder" in imported
    assert not imported & {"gguf", "quantkit.models.mapping", "quantkit.convert.checkpoint"}


@pytest.mark.parametrize("is_stated", [False, True])
@pytest.mark.parametrize("is_stored", [False, True])
def test_the_tensors_decide_whether_there_is_a_draft_head(is_stated, is_stored, model, convert):
    name = "qwen35-vision-drafts"
    weights = {n: w for n, w in write_family(model, name).items() if is_stored or not n.startswith("mtp.")}
    save_tensors(model / "model.safetensors", weights)
    text = FAMILIES[name]["text_config"] | {"mtp_num_hidden_layers": int(is_stated)}
    edit_json(model / "config.json", text_config=text)
    file = convert(model)
    assert ("blk.4.nextn.eh_proj.weight" in file.tensors) == is_stored
    assert file.metadata["qwen35.block_count"] == 4 + is_stored

    (model / "model.safetensors").unlink()
    write_json(
        model / "model.safetensors.index.json", {"weight_map": dict.fromkeys(weights, "a.safetensors")}
    )
    assert list(Checkpoint(model, "model").header().tensors) == list(file.tensors)


def test_nemotron_as_transformers_holds_it_and_with_a_draft_head(model, convert):
    weights = write_family(model, "nemotron_h_moe")
    want = convert(model).path.read_bytes()
    for module in ("backbone.layers.1.mixer.experts", "backbone.layers.4.mixer.experts"):
        for part in ("up_proj", "down_proj"):
            weights[f"{module}.{part}"] = np.stack(
                [weights.pop(f"{module}.{n}.{part}.weight") for n in range(8)]
            )
    weights["mtp.layers.0.enorm.weight"] = np.ones(64, np.float32)
    save_tensors(
        model / "model.safetensors", {n.replace("backbone.", "model."): w for n, w in weights.items()}
    )
    edit_json(
        model / "config.json",
        hybrid_override_pattern=None,
        num_hidden_layers=None,
        layers_block_type=["linear_attention", "moe", "full_attention", "linear_attention", "moe"],
        time_step_limit=[0.0, {"__float__": "Infinity"}],
        num_nextn_predict_layers=1,
    )
    assert convert(model).path.read_bytes() == want


def test_the_first_lfm2_lists_its_attention_by_index(model, convert):
    write_family(model, "lfm2")
    want = convert(model).path.read_bytes()
    edit_json(model / "config.json", layer_types=None, full_attn_idxs=[1])
    assert convert(model).path.read_bytes() == want


@pytest.mark.parametrize(("name", "kind"), [("granite-4", "nope"), ("granitehybrid", "rope")])
def test_granite_4_says_itself_whether_it_has_rope(name, kind, model, convert):
    """llama.cpp's converter goes by whether there is Mamba-2."""
    write_family(model, name, position_embedding_type=kind)
    file = convert(model)
    assert file.metadata[f"{file.architecture}.rope.scaling.finetuned"] == (kind == "rope")


@pytest.mark.parametrize(
    ("name", "pattern", "whole_words", "family"),
    [
        ("qwen35", _QWEN35, False, "qwen35"),
        ("lfm2", _LLAMA3, True, "lfm2"),
        ("granitehybrid", _LLAMA3, False, "dbrx"),
        ("nemotron_h", _TEKKEN, True, "pixtral"),
    ],
)
def test_a_splitting_rule_gets_llama_cpps_name(name, pattern, whole_words, family, model, convert):
    write_family(model, name)
    edit_json(
        model / "tokenizer.json",
        pre_tokenizer=tokenizer_json(split(pattern), BYTES)["pre_tokenizer"],
        model=byte_level_tokenizer()["model"] | {"ignore_merges": whole_words},
    )
    assert convert(model).metadata["tokenizer.ggml.pre"] == family


def test_an_adapter_that_fits_both_stacks_is_refused(model, refusal):
    weights = write_family(model, "nemotron_h_moe")
    write_adapter(
        model, weights, target_modules=[], target_parameters=["experts.up_proj", "experts.down_proj"]
    )
    square = np.zeros((64, 64), np.float32)
    save_tensors(
        model / "model.safetensors", {n: square if ".experts." in n else w for n, w in weights.items()}
    )
    edit_json(model / "config.json", moe_intermediate_size=64)
    module = "base_model.model.model.layers.1.mixer.experts"
    factors = {f"{module}.lora_A.weight": square[:32], f"{module}.lora_B.weight": square[:, :32]}
    save_tensors(model / "adapter_model.safetensors", factors)
    assert "fits both stacks" in refusal(model)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("qwen35", {"linear_num_value_heads": 5}, "5 value heads cannot share 2"),
        ("qwen35", {"linear_num_value_heads": 1 << 30}, "cannot share"),
        ("qwen35", {"linear_value_head_dim": 32}, "linear_value_head_dim"),
        ("qwen35", {"layer_types": ["sliding_attention"] * 4}, "'sliding_attention'"),
        ("qwen35", {"layer_types": ["full_attention"]}, "types of 1 layers, but has 4"),
        ("qwen35", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen35", {"rope_parameters": {"mrope_section": [1, 4, 3]}}, "mrope_section"),
        ("qwen3next", {"num_hidden_layers": 1 << 30}, "claims"),
        ("qwen3next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2moe", {"routed_scaling_factor": 2}, "routed_scaling_factor"),
        ("granitemoe-4", {"position_embedding_type": "nope"}, "neither RoPE nor Mamba-2"),
        ("granitehybrid", {"mamba_expand": 4}, "mamba_expand"),
        ("granitehybrid", {"mamba_n_heads": 6}, "6 Mamba heads"),
        ("granitehybrid", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act"),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, "'X'"),
        ("nemotron_h_moe", {"hybrid_override_pattern": "ME-"}, "dense layers among"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_before_the_weights_are_needed(name, changes, words, model, refusal):
    model.mkdir()
    write_json(model / "config.json", FAMILIES[name] | changes)
    assert words in refusal(model)
