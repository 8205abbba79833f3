"""A model's file that changes while in use gives the old model's result or an error that says so."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.errors import FileChangedError
from quantkit.format import open_gguf, output, writer
from tests.commands import run_cli
from tests.convert.checkpoints import write_checkpoint
from tests.tiny_models import write_llama

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows lets nobody change a mapped file")

CHANGED = "changed while it was in use"
TOKENS = [1, 50, 300, 7]


def overwrite(live, other):
    shutil.copyfile(other, live)


def overwrite_keeping_times(live, other):
    before = live.stat()
    shutil.copyfile(other, live)
    os.utime(live, ns=(before.st_atime_ns, before.st_mtime_ns))


def change_a_byte(live, other):
    with live.open("rb+") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(b"\x01")


def truncate(live, other):
    os.truncate(live, 100)


def move_and_overwrite(live, other):
    overwrite(live.rename(live.with_name("moved")), other)


def replace(live, other):
    Path(shutil.copy(other, live.with_name("new"))).replace(live)


def chmod_and_link(live, other):
    live.chmod(0o400)
    live.with_name("link").hardlink_to(live)


def delete(live, other):
    live.unlink()


HARMFUL = [overwrite, overwrite_keeping_times, change_a_byte, truncate, move_and_overwrite]
HARMLESS = [replace, chmod_and_link, delete]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("version") for _ in range(2)]
    for seed, folder in enumerate(folders):
        write_llama(folder / "m.gguf", seed=seed, types="F16")
        write_checkpoint(folder / "checkpoint", seed=seed)
    return folders


@pytest.fixture
def live(originals, tmp_path):
    """The copy keeps its times, so that a write shows even on a coarse clock."""
    return Path(shutil.copytree(originals[0], tmp_path / "live"))


@pytest.mark.parametrize("change", HARMFUL + HARMLESS)
def test_a_loaded_model(live, originals, change):
    model = quantkit.load(live / "m.gguf", threads=2)
    before = model.logits(TOKENS)
    reply = model.complete("the rain", max_tokens=20, temperature=0)
    next(reply)
    change(live / "m.gguf", originals[1] / "m.gguf")
    if change in HARMLESS:
        np.testing.assert_array_equal(model.logits(TOKENS), before)
        return
    with pytest.raises(FileChangedError, match=CHANGED):
        "".join(reply)
    with pytest.raises(FileChangedError, match=CHANGED):
        model.logits(TOKENS)


@pytest.mark.parametrize("change", [overwrite, truncate, replace, chmod_and_link])
@pytest.mark.parametrize(
    ("command", "source", "options"),
    [
        ("quantize", "m.gguf", ["--type", "Q8_0", "-t", "1"]),
        ("quantize", "m.gguf", ["--type", "F16", "-t", "1"]),
        ("quantize", "checkpoint", ["--type", "Q8_0", "-t", "1"]),
        ("convert", "checkpoint", []),
        ("edit", "m.gguf", ["--set", "general.name=x"]),
        ("dequant", "m.gguf", []),
    ],
)
def test_a_command_that_is_writing(live, originals, tmp_path, monkeypatch, command, source, options, change):
    (out := tmp_path / "out").mkdir()
    assert run_cli(command, live / source, "-o", tmp_path / "whole.gguf", *options).exit_code == 0
    name, write_data = source if source == "m.gguf" else "checkpoint/model.safetensors", writer.write_data

    def disturbed(file, tensors, alignment, progress):
        write_data(file, tensors[:1], alignment)
        change(live / name, originals[1] / name)
        write_data(file, tensors[1:], alignment)

    for module in (writer, output):
        monkeypatch.setattr(module, "write_data", disturbed)
    monkeypatch.setattr(
        "quantkit.kernels.cpu.parallel.machine.usable_cores", lambda: 1
    )  # which bounds reading ahead
    result = run_cli(command, live / source, "-o", out / "m.gguf", *options)
    if change in HARMLESS:
        assert (out / "m.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    else:
        assert (result.exit_code, list(out.iterdir())) == (1, [])
        assert f"{live / name} {CHANGED}" in result.stderr


@pytest.mark.parametrize("change", [overwrite, truncate])
@pytest.mark.parametrize(
    "use",
    [
        lambda data: quantkit.dequantize(data, "F16"),
        lambda data: quantkit.dequantize(data[100:], "F16", backend="reference"),
        lambda data: quantkit.matmul(np.ones((1, 256), np.float32), data, "F16"),
        lambda data: quantkit.quantize(data.view(np.float16), "Q8_0"),
    ],
    ids=["dequantize", "reference", "matmul", "quantize"],
)
def test_an_array_that_outlives_its_file(live, originals, change, use):
    with quantkit.open(live / "m.gguf") as file:
        data = file.tensors["token_embd.weight"].data
    change(live / "m.gguf", originals[1] / "m.gguf")
    with pytest.raises(FileChangedError, match=CHANGED):
        use(data)


def test_an_open_file(live, originals):
    file = quantkit.open(live / "m.gguf")
    overwrite(live / "m.gguf", originals[1] / "m.gguf")
    with pytest.raises(FileChangedError):
        _ = file.tensors["token_embd.weight"].data
    with pytest.raises(FileChangedError), file:
        pass


def test_every_shard_is_watched(live, tmp_path):
    assert run_cli("edit", live / "m.gguf", "-o", tmp_path / "s.gguf", "--shard-size", "1MB").exit_code == 0
    first, *_, last = sorted(tmp_path.glob("s-*"))
    file = open_gguf(first)
    truncate(last, None)
    with pytest.raises(FileChangedError, match=last.name):
        file.check_unchanged()


@pytest.mark.parametrize(
    ("mapping", "status", "said"),
    [
        ("file.tensors['token_embd.weight'].data", 1, CHANGED),
        ("numpy.memmap(path, mode='r')", -getattr(signal, "SIGBUS", 0), ""),
    ],
    ids=["ours", "another-library's"],
)
def test_a_program_that_reads_a_truncated_map_itself_gets_no_zeros(live, mapping, status, said):
    program = (
        "import os, sys, numpy, quantkit; path = sys.argv[1]; file = quantkit.open(path);"
        f"data = {mapping}; os.truncate(path, 100); print(data.sum())"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, live / "m.gguf"], capture_output=True, text=True, timeout=60, cwd=live
    )
    assert (done.returncode, done.stdout) == (status, "")
    assert said in done.stderr
