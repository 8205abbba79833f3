"""Quantizing the decoders whose layers read more than the hidden state, or whose experts come quantized."""

import numpy as np
import pytest

import quantkit
from quantkit.format import open_gguf
from quantkit.quantizer.algebra import ALONE
from quantkit.quantizer.calibrated.layers import Layer, Trial
from quantkit.quantizer.recipes import RECIPES
from quantkit.quantizer.selection import Override, Selection
from quantkit.runtime.options.settings import Settings
from tests.kernels.harness import nmse
from tests.models.test_decoders import require
from tests.quantizer.commands import quantize
from tests.quantizer.test_calibrated import out, text  # noqa: F401
from tests.quantizer.test_recipes import compare
from tests.runtime.common import some_tokens
from tests.tiny_decoders import DECODERS

AS_PUBLISHED = {"*_exps*": "MXFP4", "*": "F16"}


@pytest.mark.parametrize("name", DECODERS)
def test_types_are_llama_quantizes(name, llama_cpp, tmp_path):
    require(llama_cpp, DECODERS[name].architecture)
    compare(llama_cpp, open_gguf(DECODERS[name].write(tmp_path / "m.gguf")), Selection(RECIPES["Q4_K_M"]))


@pytest.mark.parametrize("name", ["gemma4", "mistral3"])
def test_layer_by_layer_gives_the_models_logits(name, tmp_path):
    path, chunks = DECODERS[name].write(tmp_path / "m.gguf", types="Q8_0"), np.int32([some_tokens(40)])
    chunks = chunks.reshape(2, -1)
    trial = Trial(open_gguf(path), Settings(backend="reference"), chunks)
    hidden = Layer(trial, -1, ALONE).embed(chunks)
    for index in range(trial.layer_count):
        Layer(trial, index, ALONE).advance(hidden)
    head, model = Layer(trial, trial.layer_count, ALONE), quantkit.load(path, backend="reference")
    for tokens, (got,) in zip(chunks, head.watch(hidden, [head.output]), strict=True):
        assert nmse(got, model.logits(tokens.tolist())) < 1e-8


def test_gemma4_meets_a_target_with_compensation(text, out, tmp_path):  # noqa: F811
    sizes = ("embedding_length", "feed_forward_length", "embedding_length_per_layer_input")
    model = DECODERS["gemma4"].but(dict.fromkeys(sizes, 64)).write(tmp_path / "m.gguf", types="F16")
    quantize(
        model,
        out,
        "--target-bpw",
        7.5,
        "--calibration",
        text,
        "-c",
        16,
        "--chunks",
        4,
        "--backend",
        "reference",
    )
    tensors = open_gguf(out).tensors.values()
    assert 0.99 * 7.5 <= 8 * sum(one.nbytes for one in tensors) / sum(one.size for one in tensors) <= 7.5
    got, want = (quantkit.load(path, backend="reference").logits(some_tokens(20)) for path in (out, model))
    assert nmse(got, want) < 0.02


def test_no_recipe_rounds_the_experts_of_gpt_oss_again(tmp_path):
    file = open_gguf(DECODERS["gpt-oss"].write(tmp_path / "m.gguf", types=AS_PUBLISHED))

    def encoded(*arguments):
        choices = Selection(*arguments).choose(file, has_importance=True)
        return [one.tensor.name for one in choices if one.is_encoded and "_exps" in one.tensor.name]

    assert [name for name, recipe in RECIPES.items() if encoded(recipe)] == []
    asked = [Override.parse(r"0\.ffn_up_exps=Q2_K")]
    assert encoded(RECIPES["Q2_K"], False, asked) == ["blk.0.ffn_up_exps.weight"]


def test_nor_does_a_size_target(text, out, tmp_path):  # noqa: F811
    """Rows of 256 would suit smaller types."""
    case = DECODERS["gpt-oss"].but({"block_count": 1})
    source = open_gguf(case.write(tmp_path / "m.gguf", types=AS_PUBLISHED))
    measuring = "--calibration", text, "-c", 16, "--chunks", 2, "--backend", "reference"
    quantize(source.path, out, "--target-bpw", 4.2, *measuring)
    experts = {name: one for name, one in open_gguf(out).tensors.items() if name.endswith("_exps.weight")}
    assert [one.type for one in experts.values()] == ["MXFP4"] * 3
    for name, one in experts.items():
        np.testing.assert_array_equal(one.data, source.tensors[name].data)
