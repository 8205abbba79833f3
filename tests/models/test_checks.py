"""What is wrong with a model is named from its headers, before any weight is loaded."""

import copy
import re

import numpy as np
import pytest

import quantkit
from quantkit.graph.weights import Weights
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from tests.commands import run_cli
from tests.tiny_models import CASES

SMALL = {"embedding_length": 32, "feed_forward_length": 32, "block_count": 3}
BITNET = 36


@pytest.fixture(autouse=True)
def nothing_loads(monkeypatch):
    monkeypatch.setattr(Weights, "read", lambda *_: pytest.fail("a weight was loaded"))


@pytest.fixture(scope="module", params=CASES)
def path(request, tmp_path_factory):
    return CASES[request.param].but(SMALL).write(tmp_path_factory.mktemp("checks") / "model.gguf")


def assert_named(file, tensors, *words):
    damaged = copy.copy(file)
    damaged.tensors = tensors
    with pytest.raises(quantkit.Error, match=".*".join(map(re.escape, ("model.gguf", *words)))):
        Engine(damaged, Settings(backend="reference"))


def test_any_missing_tensor(path):
    file = quantkit.open(path)
    optional = set() if file.architecture == "bailingmoe2" else {"output.weight"}
    for lost in file.tensors.keys() - optional:
        assert_named(file, {name: kept for name, kept in file.tensors.items() if name != lost}, "lacks", lost)


def test_any_misshapen_tensor(path):
    file = quantkit.open(path)
    for name, tensor in file.tensors.items():
        for axis in range(name == "token_embd.weight", len(tensor.shape)):  # its rows define the vocabulary
            other = copy.copy(tensor)
            other.shape = (*tensor.shape[:axis], tensor.shape[axis] - 1, *tensor.shape[axis + 1 :])
            assert_named(
                file, {**file.tensors, name: other}, name, str(list(other.shape)), str(list(tensor.shape))[1:]
            )


def assert_refused(path, *words):
    result = run_cli("run", path, "-p", "hi")
    assert (result.exit_code, result.stdout) == (1, "")
    *_, line = result.stderr.splitlines()
    assert all(word in line for word in ("model.gguf", *words)), line


@pytest.mark.parametrize(("type_id", "cause"), [(156, "unknown type id 156"), (BITNET, "BitNet")])
@pytest.mark.parametrize("name", ["blk.2.ffn_down_exps.weight", "blk.2.attn_kv_b.weight"])
def test_a_type_that_cannot_run(tmp_path, name, type_id, cause):
    path = CASES["deepseek2-older"].but(SMALL).write(tmp_path / "model.gguf")
    content, axes = bytearray(path.read_bytes()), len(quantkit.open(path).tensors[name].shape)
    content[content.index(name.encode()) + len(name) + 4 + 8 * axes] = type_id
    (damaged := tmp_path / "damaged-model.gguf").write_bytes(content)
    assert_refused(damaged, name, cause)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama-experts", "expert_used_count", 5),
        ("llama-experts", "expert_used_count", None),
        ("qwen3moe", "expert_count", 0),
        ("granitemoe", "logit_scale", 0.0),
        ("granitemoe", "logit_scale", None),
        ("granitemoe", "residual_scale", float("inf")),
        ("gemma3", "attention.sliding_window_pattern", [True]),
        ("gemma3", "rope.freq_base_swa", 1.0),
        ("bailingmoe2", "expert_gating_func", None),
        ("bailingmoe2", "expert_gating_func", 3),
        ("bailingmoe2", "expert_group_count", 4),
        ("bailingmoe2", "expert_group_count", 9),
        ("bailingmoe2", "expert_group_used_count", 4),
        ("bailingmoe2", "expert_used_count", 7),
        ("bailingmoe2", "nextn_predict_layers", 3),
        ("deepseek2", "attention.kv_lora_rank", None),
        ("deepseek2", "attention.key_length_mla", 32),
        ("deepseek2", "attention.value_length_mla", None),
        ("deepseek2", "attention.temperature_scale", 0.1),
        ("granite", "logit_scale", None),
        ("qwen35", "ssm.conv_kernel", 1),
        ("qwen35", "ssm.conv_kernel", 17),
        ("qwen35", "ssm.state_size", None),
        ("qwen35", "ssm.group_count", 3),
        ("qwen35", "full_attention_interval", 0),
        ("qwen35", "attention.recurrent_layers", [True]),
        ("granitehybrid", "ssm.inner_size", 500),
        ("lfm2", "shortconv.l_cache", None),
        ("lfm2moe", "expert_gating_func", None),
        ("nemotron_h_moe", "expert_used_count", [0, 0, 5]),
        ("nemotron_h_moe", "expert_used_count", [2, 2, 0]),
    ],
)
def test_a_key_that_cannot_be(tmp_path, name, key, value):
    case = CASES[name].but(SMALL)
    assert_refused(case.write(tmp_path / "model.gguf", metadata={f"{case.architecture}.{key}": value}), key)


def test_a_tensor_for_each_expert(tmp_path):
    tensors = {"blk.0.ffn_up.0.weight": np.zeros((32, 32), np.float32), "blk.0.ffn_up_exps.weight": None}
    path = CASES["llama-experts"].but(SMALL).write(tmp_path / "model.gguf", tensors=tensors)
    assert_refused(path, "ffn_up.0", "quantkit convert")
