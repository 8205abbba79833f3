import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.commands import run_cli
from tests.convert.checkpoints import SHARDS, edit_json, save_weights, write_checkpoint

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
YARN = {"rope_type": "yarn", "factor": 4}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"architectures": ["GPT2LMHeadModel"]},
            "'GPT2LMHeadModel'; quantkit converts BailingMoeV2ForCausalLM, ",
        ),
        ({"architectures": None, "model_type": "gpt2"}, "'gpt2'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "already quantized"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"residual_multiplier": 0.2}, "residual_multiplier"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": {"factor": 2}}, "factor = 2"),
        ({"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ({"rope_scaling": YARN | {"beta_fast": 16}}, "beta_fast"),
        ({"rope_scaling": YARN | {"attention_factor": 1.0}}, "attention_factor"),
        ({"rope_scaling": YARN | {"mscale_all_dim": 1.0}}, "mscale_all_dim"),
        ({"rope_parameters": {"full_attention": {}}}, "full_attention"),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
        ({"hidden_size": "64"}, "'hidden_size' should be a positive whole number"),
        ({"num_attention_heads": 0}, "'num_attention_heads' should be"),
        ({"rope_theta": float("nan")}, "'rope_theta' should be"),
        ({"num_key_value_heads": 3}, "evenly"),
        ({"num_key_value_heads": 4}, "shape [32, 64], but config.json implies [64, 64]"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"num_hidden_layers": 3}, "lacks the tensor for blk.2.attn_norm.weight"),
        ({"num_hidden_layers": 2**30}, "layers for 21 tensors"),
        ({"vocab_size": 2**30}, "1,073,741,824 tokens"),
        ({"vocab_size": 100}, "only 100 tokens"),
    ],
)
def test_configurations_that_cannot_be_kept(changes, words, folder, refusal):
    edit_json(folder / "config.json", **changes)
    line = refusal(folder)
    assert words in line
    assert str(folder) in line


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
)
@pytest.mark.parametrize(
    ("content", "words"),
    [(LFS_POINTER, "git lfs pull"), (b"<!DOCTYPE html><p>", "web page"), (b"", "empty"), (b"\xff" * 99, "")],
    ids=["lfs", "html", "empty", "noise"],
)
def test_failed_downloads(name, content, words, folder, refusal):
    (folder / name).write_bytes(content)
    line = refusal(folder)
    assert words in line
    assert str(folder / name) in line


@pytest.mark.parametrize("content", ['{"a": ', "[]", "[" * 100_000], ids=["cut", "list", "deep"])
def test_a_config_that_is_no_json_object(content, folder, refusal):
    (folder / "config.json").write_text(content)
    assert "JSON" in refusal(folder)


@pytest.mark.parametrize("length", [4, 100, -1])
def test_truncated_weights(length, folder, refusal):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    line = refusal(folder)
    assert "incomplete" in line
    assert f"it has {path.stat().st_size:,}" in line


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data_offsets": [-8, 8]}, "malformed"),
        ({"data_offsets": [0, 256]}, "overlap"),
        ({"data_offsets": [0, 0]}, "does not match its shape"),
        ({"shape": "64"}, "malformed"),
        ({"shape": [64.0]}, "malformed"),
        ({"dtype": "F8_E4M3"}, "unquantized checkpoint"),
    ],
)
def test_damaged_tensor_entries(change, words, folder, refusal):
    raw = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    entries = json.loads(raw[8:end])
    entries["model.norm.weight"] |= change
    header = json.dumps(entries).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + raw[end:])
    assert words in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file(name, folder, refusal):
    (folder / name).unlink()
    assert f"has no {name.removeprefix('model')}" in refusal(folder)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard(has_index, tmp_path, refusal):
    write_checkpoint(tmp_path / "model", sharded=True)
    (tmp_path / "model" / SHARDS[1]).unlink()
    if not has_index:
        (tmp_path / "model" / "model.safetensors.index.json").unlink()
    assert f"shards missing: {SHARDS[1]}" in refusal(tmp_path / "model")


@pytest.mark.parametrize(
    "name", ["../{name}/model.safetensors", "{path}/model.safetensors", "..\\a.safetensors", 7]
)
def test_an_index_cannot_lead_out_of_its_folder(name, folder, tmp_path, refusal):
    write_checkpoint(tmp_path / "model", sharded=True)
    name = name.format(name=folder.name, path=folder) if isinstance(name, str) else name
    edit_json(tmp_path / "model" / "model.safetensors.index.json", weight_map={"lm_head.weight": name})
    assert "in the same folder" in refusal(tmp_path / "model")


def test_shards_without_an_index_or_in_another_letter_case_convert(tmp_path, convert):
    model = tmp_path / "model"
    write_checkpoint(model, sharded=True)
    want = convert(model).path.read_bytes()
    (model / SHARDS[1]).rename(model / SHARDS[1].upper())
    save_file({"stray": np.zeros(1)}, model / "consolidated.safetensors")
    assert convert(model).path.read_bytes() == want
    (model / "model.safetensors.index.json").unlink()
    assert convert(model).path.read_bytes() == want


def test_a_tensor_of_another_architecture(folder, refusal):
    weights = write_checkpoint(folder) | {"model.layers.0.self_attn.q_norm.weight": np.ones(16)}
    save_weights(folder / "model.safetensors", weights)
    assert "q_norm.weight' has no place" in refusal(folder)


def test_an_untied_model_without_its_output(folder, refusal):
    write_checkpoint(folder, tie_word_embeddings=True)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    assert "lacks the tensor for output.weight" in refusal(folder)


@pytest.mark.parametrize(("value", "words"), [(np.nan, "NaN"), (1e6, "Use BF16 or F32")])
def test_a_bad_value_names_its_tensor_and_keeps_the_earlier_output(value, words, folder, tmp_path):
    weights = write_checkpoint(folder)
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] = value
    save_weights(folder / "model.safetensors", weights)
    (tmp_path / "out.gguf").write_bytes(b"earlier")
    result = run_cli("convert", folder, "-o", tmp_path / "out.gguf")
    assert result.exit_code == 1
    assert "layers.1.mlp.up_proj" in result.stderr
    assert words in result.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir() if path.is_file()] == [b"earlier"]


def test_a_full_disk_is_found_before_the_work(folder, refusal, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**9, free=1000))
    assert "No space left" in refusal(folder)


def test_arguments_that_cannot_be_used(folder, refusal, convert):
    assert "F32, F16, BF16, Q8_0, Q6_K" in refusal(folder, "--type", "Q4_K_XL")
    assert "IQ3_XS needs importance" in refusal(folder, "--type", "iq3_xs")
    assert "Drop one" in refusal(f"{folder}:Q4_0", "--type", "F16")
    assert "not a checkpoint folder" in refusal(convert(folder).path)
    assert "does not exist" in refusal(folder / "typo")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "absent/out.gguf", "."])
def test_outputs_that_cannot_be_written(name, folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = run_cli("convert", folder, "-o", folder / name)
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
