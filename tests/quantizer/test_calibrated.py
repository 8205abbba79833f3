"""`quantize --calibration`: compensation, size targets, mixes and resuming."""

import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest

import quantkit
from quantkit.format import open_gguf
from quantkit.quantizer.calibrated import layers, resume
from quantkit.reference.decode import decode
from tests.commands import run_cli
from tests.convert.checkpoints import write_checkpoint
from tests.quantizer.commands import quantize, refusal
from tests.quantizer.texts import write_text
from tests.tiny_models import CASES, write_llama

TOKENS = list(range(3, 40))
QUICKEST = "--backend", "cpu", "-t", 1
"""For many tokens in few types, whose kernels other tests need too."""


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "text.txt", words=1500)


@pytest.fixture(scope="module")
def calibration(text):
    """The reference backend spares compiling a product for each type of a mix."""
    return "--calibration", text, "-c", 64, "--chunks", 2, "--backend", "reference"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama") / "llama.gguf", ffn=256, types="F16")


@pytest.fixture
def out(tmp_path, monkeypatch):
    """In a folder of its own. No test finds the sensitivities of another."""
    monkeypatch.setattr("quantkit.quantizer.calibrated.sizing.cache_folder", lambda: tmp_path / "cache")
    (tmp_path / "résultat ici").mkdir()
    return tmp_path / "résultat ici" / "out.gguf"


def divergence(path, base, text):
    """On text that calibration has not seen."""
    other = path.with_name("held-out.txt")
    other.write_text(text.read_text(encoding="utf-8")[-800:], encoding="utf-8")
    result = run_cli("perplexity", path, "--base", base, "-f", other, "-c", 64, "--json", *QUICKEST)
    return json.loads(result.stdout)["kl_mean"]


def types_of(path):
    return {name: tensor.type for name, tensor in open_gguf(path).tensors.items()}


def interrupt_at(monkeypatch, layer):
    """Gives the list of the layers that are loaded, also by later runs."""
    real, loaded = layers.Layer.__init__, []

    def load(self, trial, index, workers):
        loaded.append(index)
        if index == layer and loaded.count(layer) == 1:
            raise KeyboardInterrupt
        real(self, trial, index, workers)

    monkeypatch.setattr(layers.Layer, "__init__", load)
    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SNAPSHOTS", 0)
    return loaded


@pytest.mark.parametrize(
    "case", ["gemma3", "granitemoe", "deepseek2", "deepseek2-older", "qwen35", "nemotron_h_moe"]
)
def test_compensation_beats_importance_alone(case, text, out, tmp_path):
    model, plain = CASES[case].write(tmp_path / "model.gguf", types="F16"), tmp_path / "plain.gguf"
    options = ("--type", "Q4_K_S", "--pure", "--calibration", text, "-c", 64, "--chunks", 24, *QUICKEST)
    assert "Weighted error" in quantize(model, out, *options).stdout
    quantize(model, plain, *options, "--no-compensation")
    assert (types_of(out), list(out.parent.iterdir())) == (types_of(plain), [out])
    assert divergence(out, model, text) < 0.85 * divergence(plain, model, text)


@pytest.mark.parametrize("case", ["qwen35moe", "granitehybrid", "lfm2", "nemotron_h_moe"])
def test_a_hybrid_meets_a_target_and_llama_cpp_runs_it(case, text, out, tmp_path, llama_cpp):
    model = CASES[case].write(tmp_path / "model.gguf", types="F16")
    options = ("--calibration", text, "-c", 8, "--chunks", 8, "--backend", "reference")
    quantize(model, out, "--target-bpw", 7.5, *options)
    tensors = open_gguf(out).tensors.values()
    assert 0.99 * 7.5 <= 8 * sum(one.nbytes for one in tensors) / sum(one.size for one in tensors) <= 7.5
    got, want = (llama_cpp.logits(path, TOKENS).ravel() for path in (out, model))
    assert np.corrcoef(got, want)[0, 1] > 0.95


def test_neither_threads_nor_an_interruption_change_a_byte(llama, calibration, out, monkeypatch):
    calibration = (*calibration[:-2], "--backend", "cpu")
    quantize(llama, out, *calibration, "-t", 1)
    want, loaded, folder = out.read_bytes(), interrupt_at(monkeypatch, 1), out.with_suffix(".gguf.resume")
    out.unlink()
    stopped = run_cli("quantize", llama, "-o", out, *calibration, "-t", 3)
    assert (stopped.exit_code != 0, out.exists(), f"goes on from {folder}" in stopped.stderr) == (1, 0, 1)
    kept = shutil.copytree(folder, out.parent.with_name("kept"))
    assert "Resuming after 1 layer" in quantize(llama, out, *calibration, "-t", 2).stderr
    assert (loaded, out.read_bytes(), folder.exists()) == ([-1, 0, 1, 1, 2], want, False)

    record = next(shutil.copytree(kept, folder).glob("*layer-0*"))
    record.write_bytes((data := record.read_bytes())[:5000] + bytes([data[5000] ^ 1]) + data[5001:])
    assert "is damaged" in quantize(llama, out, *calibration).stderr
    assert out.read_bytes() == want

    shutil.copytree(kept, folder)
    assert "Resuming" not in quantize(llama, out, *calibration, "--pure").stderr
    assert not folder.exists()


def test_experts_that_the_text_never_reaches_are_reported_and_rounded_well(calibration, out, tmp_path):
    bias = np.array([-100] * 3 + [0] * 6, np.float32)
    model = CASES["bailingmoe2"].write(tmp_path / "m.gguf", tensors={"blk.1.exp_probs_b.bias": bias})
    assert "never reached 3 expert(s)" in quantize(model, out, *calibration, "--pure").stderr
    for name in ("blk.1.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight"):
        got, want = (
            decode(t.data, t.ggml_type)[:3] for t in (open_gguf(p).tensors[name] for p in (out, model))
        )
        assert np.linalg.norm(got - want) < 0.08 * np.linalg.norm(want)


def test_shrinking_is_mostly_undone(llama, calibration, out):
    """Plain least squares leaves these weights over a tenth smaller."""
    quantize(llama, out, *calibration, "--type", "IQ2_XXS", "--pure")
    tensors = (open_gguf(path).tensors["output.weight"] for path in (out, llama))
    got, want = (decode(tensor.data, tensor.ggml_type) for tensor in tensors)
    assert (got * want).sum() / np.square(want).sum() == pytest.approx(1, abs=0.05)


def test_a_target_is_met_and_its_mix_gives_the_same_file(llama, calibration, out, tmp_path, llama_cpp):
    mix, target = tmp_path / "mix.json", 700_000
    result = quantize(llama, out, *calibration, "--target-size", "700K", "--save-mix", mix)
    want, types = out.read_bytes(), types_of(out)
    assert 0.99 * target <= len(want) <= target
    heading, _, row = (line.split() for line in result.stdout.splitlines()[:3])
    assert row[1:] == [types[f"blk.1.{role}.weight"] for role in heading[1:]]
    assert json.loads(mix.read_text())["types"].items() <= types.items()
    assert np.corrcoef(*(llama_cpp.logits(path, TOKENS).ravel() for path in (out, llama)))[0, 1] > 0.9
    quantize(llama, out, *calibration, "--mix", mix)
    assert out.read_bytes() == want

    assert "measured before" in quantize(llama, out, *calibration, "--target-bpw", 5).stderr
    tensors = open_gguf(out).tensors.values()
    assert 4.95 <= 8 * sum(t.nbytes for t in tensors) / sum(t.size for t in tensors) <= 5
    options = ("--target-size", target, "--shard-size", "200K", "--tensor-type", "attn_k=F16")
    quantize(llama, out.with_name("split.gguf"), *calibration, *options)
    shards = sorted(out.parent.glob("split*"))
    assert 0.99 * target <= sum(shard.stat().st_size for shard in shards) <= target
    assert types_of(shards[0])["blk.0.attn_k.weight"] == "F16"
    dry = run_cli("quantize", llama, *calibration, "--target-size", llama.stat().st_size - 1000, "--dry-run")
    assert ("No mix comes within 1 %" in dry.stderr, "Would write" in dry.stdout) == (True, True)


def test_an_impossible_target_names_a_size_that_works(llama, calibration, out):
    least = int(
        re.search(r"least is (\d+) bytes", refusal(llama, out, *calibration, "--target-size", "1K"))[1]
    )
    assert "the least is" in refusal(llama, out, *calibration, "--target-size", least - 1)
    assert "bits per weight" in refusal(llama, out, *calibration, "--target-bpw", 1)
    assert "Give a smaller target" in refusal(llama, out, *calibration, "--target-size", "1G")
    quantize(llama, out, *calibration, "--target-size", least)
    assert out.stat().st_size == least


def test_bits_go_to_what_the_output_depends_on(calibration, out, tmp_path):
    """Layer 0's MLP has the same relative errors as layer 1's, but adds almost nothing."""
    faint = np.random.default_rng(0).standard_normal((256, 256), np.float32) / 16e2
    model = write_llama(tmp_path / "model.gguf", ffn=256, tensors={"blk.0.ffn_down.weight": faint})
    quantize(model, out, *calibration, "--target-bpw", 4)
    sizes = {name: tensor.nbytes for name, tensor in open_gguf(out).tensors.items()}
    for role in ("gate", "up", "down"):
        assert sizes[f"blk.0.ffn_{role}.weight"] < 0.6 * sizes[f"blk.1.ffn_{role}.weight"]


def test_choosing_types_resumes_too(calibration, out, tmp_path, monkeypatch):
    model = CASES["deepseek2"].write(tmp_path / "model.gguf", types="F16")
    command = ("quantize", model, *calibration, "--target-bpw", 4, "--dry-run", "--no-compensation")
    want, loaded = run_cli(*command).stdout, interrupt_at(monkeypatch, 1)
    shutil.rmtree(tmp_path / "cache")
    assert run_cli(*command).exit_code != 0
    assert (run_cli(*command).stdout, loaded) == (want, [-1, 0, 1, 1, 2])


def test_a_checkpoint_with_narrow_rows_meets_a_target(calibration, out, tmp_path):
    write_checkpoint(folder := tmp_path / "model", "BF16", tie_word_embeddings=True)
    quantize(folder, out, *calibration, "--target-bpw", 6.5)
    assert np.isfinite(quantkit.load(out, backend="reference", context=64).logits(TOKENS)).all()


def test_damaged_weights_leave_nothing(calibration, out, tmp_path):
    for name, array in (("ffn_up", np.ones((512, 256), "f4")), ("ffn_norm", np.ones(256, "f4"))):
        array.flat[-1] = np.nan
        model = write_llama(tmp_path / f"{name}.gguf", tensors={f"blk.1.{name}.weight": array})
        assert "NaN" in refusal(model, out, *calibration)


def test_memory_does_not_grow_with_the_layers(calibration, out, tmp_path):
    peaks = []
    for count in (1, 1, 6):  # the first compiles
        model = write_llama(tmp_path / f"{len(peaks)}.gguf", layers=count, ffn=256, types="F16")
        tracemalloc.start()
        try:
            quantize(model, out, *calibration[:-2], "--pure", "--backend", "cpu", "-t", 1)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < peaks[1] + (1 << 20)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda mix: "{" + mix, "line 1, is not JSON"),
        (lambda mix: "[]", "states no version"),
        (lambda mix: mix.replace('"version": 1', '"version": 2'), "has version '2'"),
        (lambda mix: mix.replace('"types"', '"kinds"'), "a table of types"),
        (lambda mix: mix.replace("blk.1.attn_q", "blk.0.attn_q"), "twice"),
        (lambda mix: mix.replace("blk.1.attn_q", "blk.7.attn_q"), "none of its matrices"),
        (lambda mix: re.sub(r'"blk.1.attn_q.*', "", mix), "lacks blk.1.attn_q"),
        (lambda mix: mix.replace("Q6_K", "Q4_K_M"), "not a tensor type"),
    ],
)
def test_a_bad_mix_is_refused(change, words, llama, out, tmp_path):
    mix = tmp_path / "mix.json"
    assert run_cli("quantize", llama, "--dry-run", "--save-mix", mix).exit_code == 0
    mix.write_text(change(mix.read_text()))
    assert words in refusal(llama, out, "--mix", mix)


def test_a_mix_is_never_saved_over_another_file(llama, calibration, out):
    for path in (llama, out, calibration[1]):
        assert "another name for --save-mix" in refusal(llama, out, *calibration, "--save-mix", path)
    assert "Cannot write" in refusal(llama, out, "--save-mix", out.parent / "absent" / "mix.json")
