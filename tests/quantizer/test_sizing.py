"""The costs that a size target goes by: measured, or estimated from importance alone."""

import numpy as np
import pytest

import quantkit
from quantkit.format import open_gguf
from quantkit.quantizer.algebra import ALONE
from quantkit.quantizer.calibrated import survey
from quantkit.quantizer.calibrated.layers import Trial
from quantkit.quantizer.calibrated.prior import estimated_costs, usual_sensitivities
from quantkit.quantizer.calibrated.resume import Records
from quantkit.quantizer.calibrated.sensitivity import LOOKUP, measured_sensitivities
from quantkit.quantizer.importance import Entry, Importance
from quantkit.quantizer.source import gguf_source
from quantkit.reference.decode import decode
from quantkit.reference.operations import softmax
from quantkit.reference.types import type_named
from quantkit.runtime.options.settings import Settings
from tests.tiny_models import write_llama

CHUNKS = np.random.default_rng(0).permutation(np.arange(512, dtype=np.int32)).reshape(8, 64)
TYPES = [type_named(name) for name in ("Q4_K", "Q8_0")]


def quiet(*_):
    pass


def trial_of(path, chunks=CHUNKS):
    return Trial(open_gguf(path), Settings(backend="reference", context=64), chunks)


def probabilities(path):
    model = quantkit.load(path, backend="reference", context=64)
    return softmax(np.concatenate([model.logits(chunk.tolist())[1:] for chunk in CHUNKS]).astype(np.float64))


def test_sensitivities_predict_the_divergence_that_noise_causes(tmp_path):
    """A few rows of `ffn_up` are large, so its noise is far from even."""
    rng, shape = np.random.default_rng(1), {"layers": 1, "ffn": 256, "types": "F32"}
    up = rng.standard_normal((256, 256), np.float32) / 16
    up[::8] *= 5
    path = write_llama(tmp_path / "m.gguf", tensors={"blk.0.ffn_up.weight": up}, **shape)
    trial, exact = trial_of(path), probabilities(path)
    source = gguf_source(trial.file)
    found = measured_sensitivities(trial, source, trial.matrices, CHUNKS, ALONE, tmp_path, quiet)
    for key in ("blk.0.ffn_up.weight", "output.weight", LOOKUP + "token_embd.weight"):
        tensor = trial.file.tensors[name := key.removeprefix(LOOKUP)]
        values = decode(tensor.data, tensor.ggml_type)
        sizes = np.sqrt(np.square(values).mean(axis=1, keepdims=True))
        tensors = {"blk.0.ffn_up.weight": up}
        tensors[name] = values + 0.1 * sizes * rng.standard_normal(values.shape, np.float32)
        moved = probabilities(write_llama(tmp_path / f"{name}.gguf", tensors=tensors, **shape))
        divergence = (exact * np.log(exact / moved)).sum(axis=1).mean()
        assert found[key] * 0.1**2 == pytest.approx(divergence, rel=0.2), key


def test_a_model_with_no_backward_pass_gets_the_usual_sensitivities(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "lacking_rules", lambda trial: ["Indexer"])
    trial = trial_of(write_llama(tmp_path / "m.gguf", layers=1, ffn=256, types="F16"), CHUNKS[:1])
    found = survey.Survey(trial, gguf_source(trial.file), dict.fromkeys(trial.matrices, TYPES), False)
    costs = found.run(Records(tmp_path, "key"), quiet)
    assert all(costs[name][0] > 10 * costs[name][1] > 0 for name in trial.matrices)
    assert costs["output.weight"][0] > costs["token_embd.weight"][0]


def test_with_importance_alone_a_huge_input_makes_a_matrix_dearer(tmp_path):
    file = open_gguf(write_llama(tmp_path / "m.gguf", ffn=256, types="F16"))
    names, sums = ("blk.0.ffn_down.weight", "blk.1.ffn_down.weight"), np.ones((2, 1, 256), np.float32)
    sums[1, 0, 4:6] = 1e4
    importance = Importance("text", {n: Entry(own, np.ones(1)) for n, own in zip(names, sums, strict=True)})
    costs = estimated_costs(gguf_source(file), importance, dict.fromkeys(names, TYPES), 2, quiet)
    assert (costs[names[1]] > 1.5 * costs[names[0]]).all()


def test_a_fused_matrix_is_as_sensitive_as_its_parts_together(tmp_path):
    absent = dict.fromkeys(["blk.0.attn_q.weight", "blk.0.attn_k.weight"])
    apart, fused = (
        usual_sensitivities(open_gguf(write_llama(tmp_path / f"{len(own)}.gguf", layers=1, tensors=own)))
        for own in ({}, absent)
    )
    assert fused["blk.0.attn_v.weight"] == pytest.approx(sum(apart[f"blk.0.attn_{r}.weight"] for r in "qkv"))
