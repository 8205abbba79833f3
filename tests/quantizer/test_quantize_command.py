"""`quantkit quantize`, from the command line to the bytes."""

import errno
import os
import re
import shutil
import tracemalloc

import gguf
import numpy as np
import pytest

import quantkit
from quantkit.format import open_gguf
from quantkit.quantizer import source
from quantkit.quantizer.importance import Entry, Importance
from quantkit.quantizer.importance_files import read_importance, write_importance
from quantkit.reference.decode import decode
from tests.commands import run_cli
from tests.convert.checkpoints import write_checkpoint
from tests.quantizer.commands import quantize, refusal
from tests.tiny_models import CASES, write_llama

TEXT = " ".join(f"On day {day} the river rose {day * 37 % 101} inches." for day in range(20))
TOKENS = list(range(3, 40))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return CASES["granitemoe"].write(tmp_path_factory.mktemp("moe") / "moe.gguf", types="F16")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "résultat ici").mkdir()
    return tmp_path / "résultat ici" / "out.gguf"


def values(tensor):
    return decode(tensor.data, tensor.ggml_type)


def importance_for(model, path):
    rng = np.random.default_rng(0)
    entries = {}
    for name, tensor in open_gguf(model).tensors.items():
        if name.startswith("blk.") and len(tensor.shape) > 1:
            count = tensor.shape[0] if len(tensor.shape) == 3 else 1
            sums = rng.lognormal(0, 2, (count, tensor.shape[-1])).astype(np.float32)
            entries[name] = Entry(sums, np.ones(count))
    write_importance(path, Importance("text", entries, ("/home/someone/text.txt",), 3, 64))
    return path


def test_each_expert_is_encoded_with_its_own_importance(moe, out, tmp_path, monkeypatch):
    for module in ("estimation", "first_tokens"):  # as for the blocks after those that make the sink
        monkeypatch.setattr(f"quantkit.quantizer.{module}.SINK_BLOCKS", 0)
    path = importance_for(moe, tmp_path / "importance.gguf")
    quantize(moe, out, "--type", "q4_k", "--imatrix", path)
    importance, file = read_importance(path), open_gguf(out)
    for name, exact in open_gguf(moe).tensors.items():
        tensor = file.tensors[name]
        if tensor.type == exact.type:
            assert tensor.data.tobytes() == exact.data.tobytes()
            continue
        matrices, weights = (
            values(exact).reshape(-1, *exact.shape[-2:]),
            importance.weights(name, exact.shape),
        )
        parts = [
            quantkit.quantize(matrix, tensor.type, None if weights is None else weights[index])
            for index, matrix in enumerate(matrices)
        ]
        assert tensor.data.tobytes() == b"".join(part.tobytes() for part in parts)
    assert file.metadata["general.file_type"] == 15
    assert file.metadata["quantize.imatrix.file"] == "importance.gguf"
    assert file.metadata["quantize.imatrix.dataset"] == "text.txt"


@pytest.mark.parametrize("has_importance", [False, True])
def test_neither_threads_nor_pieces_change_a_byte(has_importance, moe, out, tmp_path, monkeypatch):
    options = ["--imatrix", importance_for(moe, tmp_path / "importance.gguf")] if has_importance else []
    result = quantize(moe, out, "--type", "q4_k", *options, "-t", 1)
    want = out.read_bytes()
    monkeypatch.setattr(source, "PIECE_VALUES", 37 * 256)
    other = out.with_name("other.gguf")
    again = quantize(moe, other, "--type", "Q4_K_M", *options, "-t", 5)
    assert other.read_bytes() == want
    assert again.stdout.splitlines()[:-1] == result.stdout.splitlines()[:-1]
    assert ("Weighted error" in result.stdout) == has_importance


def test_the_table_gives_sizes_and_the_true_error(tmp_path, out):
    model = write_llama(tmp_path / "model.gguf", layers=1, ffn=2048)
    table = quantize(model, out, "--type", "Q4_K_M", "--pure").stdout
    pairs = [(values(t), values(open_gguf(model).tensors[t.name])) for t in open_gguf(out).tensors.values()]
    errors = [(a.size, np.square(a - b).sum() / np.square(b).sum()) for a, b in pairs if a.ndim == 2]
    want = np.sqrt(sum(size * error for size, error in errors) / sum(size for size, _ in errors))
    count, bits, error = re.search(r"Q4_K +(\d+) .* ([\d.]+) +([\d.]+)%", table).groups()
    assert (int(count), bits) == (len(errors), "4.50")
    assert float(error) / 100 == pytest.approx(want, rel=0.02)


def test_llama_cpp_runs_the_result_whole_and_in_shards(moe, out, llama_cpp):
    quantize(moe, out)
    result = quantize(moe, out.with_name("split.gguf"), "--shard-size", "500K")
    shards = sorted(out.parent.glob("split*"))
    assert len(shards) > 2
    assert max(shard.stat().st_size for shard in shards) <= 500_000
    assert f"{shards[0]} and {len(shards) - 1} more" in result.stdout
    got = llama_cpp.logits(out, TOKENS)
    np.testing.assert_array_equal(llama_cpp.logits(shards[0], TOKENS), got)
    assert np.corrcoef(got.ravel(), llama_cpp.logits(moe, TOKENS).ravel())[0, 1] > 0.9


def test_a_checkpoint_gives_the_same_file_by_every_route(tmp_path, out):
    folder = tmp_path / "model"
    write_checkpoint(folder, "BF16", hidden_size=256)
    quantize(folder, out)
    assert open_gguf(out).tensors["blk.0.attn_q.weight"].type == "Q4_K"
    for recipe in ("BF16", "Q4_K_M"):
        assert run_cli("convert", folder, "-o", tmp_path / f"{recipe}.gguf", "--type", recipe).exit_code == 0
    quantize(tmp_path / "BF16.gguf", tmp_path / "two-steps.gguf")
    routes = [tmp_path / "Q4_K_M.gguf", tmp_path / "two-steps.gguf", quantkit.open(f"{folder}:q4_k_m").path]
    assert [path.read_bytes() == out.read_bytes() for path in routes] == [True] * 3
    assert "COPY keeps a GGUF" in refusal(folder, out, "--type", "COPY")
    assert "named like a checkpoint" in refusal(folder, folder / "model.safetensors")
    os.link(folder / "model.safetensors", out.with_name("link.gguf"))
    assert "being read or written, as" in refusal(folder, out.with_name("link.gguf"))


def test_calibration_without_compensation_equals_its_two_steps(moe, out, tmp_path):
    text, matrix, other = tmp_path / "text.txt", tmp_path / "importance.gguf", tmp_path / "other.gguf"
    text.write_text(TEXT, encoding="utf-8")
    sizes = ("-c", 32, "--chunks", 2, "--backend", "reference")
    assert run_cli("imatrix", moe, "-f", text, "-o", matrix, *sizes).exit_code == 0
    quantize(moe, other, "--imatrix", matrix)
    quantize(moe, out, "--calibration", text, "--no-compensation", *sizes)
    one, two = (open_gguf(path).tensors.values() for path in (out, other))
    assert [t.data.tobytes() for t in one] == [t.data.tobytes() for t in two]
    assert "being read" in refusal(moe, text, "--calibration", text, *sizes)
    text.write_text("Too short.", encoding="utf-8")
    assert "text.txt" in refusal(moe, out, "--calibration", text, "--backend", "reference")


def test_fallbacks_are_reported_and_a_dry_run_foretells_the_file(tmp_path, out):
    model = write_llama(tmp_path / "model.gguf", ffn=100, types="F32")
    dry = run_cli("quantize", model, "--dry-run", "-o", out)
    assert (dry.exit_code, list(out.parent.iterdir())) == (0, [])
    assert re.search(r"blk.0.ffn_down.weight +\[256, 100\] +F16 +50.0 KiB +in place of Q4_K", dry.stdout)
    result = quantize(model, out)
    assert "rows of 100, so these fall back to F16: blk.0.ffn_down.weight" in result.stderr
    tensors = open_gguf(out).tensors.values()
    bits = 8 * sum(t.nbytes for t in tensors) / sum(t.size for t in tensors)
    assert re.search(rf"All +21 +2 .* {bits:.2f} ", result.stdout)
    assert dry.stdout.splitlines()[-1] == result.stdout.splitlines()[-1].replace("Wrote", "Would write")
    assert all(re.search(rf"{t.name} .* {t.type} ", dry.stdout) for t in tensors)


def test_requantizing_warns_and_leaves_tensors_of_the_right_type_alone(tmp_path, out):
    model = write_llama(tmp_path / "model.gguf", types={"output.*": "Q6_K", "*": "Q8_0"})
    assert "Warning: Requantizing from Q8_0" in quantize(model, out).stderr
    old, new = open_gguf(model).tensors, open_gguf(out).tensors
    assert new["output.weight"].data.tobytes() == old["output.weight"].data.tobytes()
    decoded = write_llama(tmp_path / "floats.gguf", tensors={name: values(one) for name, one in old.items()})
    quantize(decoded, other := out.with_name("other.gguf"))
    name = "blk.0.attn_q.weight"
    assert new[name].data.tobytes() == open_gguf(other).tensors[name].data.tobytes()


def test_copy_changes_only_what_is_named(tmp_path, out):
    extra = {
        "ids.weight": np.arange(512, dtype=np.int32).reshape(2, 256),
        "row.weight": np.ones((1, 256), "f4"),
    }
    model = write_llama(tmp_path / "m.gguf", types="F16", tensors=extra, metadata={"general.alignment": 64})
    quantize(model, out, "--type", "copy")
    assert out.read_bytes() == model.read_bytes()
    quantize(model, out, "--type", "COPY", "--tensor-type", r"1\.ATTN_Q|ids|row=q8_0")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(out).tensors}
    assert types == {t.name: t.type for t in open_gguf(model).tensors.values()} | {
        "blk.1.attn_q.weight": "Q8_0"
    }


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("name", "dtype", "recipe"),
    [
        ("blk.1.ffn_up.weight", "f2", "Q4_K_M"),
        ("blk.1.ffn_up.weight", "f2", "COPY"),
        ("blk.1.ffn_up.weight", "f4", "F16"),
        ("blk.1.ffn_norm.weight", "f4", "Q8_0"),
    ],
)
def test_weights_that_are_not_finite_leave_no_shard(bad, name, dtype, recipe, tmp_path, out):
    array = np.ones((512, 256) if "up" in name else 256, dtype)
    array.flat[-1] = bad
    model = write_llama(tmp_path / "model.gguf", types="F16", tensors={name: array})
    line = refusal(model, out, "--type", recipe, "--shard-size", "300K")
    assert re.search(rf"model.gguf, tensor '{name}': .*NaN or infinity", line)


@pytest.mark.parametrize("stored", ["BF16", "Q4_K"])
def test_nan_is_found_in_what_is_only_copied(stored, tmp_path, out):
    model = write_llama(tmp_path / "model.gguf", types=stored)
    data = open_gguf(model).tensors["output.weight"].data.tobytes()
    model.write_bytes(model.read_bytes().replace(data, b"\xff\xff" + data[2:]))
    assert "NaN" in refusal(model, out, "--type", "COPY")


def test_importance_must_fit_and_matter(moe, out, tmp_path):
    others = importance_for(write_llama(tmp_path / "other.gguf"), tmp_path / "others.gguf")
    assert "another model" in refusal(moe, out, "--imatrix", others)
    own = importance_for(moe, tmp_path / "own.gguf")
    assert "would change nothing" in refusal(moe, out, "--imatrix", own, "--type", "BF16")
    assert "being read" in refusal(moe, own, "--imatrix", own)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--type", "Q4_K_XL"], 2, "Q4_K_M"),
        (["--tensor-type", "attn_v"], 2, "REGEX=TYPE"),
        (["--tensor-type", "attn_(v=Q8_0"], 2, "not a regular expression"),
        (["--tensor-type", "attn_v=Q4_K_M"], 2, "not a tensor type"),
        (["--tensor-type", "attn_v=I8"], 2, "cannot be I8"),
        (["--tensor-type", "attn_norm=Q8_0"], 1, "matches no weight matrix"),
        (["--type", "COPY", "--pure"], 2, "Drop one"),
        (["--imatrix", "a", "--calibration", "b"], 2, "Drop one"),
        (["--chunks", "4"], 2, "only to --calibration"),
        (["--device", "cpu"], 2, "only to --calibration"),
        (["--type", "IQ2_M", "--imatrix", "a", "--chunks", "4"], 2, "--imatrix takes its place"),
        (["--imatrix", "a", "--effort", "high"], 2, "Drop one"),
        (["--effort", "high", "--no-compensation"], 2, "Drop one"),
        (["--target-size", "1M", "--ram", "8G"], 2, "only to --target-size auto"),
        (["--target-size", "1M", "-c", "64", "--chunk-size", "32"], 2, "Drop one"),
        (["--target-size", "1M,large"], 2, "'large' is not a size"),
        (["--target-size", "1M,1000K"], 2, "1MB is asked for twice"),
        (["--type", "Q4_K,q4_k_m"], 2, "Q4_K_M is asked for twice"),
        (["--no-compensation"], 2, "only to --calibration"),
        (["--calibration", "a", "--target-size", "1M", "--target-bpw", "4"], 2, "both choose the types"),
        (["--calibration", "a", "--target-bpw", "4", "--type", "Q8_0"], 2, "both choose the types"),
        (["--calibration", "a", "--target-bpw", "nan"], 2, "--target-bpw"),
        (["--mix", "a", "--pure"], 2, "both choose the types"),
        (["--shard-size", "4"], 2, "Give a unit"),
        (["--imatrix", "absent.gguf"], 1, "absent.gguf"),
    ],
)
def test_options_work_or_are_refused(options, status, words, moe, out):
    assert words in refusal(moe, out, *options, status=status)


@pytest.mark.parametrize("command", [["quantize", "--type", "COPY"], ["edit"]], ids=lambda words: words[0])
def test_no_spelling_of_the_input_is_overwritten(command, moe, out):
    assert run_cli(*command, moe, "-o", out, "--shard-size", "2M").exit_code == 0
    shards = sorted(out.parent.iterdir())
    os.link(shards[1], hard := out.with_name("hard.gguf"))
    os.symlink(shards[1], soft := out.with_name("soft.gguf"))
    before = {path: path.read_bytes() for path in out.parent.iterdir()}
    for target in ([shards[0]], [shards[-1]], [hard], [soft], [out, "--shard-size", "2M"]):
        result = run_cli(*command, shards[0], "-o", *target)
        assert (result.exit_code, "Give another name" in result.stderr) == (1, True)
    assert {path: path.read_bytes() for path in out.parent.iterdir()} == before


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_before_the_model_is_looked_for(out):
    os.mkfifo(out)
    assert "device or a pipe" in refusal("absent.gguf", out)


def test_a_full_disk_is_foreseen(moe, out, monkeypatch):
    usage = shutil.disk_usage(out.parent)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "No space left" in refusal(moe, out)


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_disk_that_fills_at_a_later_shard_leaves_none(step, moe, out, monkeypatch):
    real, calls = getattr(os, step), []

    def failing(*args):
        calls.append(args)
        if len(calls) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*args)

    monkeypatch.setattr(os, step, failing)
    assert "No space left" in refusal(moe, out, "--type", "COPY", "--shard-size", "1M")


def test_memory_does_not_grow_with_a_tensor_or_with_the_layers(tmp_path, out, monkeypatch):
    monkeypatch.setattr(source, "PIECE_VALUES", 1 << 15)
    peaks = []
    for layers, ffn in [(1, 512), (1, 512), (10, 512), (1, 16384)]:  # the first compiles
        model = write_llama(tmp_path / f"{len(peaks)}.gguf", layers=layers, ffn=ffn, types="F16")
        tracemalloc.start()
        try:
            quantize(model, out, "--type", "Q8_0", "-t", 1)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert max(peaks[2:]) < peaks[1] + (1 << 20)
