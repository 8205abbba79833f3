"""`dequant` to a checkpoint folder. tests/torch/test_export.py loads such folders in transformers."""

import json

import numpy as np
import pytest

from quantkit.convert.export import tensors
from quantkit.convert.weights import find_weights
from quantkit.format import open_gguf
from quantkit.reference.decode import decode
from tests.commands import run_cli
from tests.convert.checkpoints import write_checkpoint
from tests.convert.families import write_family
from tests.tiny_decoders import DECODERS
from tests.tiny_models import CASES, write_llama


def dequant(model, out, *options):
    return run_cli("dequant", model, "-o", out, "--backend", "reference", *options)


def exported(model, out, *options):
    result = dequant(model, out, *options)
    assert result.exit_code == 0, result.stderr
    return out


def values_of(folder):
    return {name: w.read(0, w.row_count).reshape(w.shape) for name, w in find_weights(folder).items()}


@pytest.fixture
def small_pieces(monkeypatch):
    """So that every matrix is cut, as a real one is."""
    monkeypatch.setattr(tensors, "PIECE_VALUES", 1500)


@pytest.mark.parametrize("name", ["mixtral", "gemma3", "granitemoe-shared", "deepseek-v2", "qwen3next"])
def test_a_checkpoint_comes_back_as_it_was(name, convert, tmp_path, small_pieces):
    write_family(tmp_path / "first", name)
    got, want = (
        values_of(exported(convert(tmp_path / "first").path, tmp_path / "back")),
        values_of(tmp_path / "first"),
    )
    assert got.keys() == {name for name in want if not name.startswith("mtp.")}
    for key, values in got.items():
        np.testing.assert_allclose(values, want[key], rtol=0, atol=1e-6, err_msg=key)


@pytest.mark.parametrize("name", ["qwen35", "gpt-oss"])
def test_converting_the_folder_gives_the_files_values(name, convert, tmp_path, small_pieces):
    first = open_gguf((CASES | DECODERS)[name].write(tmp_path / "m.gguf", types="Q4_0"))
    again = convert(exported(first.path, tmp_path / "back", "--shard-size", "1MB", "--verify"))
    assert (tmp_path / "back" / "model.safetensors.index.json").exists()
    assert again.tensors.keys() == first.tensors.keys()
    for key, tensor in first.tensors.items():
        got, want = (decode(one.data, one.ggml_type) for one in (again.tensors[key], tensor))
        np.testing.assert_allclose(got, want, rtol=1e-6, err_msg=key)
    for key in ("tokens", "token_type", "merges", "eos_token_id"):
        assert again.metadata[f"tokenizer.ggml.{key}"] == first.metadata[f"tokenizer.ggml.{key}"]
    assert again.metadata["tokenizer.chat_template"] == first.metadata["tokenizer.chat_template"]


def test_llama_3s_settings_are_found_again_in_their_table(convert, tmp_path):
    scaling = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 6.0, "rope_theta": 5e5}
    sizes = {"head_dim": 64, "max_position_embeddings": 131072}
    write_checkpoint(tmp_path / "first", **sizes, rope_scaling=scaling)
    exported(convert(tmp_path / "first").path, f"{tmp_path}/Llama-3.2/", "--dtype", "bf16")
    config = json.loads((folder := tmp_path / "Llama-3.2").joinpath("config.json").read_bytes())
    assert (config["rope_parameters"], config["dtype"]) == (scaling, "bfloat16")
    assert {(len(w.shape), w.dtype) for w in find_weights(folder).values()} == {(1, "F32"), (2, "BF16")}


SMALL = {"layers": 1, "width": 64, "ffn": 64, "heads": 2, "key_length": 32}


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"rope_freqs": True}, [], "cannot state its RoPE frequencies"),
        ({"metadata": {"llama.attention.scale": 0.5}}, [], "cannot state its scale of attention"),
        ({"tensors": {"output.bias": np.ones(512, np.float32)}}, [], "output.bias"),
        ({"tensors": {"output.weight": np.full((512, 64), 1e5, np.float32)}}, ["--dtype", "f16"], "infinite"),
        ({}, ["--tensor", "blk.*"], "Leave --tensor out"),
    ],
)
def test_what_would_be_another_model_is_refused_and_leaves_nothing(changes, options, message, tmp_path):
    result = dequant(write_llama(tmp_path / "m.gguf", **SMALL, **changes), tmp_path / "back", *options)
    assert result.exit_code
    assert message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["m.gguf"]


def test_another_architecture_and_a_folder_in_use_are_refused(tmp_path, cache):
    write_family(tmp_path / "ling", "ling")
    assert "architecture bailingmoe2" in dequant(tmp_path / "ling", tmp_path / "back").stderr
    assert not list(tmp_path.rglob("*.gguf"))
    assert "is not empty: it has config.json" in dequant("absent.gguf", tmp_path / "ling").stderr
    assert "--shard-size is for" in dequant("absent.gguf", tmp_path / "a.npy", "--shard-size", "1GB").stderr
