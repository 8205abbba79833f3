"""`convert --keep-mtp`, and the heads that conversion keeps anyway."""

import numpy as np
import pytest

import quantkit
from tests.commands import run_cli
from tests.convert.checkpoints import edit_json
from tests.convert.families import FAMILIES, save_tensors, write_family
from tests.runtime.drafts import values_of


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model"


def nemotron_head(weights):
    head = {f"mtp.layers.0.{name}.weight": np.full(64, n + 2.0) for n, name in enumerate(("enorm", "hnorm"))}
    head |= {
        "mtp.layers.0.eh_proj.weight": np.eye(64, 128),
        "mtp.layers.1.final_layernorm.weight": np.ones(64),
    }
    for own, like in ((0, 2), (1, 4)):
        prefix = f"backbone.layers.{like}."
        head |= {
            n.replace(prefix, f"mtp.layers.{own}."): w for n, w in weights.items() if n.startswith(prefix)
        }
    return {name: values.astype(np.float32) for name, values in head.items()}


@pytest.mark.parametrize(
    ("name", "sources"),
    [
        ("deepseek-v3", {"nextn.eh_proj": "model.layers.2.eh_proj", "nextn.hnorm": "model.layers.2.hnorm"}),
        ("qwen3next", {"nextn.eh_proj": "mtp.fc", "attn_v": "mtp.layers.0.self_attn.v_proj"}),
        ("nemotron_h_moe", {"nextn.hnorm": "mtp.layers.0.hnorm", "post_attention_norm": "mtp.layers.1.norm"}),
    ],
)
def test_a_head_is_kept_on_request(name, sources, model, tmp_path):
    weights = write_family(model, name)
    if name == "nemotron_h_moe":
        save_tensors(model / "model.safetensors", weights := weights | nemotron_head(weights))
        edit_json(model / "config.json", num_nextn_predict_layers=1)
    for path, flags in (
        (plain := tmp_path / "plain.gguf", []),
        (kept := tmp_path / "kept.gguf", ["--keep-mtp"]),
    ):
        result = run_cli("convert", model, "-o", path, "--type", "F32", *flags)
        assert result.exit_code == 0, result.stderr
    values, block = values_of(kept), FAMILIES[name]["num_hidden_layers"]
    for ours, theirs in sources.items():
        np.testing.assert_array_equal(values[f"blk.{block}.{ours}.weight"], weights[f"{theirs}.weight"])
    without, with_head = (quantkit.load(path, backend="reference") for path in (plain, kept))
    assert with_head._engine.head
    assert not without._engine.head
    np.testing.assert_array_equal(with_head.logits([1, 2, 3]), without.logits([1, 2, 3]))


def test_asking_for_a_head_that_is_not_there_is_refused(model, tmp_path):
    write_family(model, "lfm2")
    result = run_cli("convert", model, "-o", tmp_path / "m.gguf", "--keep-mtp")
    assert result.exit_code == 1
    assert "no draft head" in result.stderr
