"""`quantkit imatrix`, against llama-imatrix and llama-quantize."""

import errno
import os

import gguf
import numpy as np
import pytest

from quantkit.errors import DeviceMemoryError
from quantkit.format import open_gguf
from quantkit.quantizer.importance_files import read_importance
from quantkit.runtime.plan import Plan
from tests.commands import run_cli
from tests.quantizer.texts import write_text
from tests.tiny_models import CASES, write_llama

SIZES = ("-c", 32, "--chunks", 2)
REFERENCE = ("--backend", "reference")
WANTS_BOS = {"tokenizer.ggml.add_bos_token": True}
# Both keep keys and values as halves.
TOLERANCE = 5e-3


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "text.txt")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model") / "m.gguf", layers=1)


def ours(model, text, output, *options, sizes=SIZES):
    result = run_cli("imatrix", model, "-f", text, "-o", output, *sizes, *options)
    assert result.exit_code == 0, result.stderr
    return result


def theirs(llama_cpp, model, text, output, *options):
    fixed = ("--no-ppl", "-b", 32, "-t", 1, "-fa", "off", *SIZES)
    llama_cpp.run("llama-imatrix", "-m", model, "-f", text, "-o", output, *fixed, *options)
    return output


def stored(path):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: each.data for each in tensors if each.name.endswith((".in_sum2", ".counts"))}


def assert_same_files(got, want, tolerance=TOLERANCE):
    got, want = stored(got), stored(want)
    assert got.keys() == want.keys()
    for name, values in want.items():
        found = np.atleast_2d(got[name])
        assert found.shape == np.atleast_2d(values).shape, name
        limit = 0 if name.endswith(".counts") else tolerance
        np.testing.assert_allclose(found, np.atleast_2d(values), limit, limit * values.mean(), err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_every_architecture_gives_llama_cpps_values(llama_cpp, text, tmp_path, name):
    model = CASES[name].write(tmp_path / "m.gguf", metadata=WANTS_BOS if "llama" in name else {})
    options = ("--parse-special", "--process-output") if "qwen" in name else ()
    ours(model, text, tmp_path / "ours.gguf", *REFERENCE, *options)
    assert_same_files(tmp_path / "ours.gguf", theirs(llama_cpp, model, text, tmp_path / "i.gguf", *options))


@pytest.mark.parametrize("name", ["llama-experts", "deepseek2", "deepseek2-older"])
def test_the_cpu_kernels_give_the_references_values(text, tmp_path, name):
    model = CASES[name].write(tmp_path / "m.gguf")
    for backend in ("cpu", "reference"):
        ours(model, text, tmp_path / backend, "--backend", backend)
    assert_same_files(tmp_path / "cpu", tmp_path / "reference")


def test_a_chunk_of_several_steps(llama_cpp, model, text, tmp_path):
    options = ("-c", 320, "--process-output")
    ours(model, text, tmp_path / "ours.gguf", *options, sizes=SIZES[2:])
    want = theirs(llama_cpp, model, text, tmp_path / "i.gguf", *options, "-b", 320)
    assert_same_files(tmp_path / "ours.gguf", want)


def test_a_step_that_is_repeated_for_lack_of_memory_counts_once(model, text, tmp_path, monkeypatch):
    def run_short_of_memory(plan, step):
        logits = run(plan, step)
        if len(logits) > 20:
            raise DeviceMemoryError("The GPU is out of memory.")
        return logits

    run = Plan.run
    ours(model, text, tmp_path / "ample", "--process-output", *REFERENCE)
    monkeypatch.setattr(Plan, "run", run_short_of_memory)
    ours(model, text, tmp_path / "short", "--process-output", *REFERENCE)
    assert_same_files(tmp_path / "short", tmp_path / "ample")


def test_files_go_both_ways_with_an_expert_that_is_never_reached(llama_cpp, text, tmp_path, caplog):
    bias = {"blk.1.exp_probs_b.bias": np.array([0] * 4 + [-9] + [0] * 4, np.float32)}
    model = CASES["deepseek2"].write(tmp_path / "m.gguf", tensors=bias)
    shapes = {name: tensor.shape for name, tensor in open_gguf(model).tensors.items()}
    assert "never reached 1 expert(s)" in ours(model, text, tmp_path / "ours.gguf", *REFERENCE).stderr
    own = read_importance(tmp_path / "ours.gguf")
    for form in ("gguf", "dat"):
        other = read_importance(theirs(llama_cpp, model, text, tmp_path / form, "--output-format", form))
        caplog.clear()
        other.check(model, shapes)
        assert ["expert 4 of blk.1." in message for message in caplog.messages] == [True]
        assert (other.entries.keys(), other.chunk_count) == (own.entries.keys(), own.chunk_count)
        for name in own.entries:
            got, want = (each.weights(name, shapes[name]) for each in (other, own))
            np.testing.assert_allclose(got, want, TOLERANCE, TOLERANCE * want.mean(), err_msg=name)
            if "_exps" in name:
                assert (want == 1).all(axis=1).nonzero()[0].tolist() == [4]

    log = llama_cpp.run("llama-quantize", "--imatrix", own.source, model, tmp_path / "q.gguf", "Q4_0", 1)
    assert "did not find weights for blk" not in log.stdout + log.stderr
    metadata = open_gguf(tmp_path / "q.gguf").metadata
    assert metadata["quantize.imatrix.entries_count"] == len(own.entries)
    assert (metadata["quantize.imatrix.dataset"], metadata["quantize.imatrix.chunks_count"]) == (
        "text.txt",
        2,
    )


def assert_refused(folder, cause, model, text, output):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = run_cli("imatrix", model, "-f", text, "-o", output, *SIZES, *REFERENCE)
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr.splitlines()[-1]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    return result


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"Hi.", "too short"),
        (bytes(99), "zero"),
        (b"\x89PNG", "UTF-8"),
    ],
)
def test_a_useless_text(model, tmp_path, content, cause):
    (tmp_path / "t.txt").write_bytes(content)
    assert_refused(tmp_path, cause, model, tmp_path / "t.txt", tmp_path / "i.gguf")


def test_an_output_that_is_an_input_or_cannot_be_written(tmp_path):
    model, text = write_llama(tmp_path / "m.gguf", layers=1), write_text(tmp_path / "t.txt")
    os.link(model, tmp_path / "link.gguf")
    for output in (model, text, tmp_path / "link.gguf"):
        assert_refused(tmp_path, "being read", model, text, output)
    for output, cause in ((tmp_path, "is a folder"), (tmp_path / "absent" / "i.gguf", "Cannot write")):
        assert "Measuring" not in assert_refused(tmp_path, cause, model, text, output).stderr


def test_an_output_that_is_part_of_a_checkpoint(text, tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    assert_refused(tmp_path, "being read", tmp_path, text, tmp_path / "model.safetensors")


def test_a_disk_that_fills_meanwhile(model, text, tmp_path, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    (tmp_path / "i.gguf").write_bytes(b"older")
    assert_refused(tmp_path, "No space left", model, text, tmp_path / "i.gguf")


def test_nan_weights(text, tmp_path):
    broken = {"blk.0.ffn_up.weight": np.full((512, 256), np.nan, np.float32)}
    model = write_llama(tmp_path / "m.gguf", tensors=broken)
    assert_refused(tmp_path, "input of blk.0.ffn_down.weight is NaN", model, text, tmp_path / "i.gguf")
