"""F8_E4M3 with its scales, as the target and the source of `quantize`."""

import numpy as np
import pytest

import quantkit
from quantkit.errors import NumericError
from quantkit.format import open_gguf
from tests.commands import run_cli
from tests.kernels.harness import nmse
from tests.rewriting import largest_difference, logits, require_recent, values_of
from tests.runtime.common import F16_CACHE_ERROR
from tests.runtime.routing import decisive_tokens
from tests.tiny_models import CASES

# Rounding to 3 bits of mantissa errs by 2^-4 of a value at most, and by about 7e-4 of the energy.
F8_NMSE = 1e-3
# llama.cpp's converter also writes these, for runtimes that round activations and the cache to FP8.
_UNNEEDED = ("blk.0.attn_q.input_scale", "blk.0.attn_k.k_scale", "blk.0.attn_v.v_scale")


def quantized(source, name, *options):
    result = run_cli("quantize", source, "-o", target := source.with_name(name), *options)
    assert result.exit_code == 0, result.stderr
    return target


def scaled_values(path):
    values = values_of(path)
    for name in [name for name in values if name.endswith(".scale")]:
        weights = values[name.replace(".scale", ".weight")]
        weights *= values.pop(name).reshape(*weights.shape[:-2], 1, 1)
    return values


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    case, path = CASES["llama-experts"].but({"block_count": 1}), tmp_path_factory.mktemp("f8") / "plain.gguf"
    stack = values_of(case.write(path))["blk.0.ffn_up_exps.weight"]
    stack[1] *= 1e-4
    extra = {name: np.float32([0.03]) for name in _UNNEEDED}
    case.write(path, tensors={"blk.0.ffn_up_exps.weight": stack, **extra})
    return path, quantized(path, "f8.gguf", "--type", "f8_e4m3")


def test_each_matrix_and_expert_gets_its_own_scale(models):
    want, got = map(scaled_values, models)
    with open_gguf(models[1]) as file:
        types = {name: tensor.type for name, tensor in file.tensors.items()}
        assert file.metadata["general.file_type"] == 42
    assert (types["token_embd.weight"], types["blk.0.attn_q.weight"]) == ("Q8_0", "F8_E4M3")
    assert max(nmse(got[name], want[name]) for name in want) < F8_NMSE
    assert nmse(got["blk.0.ffn_up_exps.weight"][1], want["blk.0.ffn_up_exps.weight"][1]) < F8_NMSE


def test_scales_survive_quantizing_again(models):
    there = quantized(models[1], "there.gguf", "--type", "Q8_0")
    back = quantized(there, "back.gguf", "--type", "F8_E4M3")
    want = scaled_values(models[1])
    for path in (there, back):
        assert max(nmse(values, want[name]) for name, values in scaled_values(path).items()) < F8_NMSE


@pytest.fixture(scope="module")
def exact(models):
    """With nothing quantized beside the FP8, so that no activation is rounded."""
    path = quantized(models[0], "exact.gguf", "--type", "F32", "--tensor-type", "blk=F8_E4M3")
    return path, decisive_tokens(path, 6)


def test_it_runs_as_its_values_times_their_scales(exact, tmp_path):
    path, tokens = exact
    plain = (
        CASES["llama-experts"].but({"block_count": 1}).write(tmp_path / "m.gguf", tensors=scaled_values(path))
    )
    assert largest_difference(logits(path, tokens, "cpu"), logits(plain, tokens)) < F16_CACHE_ERROR


def test_it_gives_llama_cpps_logits(exact, llama_cpp):
    require_recent(llama_cpp, b"F8_E4M3")
    assert largest_difference(logits(*exact), llama_cpp.logits(*exact)) < F16_CACHE_ERROR


def test_what_it_cannot_hold_is_refused(models, tmp_path):
    result = run_cli("quantize", models[0], "-o", tmp_path / "m.gguf", "--tensor-type", "token_embd=F8_E4M3")
    assert "token_embd.weight cannot have one" in result.stderr
    with pytest.raises(NumericError, match="largest, 448"):
        quantkit.quantize([1.0, -465.0], "F8_E4M3")
