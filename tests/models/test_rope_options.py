"""Which RoPE scaling is in force, and what start-up says about it."""

import logging

import numpy as np
import pytest

import quantkit
from quantkit.models.config import Config
from quantkit.runtime.options.settings import Settings
from tests.commands import run_cli
from tests.runtime.common import some_tokens
from tests.tiny_models import CASES, YARN

PLAIN = dict.fromkeys(YARN)
LINEAR = {**PLAIN, "rope.scaling.factor": 4.0}
SMALL = {"embedding_length": 32, "feed_forward_length": 32}


@pytest.mark.parametrize(
    ("keys", "options", "in_force"),
    [
        (PLAIN, {"context": 2048, "rope_scaling": "yarn"}, "yarn, 4 x 512"),
        (PLAIN, {"context": 2048, "rope_scaling": "linear"}, "linear, 4 x 512"),
        (PLAIN, {"context": 2048, "rope_scale": 4}, "linear, 4 x 512"),
        (PLAIN, {"context": 256, "rope_scaling": "yarn"}, "yarn, 1 x 512"),
        (
            PLAIN,
            {"context": 133_072, "rope_scaling": "yarn", "yarn_orig_ctx": 32_768},
            "yarn, 4.06104 x 32,768",
        ),
        ({"rope.scaling.factor": 1.0}, {"context": 1024, "rope_scaling": "yarn"}, "yarn, 16 x 64"),
        (YARN, {}, "yarn, 8 x 64"),
        (YARN, {"context": 128, "rope_scaling": "yarn"}, "yarn, 8 x 64"),
        (YARN, {"context": 1024, "rope_scaling": "yarn"}, "yarn, 16 x 64"),
        (YARN, {"yarn_orig_ctx": 256}, "yarn, 2 x 256"),
        (YARN, {"rope_scale": 12}, "yarn, 12 x 64"),
        (YARN, {"context": 64, "rope_scaling": "none"}, "none, 1 x 64"),
        (LINEAR, {}, "linear, 4 x 128"),
        (LINEAR, {"context": 1024, "rope_scaling": "linear"}, "linear, 8 x 128"),
        (LINEAR, {"context": 2048, "rope_scaling": "yarn"}, "yarn, 4 x 512"),
    ],
)
def test_the_values_in_force(tmp_path, caplog, keys, options, in_force):
    path = CASES["llama"].but(SMALL | keys).write(tmp_path / "model.gguf")
    with caplog.at_level(logging.INFO, "quantkit"):
        _ = Config(quantkit.open(path), Settings(**options)).scaling
    assert caplog.messages == [f"RoPE scaling: {in_force} tokens. Frequency base: 100."]


@pytest.mark.parametrize(
    ("keys", "options", "reach", "remedy"),
    [
        (PLAIN, {}, 512, "--rope-scaling yarn"),
        (LINEAR, {}, 512, "--rope-scaling yarn"),
        (YARN, {}, 512, "--rope-scaling yarn"),
        (PLAIN, {"rope_scale": 1.5}, 768, "a larger --rope-scale"),
        (PLAIN, {"rope_scale": 0.5}, 256, "leave the RoPE options out"),
        (YARN, {"rope_scaling": "none"}, 64, "leave the RoPE options out"),
        (YARN, {"rope_scale": 2}, 128, "leave the RoPE options out"),
        (LINEAR, {"rope_scaling": "none"}, 128, "leave the RoPE options out"),
        (LINEAR, {"rope_scaling": "yarn"}, 128, "leave the RoPE options out"),
    ],
)
def test_a_context_beyond_the_scaling_gets_a_warning(tmp_path, caplog, keys, options, reach, remedy):
    file = quantkit.open(CASES["llama"].but(SMALL | keys).write(tmp_path / "model.gguf"))
    _ = Config(file, Settings(context=reach, **options)).scaling
    assert "beyond" not in caplog.text
    _ = Config(file, Settings(context=reach + 1, **options)).scaling
    assert f"{reach + 1} tokens is beyond the {reach} " in caplog.text
    assert remedy in caplog.text


@pytest.mark.parametrize("name", ["qwen2", "gemma3", "deepseek2"])
def test_another_base_acts_as_the_key_does(tmp_path, name):
    case, tokens = CASES[name].but(SMALL), some_tokens(20)

    def logits(keys, **options):
        path = case.but(keys).write(tmp_path / f"{len(keys)}-{len(options)}.gguf")
        return quantkit.load(path, backend="reference", **options).logits(tokens)

    got = logits({}, rope_freq_base=5000)
    np.testing.assert_array_equal(got, logits({"rope.freq_base": 5000.0}))
    assert np.abs(got - logits({})).max() > 0.1


def test_run_prints_the_values_once(tmp_path):
    path = CASES["gemma3"].but(SMALL | PLAIN).write(tmp_path / "model.gguf")
    options = ("-c", 1024, "--rope-scaling", "yarn", "--yarn-orig-ctx", 256, "--rope-freq-base", 1e6)
    result = run_cli("run", path, "-p", "hi", "-n", 1, "--backend", "reference", *options)
    assert result.exit_code == 0
    assert result.stderr.count("RoPE scaling: yarn, 4 x 256 tokens. Frequency base: 1,000,000.") == 1
