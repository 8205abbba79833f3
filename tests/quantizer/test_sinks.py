"""With no text, quantizing spares the weights that make attention sinks and massive activations."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantkit
from quantkit.format import TensorSource, open_gguf, write_gguf
from quantkit.format.values import Field, ValueType
from quantkit.graph.weights import Weight
from quantkit.quantizer.calibrated import survey
from quantkit.quantizer.calibrated.layers import Trial
from quantkit.quantizer.calibrated.resume import Records
from quantkit.quantizer.estimation import SINK_BLOCKS, Estimate
from quantkit.quantizer.source import gguf_source
from quantkit.quantizer.weight_statistics import measure
from quantkit.reference.decode import decode
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import first_step
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan
from tests.quantizer.commands import quantize
from tests.tiny_models import CASES, write_llama

FIRST_TOKENS = list(range(260, 2260, 40))


def values(tensor):
    return decode(tensor.data, tensor.ggml_type)


def estimates(path):
    with open_gguf(path) as file, ThreadPoolExecutor(2) as pool:
        estimate = Estimate(gguf_source(file), pool)
        return {name: found for name in file.tensors if (found := estimate.weights(name)) is not None}


def first_states(path, layers, taps=None, replaced=None):
    with open_gguf(path) as file:
        engine = Engine(file, Settings(backend="reference"))
        device = engine.new_device()
        for name, weight in (replaced or {}).items():
            device.replace_weight(name, weight)
        plan = Plan(engine.architecture, engine.ops, [(device, range(layers))], head=False, taps=taps)
        return plan.run(first_step(FIRST_TOKENS))


@pytest.mark.slow
def test_the_weights_alone_reveal_a_real_models_massive_activations(smollm):
    seen = {}
    names = "blk.11.ffn_down.weight", "blk.12.attn_v.weight", "blk.12.ffn_up.weight"
    taps = {name: lambda x, name=name: seen.update({name: np.square(x).mean(axis=0)}) for name in names}
    first_states(smollm("F16"), 13, taps)
    found = estimates(smollm("F16"))
    for name, energies in seen.items():
        assert energies.max() > 1000 * np.median(energies)
        assert energies.argmax() in np.argsort(-found[name][0])[:2], name


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["Q4_K_M", "IQ4_XS"])
def test_a_real_models_first_tokens_move_far_less_than_with_plain_rounding(recipe, smollm, tmp_path):
    quantize(source := smollm("F16"), out := tmp_path / "out.gguf", "--type", recipe)
    exact, plain = open_gguf(source).tensors, {}
    for name, tensor in open_gguf(out).tensors.items():
        if name.startswith(("blk.0.", "blk.1.", "blk.2.")) and tensor.ggml_type.is_quantized:
            plain[name] = Weight(quantkit.quantize(values(exact[name]), tensor.type), tensor.ggml_type)
    # Each layer norms its input, so only the direction of a state counts.
    want, *found = (
        (rows := first_states(path, 3, replaced=own)) / np.linalg.norm(rows, axis=1, keepdims=True)
        for path, own in ((source, None), (out, None), (out, plain))
    )
    ours, theirs = (np.square(rows - want).sum() for rows in found)
    assert ours < theirs / 2


@pytest.fixture
def fused(tmp_path):
    """A llama, and its weights as an architecture that nothing runs, with QKV and gate and up fused."""
    path = write_llama(tmp_path / "llama.gguf", types="F16")
    with open_gguf(path) as file:
        tensors = {name: values(tensor) for name, tensor in file.tensors.items()}
        keys = {key.replace("llama.", "novel."): value for key, value in file.metadata.fields.items()}
    keys = {key: value for key, value in keys.items() if key.startswith("novel.")}
    for block in ("blk.0.", "blk.1."):
        for name, parts in (("attn_qkv", ("attn_q", "attn_k", "attn_v")), ("ffn_up", ("ffn_gate", "ffn_up"))):
            joined = np.concatenate([tensors.pop(f"{block}{part}.weight") for part in parts])
            tensors[f"{block}{name}.weight"] = joined
    sources = [TensorSource(n, type_named("F32"), x.shape, lambda x=x: [x]) for n, x in tensors.items()]
    write_gguf(
        tmp_path / "novel.gguf", keys | {"general.architecture": Field(ValueType.STRING, "novel")}, sources
    )
    return path, tmp_path / "novel.gguf"


def test_an_unknown_architecture_with_fused_matrices_is_protected_alike(fused, tmp_path):
    for index, path in enumerate(fused):
        quantize(path, tmp_path / f"{index}.gguf", "--type", "Q4_K_M", "--pure")
    apart, together = (open_gguf(tmp_path / f"{index}.gguf").tensors for index in range(2))
    for name, parts in {
        "attn_qkv": ("attn_q", "attn_k", "attn_v"),
        "ffn_up": ("ffn_gate", "ffn_up"),
        "attn_output": ("attn_output",),
        "ffn_down": ("ffn_down",),
    }.items():
        want = b"".join(apart[f"blk.1.{part}.weight"].data.tobytes() for part in parts)
        assert together[f"blk.1.{name}.weight"].data.tobytes() == want, name


def test_attention_output_is_rounded_for_heads_that_share_their_values(fused, tmp_path):
    quantize(fused[1], tmp_path / "out.gguf", "--type", "Q4_K_M", "--pure")
    exact = values(open_gguf(fused[1]).tensors["blk.0.attn_output.weight"])
    ours = values(open_gguf(tmp_path / "out.gguf").tensors["blk.0.attn_output.weight"])
    plain = quantkit.dequantize(quantkit.quantize(exact, "Q4_K"), "Q4_K", backend="reference")
    x = np.random.default_rng(0).standard_normal((100, 2, 1, 64)).repeat(4, axis=2).reshape(100, -1)
    assert np.square(x @ (ours - exact).T).sum() < np.square(x @ (plain - exact).T).sum() / 2


@pytest.mark.parametrize("zeroed", ["attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "ffn_norm"])
@pytest.mark.parametrize("share", [0.1, 0.9, 1])
def test_dead_columns_and_matrices_get_finite_importance(zeroed, share, tmp_path):
    name = f"blk.0.{zeroed}.weight"
    dead = values(open_gguf(write_llama(tmp_path / "whole.gguf")).tensors[name]).copy()
    dead[..., : int(share * dead.shape[-1])] = 0
    path = write_llama(tmp_path / "dead.gguf", tensors={name: dead})
    assert all((np.isfinite(found) & (found > 0)).all() for found in estimates(path).values())
    quantize(path, tmp_path / "out.gguf", "--type", "Q4_K_M", "--pure")
    assert all(np.isfinite(values(one)).all() for one in open_gguf(tmp_path / "out.gguf").tensors.values())


@pytest.mark.parametrize("stored", ["F32", "F16", "Q8_0"])
def test_statistics_are_numpys(stored, tmp_path, monkeypatch):
    monkeypatch.setattr("quantkit.quantizer.source.PIECE_VALUES", 7 * 256)
    name = "blk.0.ffn_up_exps.weight"
    with open_gguf(CASES["granitemoe"].write(tmp_path / "m.gguf", types=stored)) as file:
        squares = np.square(values(file.tensors[name])[:, 5:60], dtype=np.float64)
        with ThreadPoolExecutor(3) as pool:
            found = measure(gguf_source(file), name, pool, slice(5, 60))
    want = squares.sum(axis=1), squares.max(axis=1), squares.sum(axis=2), np.square(squares).sum(axis=2)
    for got, expected in zip(vars(found).values(), want, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_without_compensation_a_target_pays_for_moving_first_tokens(tmp_path, monkeypatch):
    def costs(key):
        found = survey.Survey(trial, gguf_source(file), options, compensated=False)
        return found.run(Records(tmp_path, key), lambda *_: None)

    with open_gguf(write_llama(tmp_path / "m.gguf", layers=SINK_BLOCKS + 1, ffn=256, types="F16")) as file:
        chunks = np.random.default_rng(0).integers(10, 200, (2, 16)).astype(np.int32)
        trial = Trial(file, Settings(backend="reference", context=128), chunks)
        options = {name: [type_named("Q4_K")] for name in trial.matrices}
        guarded = costs("a")
        monkeypatch.setattr(survey, "_SINK_COST", 0.0)
        dearer = {name for name, cost in costs("b").items() if guarded[name] > 1.001 * cost}
    roles = "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"  # a first token has no use for Q and K
    assert dearer == {f"blk.{block}.{role}.weight" for block in range(SINK_BLOCKS) for role in roles}
