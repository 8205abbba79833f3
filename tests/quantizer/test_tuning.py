"""Tuning scales and norms on the exact model's logits."""

from contextlib import nullcontext

import numpy as np
import pytest

import quantkit
from bench import tuning as bench
from quantkit.errors import UnsupportedError
from quantkit.quantizer.calibrated import distillation, resume
from quantkit.quantizer.calibrated.layers import Trial
from quantkit.quantizer.tuning.factors import has_floats, scale
from quantkit.quantizer.tuning.student import Student
from quantkit.quantizer.tuning.targets import Targets
from quantkit.reference.decode import decode
from quantkit.reference.operations import softmax
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import QUANTIZED_TYPES, type_named
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from tests.quantizer.commands import quantize
from tests.quantizer.texts import write_text
from tests.tiny_mixtures import MIXTURES
from tests.tiny_models import write_llama

CHUNKS = np.random.default_rng(0).integers(3, 512, (13, 64), np.int32)
SETTINGS = Settings(backend="cpu", threads=1, context=64)
SHAPE = {"layers": 1, "ffn": 256, "heads": 4}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(distillation, "cache_folder", lambda: tmp_path / "cache")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The exact model, and one in Q8_0 whose rows have been scaled wrongly."""
    folder, random = tmp_path_factory.mktemp("tuning"), np.random.default_rng(1)
    exact = write_llama(folder / "exact.gguf", **SHAPE)
    spoilt = {
        name: quantkit.dequantize(tensor.data, "F32")
        * random.normal(1, 0.1, (tensor.shape[0], 1)).astype("f4")
        for name, tensor in quantkit.open(exact).tensors.items()
        if "ffn_down" in name or "attn_v" in name
    }
    quantize(
        write_llama(folder / "spoilt.gguf", tensors=spoilt, **SHAPE), folder / "q.gguf", "--type", "Q8_0"
    )
    return quantkit.open(exact), quantkit.open(folder / "q.gguf")


def tuned(student, exact, folder):
    teacher = Trial(exact, SETTINGS, CHUNKS[1:])
    return distillation.tune(student, teacher, folder, lambda label: nullcontext(lambda *_: None))


def divergence(student, exact):
    p, q = (softmax(Engine(file, SETTINGS).all_logits(CHUNKS[0].tolist())) for file in (exact, student))
    return (p * np.log(p / q)).sum(axis=1).mean()


def contents(file):
    return {name: (tensor.type, tensor.data.tobytes()) for name, tensor in file.tensors.items()}


@pytest.mark.parametrize("ggml_type", [*QUANTIZED_TYPES, type_named("F16")], ids=lambda one: one.name)
def test_factors_scale_the_rows_of_every_type(ggml_type):
    if not has_floats(ggml_type):
        assert "FP4" in ggml_type.name
        return
    data, factors = (
        random_blocks(ggml_type, 3, 512, np.random.default_rng(0)),
        np.float32([[1], [0.9], [1.2]]),
    )
    scale(data, ggml_type, factors, out := data.copy())
    want = decode(data, ggml_type) * factors
    np.testing.assert_array_equal(out[0], data[0])
    np.testing.assert_allclose(decode(out, ggml_type), want, rtol=0, atol=2e-3 * np.abs(want).max())


def test_the_top_tokens_give_a_divergence_just_under_the_whole_and_its_gradient():
    exact, noise, move = np.random.default_rng(0).standard_normal((3, 5, 400), np.float32)
    targets, logits = Targets.of(3 * exact), 3 * exact + noise / 2
    p, q = softmax(3 * exact), softmax(logits)
    (divergences, gradient), whole = targets.compare(logits), (p * np.log(p / q)).sum(axis=1)
    assert (0.9 * whole < divergences).all()
    assert (divergences < whole).all()
    ahead, behind = (targets.compare(logits + step * move)[0] for step in (0.01, -0.01))
    np.testing.assert_allclose((ahead - behind) / 0.02, (gradient * move).sum(axis=1), atol=1e-4)


def test_tuning_lowers_the_divergence_keeps_every_code_and_resumes(models, tmp_path, monkeypatch):
    exact, student = models
    result = tuned(student, exact, tmp_path / "work")
    assert divergence(result, exact) < 0.7 * divergence(student, exact)
    for name, tensor in student.tensors.items():
        old, new = (one.data.view(tensor.ggml_type.layout) for one in (tensor, result.tensors[name]))
        assert np.array_equal(old, new) == (name in ("token_embd.weight", "output.weight"))
        assert tensor.type == "F32" or np.array_equal(old["qs"], new["qs"])

    real, steps = Student.differentiate, []

    def differentiate(*arguments):
        steps.append(None)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SNAPSHOTS", 0)
    monkeypatch.setattr(Student, "differentiate", differentiate)
    monkeypatch.setattr(distillation, "Layer", None)  # the teacher's logits are in the cache
    with pytest.raises(KeyboardInterrupt):
        tuned(student, exact, tmp_path / "work")
    assert contents(tuned(student, exact, tmp_path / "work")) == contents(result)
    assert (len(steps), (tmp_path / "work").exists()) == (1 + 11, False)


def test_a_result_that_is_worse_on_the_held_out_chunks_is_dropped(models, tmp_path, monkeypatch):
    exact, student = models
    monkeypatch.setattr("quantkit.quantizer.tuning.descent.SHARE", -0.5)
    assert tuned(student, exact, tmp_path) is student


def test_a_model_without_gradients_is_refused_by_name(tmp_path):
    file = quantkit.open(MIXTURES["glm-dsa"].write(tmp_path / "model.gguf"))
    with pytest.raises(UnsupportedError, match=r"no gradient for its .*SparseAttention"):
        distillation.check(Trial(file, SETTINGS, CHUNKS))


def test_the_benchmark_gives_the_tensors_of_high_effort(models, tmp_path):
    exact, (default, high, own) = models[0].path, (tmp_path / f"{name}.gguf" for name in "abc")
    options = (
        "--calibration",
        write_text(tmp_path / "text.txt", words=1500),
        "-c",
        64,
        "--chunks",
        12,
        "-t",
        1,
    )
    quantize(exact, default, "--type", "Q4_0", *options)
    quantize(exact, high, "--type", "Q4_0", "--effort", "high", *options)
    bench.main([str(word) for word in (exact, default, own, *options)], standalone_mode=False)
    untuned, want, got = (contents(quantkit.open(path)) for path in (default, high, own))
    assert got == want != untuned
