"""Checkpoints in GPTQ, AWQ, FP8 and compressed-tensors."""

import json

import numpy as np
import pytest

from quantkit.quantizer import source
from tests.convert.checkpoints import edit_json, write_checkpoint
from tests.convert.families import write_family
from tests.convert.packers import LAYOUTS, RECORD, SHAPE, UNRECORDED, digest, save_tensors
from tests.rewriting import values_of

EVERY_LAYOUT = LAYOUTS | UNRECORDED
UP = "model.layers.0.mlp.up_proj."


def write_pair(folder, layout, family=None, config=None, change=lambda tensors: tensors):
    """A quantized checkpoint, and one with its values as floats."""
    for name in ("plain", "quantized"):
        weights = write_family(folder / name, family) if family else write_checkpoint(folder / name)
    plain, packed = dict(weights), dict(weights)
    for seed, name in enumerate(name for name in weights if name.endswith("proj.weight")):
        plain[name], tensors, _ = layout.make(packed.pop(name).shape, seed)
        packed |= {name.removesuffix("weight") + suffix: array for suffix, array in tensors.items()}
    save_tensors(folder / "plain" / "model.safetensors", plain)
    save_tensors(folder / "quantized" / "model.safetensors", change(packed))
    edit_json(folder / "quantized" / "config.json", quantization_config=config or layout.config)
    return folder / "plain", folder / "quantized"


def assert_alike(convert, plain, quantized):
    want, got = (values_of(convert(folder).path) for folder in (plain, quantized))
    assert got.keys() == want.keys()
    for name, values in want.items():
        np.testing.assert_array_equal(got[name], values, name)


@pytest.mark.parametrize("name", LAYOUTS)
def test_our_samples_are_packed_as_the_makers_code_packs_them(name):
    assert digest(LAYOUTS[name].make(SHAPE)[1]) == json.loads(RECORD.read_text(encoding="utf-8"))[name]


@pytest.mark.parametrize("name", EVERY_LAYOUT)
def test_it_converts_to_the_values_that_it_stands_for(name, tmp_path, convert, monkeypatch):
    monkeypatch.setattr(source, "PIECE_VALUES", 37 * 64)  # pieces then start inside words and blocks
    assert_alike(convert, *write_pair(tmp_path, EVERY_LAYOUT[name]))


def test_experts_and_the_biases_of_zero_that_autogptq_adds(tmp_path, convert):
    def with_bias(tensors):
        return tensors | {"model.layers.0.mlp.experts.1.down_proj.bias": np.zeros(64, np.float16)}

    assert_alike(convert, *write_pair(tmp_path, LAYOUTS["gptq-4"], "qwen3moe", change=with_bias))


@pytest.mark.parametrize(("method", "suffix"), [("fp8", "_scale_inv"), ("fbgemm_fp8", "_scale")])
def test_fp8_without_blocks_and_with_scales_for_activations(method, suffix, tmp_path, convert):
    def renamed(tensors):
        unneeded = (f"{UP}input_scale", f"{UP}activation_scale", "model.layers.0.self_attn.k_scale")
        own = {name.replace("_scale", suffix): array for name, array in tensors.items()}
        return own | dict.fromkeys(unneeded, np.array(0.5, np.float32))

    layout = LAYOUTS["fp8-tensor" if method == "fp8" else "fp8-channel"]
    config = {"quant_method": method, "activation_scheme": "static"}
    assert_alike(convert, *write_pair(tmp_path, layout, config=config, change=renamed))


def test_each_matrix_finds_its_own_group_of_settings(tmp_path, convert):
    groups = {
        name: LAYOUTS[name].config["config_groups"]["group_0"] for name in ("packed-8-channel", "packed-4")
    }
    config = LAYOUTS["packed-4"].config | {"config_groups": groups}
    assert_alike(convert, *write_pair(tmp_path, LAYOUTS["packed-4"], config=config))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("awq", {"version": "gemv"}, "the layout 'gemv'"),
        ("awq", {"bits": 8}, "bits = 8"),
        ("awq", {"group_size": 64}, "scales' has shape"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "the layout 'marlin'"),
        ("packed-4", {"format": "marlin-24"}, "the format 'marlin-24'"),
        ("packed-4", {"transform_config": {"config_groups": {"R4": {}}}}, "transform_config"),
        ("packed-4", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("packed-4", LAYOUTS["packed-8-channel"].config, "num_bits"),
        ("fp8-channel", LAYOUTS["fp8-block"].config, "weight_scale' has shape"),
    ],
)
def test_other_settings_are_refused(name, changes, words, tmp_path, refusal):
    assert words in refusal(write_pair(tmp_path, LAYOUTS[name], config=LAYOUTS[name].config | changes)[1])


@pytest.mark.parametrize(
    ("name", "suffix", "array", "words"),
    [
        ("gptq-4", "qzeros", None, "has no qzeros tensor"),
        ("gptq-4", "g_idx", np.full(64, 2, np.int32), "groups that have no scale"),
        ("gptq-4", "qweight", np.zeros((8, 96), np.float32), "not I32"),
        ("awq", "qzeros", np.zeros((2, 5), np.int32), "does not fit that of its scales"),
        ("packed-4", "weight_shape", np.array([96, -64]), "stated shape"),
        ("packed-4-asymmetric", "weight_zero_point", None, "has no _zero_point tensor"),
        ("nvfp4", "weight_global_scale", None, "has no _global_scale tensor"),
    ],
)
def test_damaged_parts_are_named(name, suffix, array, words, tmp_path, refusal):
    def damaged(tensors):
        return {key: one for key, one in (tensors | {UP + suffix: array}).items() if one is not None}

    assert words in refusal(write_pair(tmp_path, LAYOUTS[name], change=damaged)[1])


def test_a_rotated_checkpoint_is_refused(folder, refusal):
    (folder / "hadamard_packing.json").write_text("{}")
    assert "rotated weights" in refusal(folder)
