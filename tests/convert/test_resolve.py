"""Local forms of MODEL, and the cache."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from quantkit.errors import ArgumentError, StorageError, UnsupportedError
from quantkit.format import open_gguf
from quantkit.sources.resolve import resolve_model
from tests.convert.checkpoints import edit_json, write_checkpoint

pytestmark = pytest.mark.usefixtures("cache")

RESOLVE = "import sys; from quantkit.sources.resolve import resolve_model; "
# Stops in the middle of writing, until its stdin is closed.
PAUSED = RESOLVE + "resolve_model(sys.argv[1], lambda *_: (print(flush=True), sys.stdin.read()))"
REPORTING = (
    RESOLVE
    + "import logging; logging.basicConfig(level='INFO', stream=sys.stdout); resolve_model(sys.argv[1])"
)


def start(code, spec):
    command = [sys.executable, "-X", "utf8", "-c", code, str(spec)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")


def never(done, total):
    pytest.fail("converted again")


def kept_files(cache):
    return sorted(
        path.name for path in cache.glob("models/**/*") if path.is_file() and path.suffix != ".lock"
    )


def matrix_type(path):
    with open_gguf(path) as file:
        return file.tensors["blk.0.ffn_up.weight"].type


def test_gguf_files_and_folders_are_used_in_place(tmp_path, cache):
    shards = [tmp_path / f"m-0000{number}-of-00002.GGUF" for number in (1, 2)]
    for path in [*shards, tmp_path / "config.json"]:
        path.touch()
    assert resolve_model(str(shards[1])) == shards[1]
    assert resolve_model(tmp_path) == shards[0]
    assert not cache.exists()
    with pytest.raises(ArgumentError, match="cannot apply"):
        resolve_model(f"{shards[0]}:Q4_0")


def test_a_checkpoint_is_converted_once_for_each_type(folder, cache):
    calls = []
    path = resolve_model(folder, lambda *call: calls.append(call))
    assert calls[-1][0] == calls[-1][1] > 0
    assert path.is_relative_to(cache)
    assert (matrix_type(path), matrix_type(resolve_model(f"{folder}:q4_0"))) == ("Q8_0", "Q4_0")
    (folder / "notes.txt").touch()
    (folder / "own.gguf").touch()
    assert resolve_model(f"{folder}:Q8_0", never) == resolve_model(folder / ".." / folder.name, never) == path
    with pytest.raises(UnsupportedError, match="F32, F16, BF16, Q8_0, Q6_K"):
        resolve_model(f"{folder}:Q4_K_XL")


def test_a_folder_wins_over_a_repository_of_its_name(tmp_path, monkeypatch):
    write_checkpoint(tmp_path / "owner" / "repo")
    monkeypatch.chdir(tmp_path)
    assert matrix_type(resolve_model("owner/repo:F16")) == "F16"


@pytest.mark.parametrize("change", ["weights", "config", "new-template"])
def test_changed_files_replace_the_entry(change, folder, cache):
    before = resolve_model(folder).read_bytes()
    resolve_model(f"{folder}:F16")
    if change == "weights":
        write_checkpoint(folder, seed=1)
    elif change == "config":
        edit_json(folder / "config.json", rope_theta=600.0)
    else:
        (folder / "chat_template.jinja").write_text("new")
    assert resolve_model(folder).read_bytes() != before
    assert kept_files(cache) == ["entry.json", "model.gguf"]


def test_a_folder_that_changes_during_conversion_is_not_cached(folder, cache):
    with pytest.raises(StorageError, match="changed during"):
        resolve_model(folder, lambda *_: (folder / "generation_config.json").write_text("{}"))
    assert kept_files(cache) == []


@pytest.mark.parametrize("name", ["model.gguf", "entry.json"])
def test_a_damaged_entry_is_made_again(name, folder):
    path = resolve_model(folder)
    want = path.read_bytes()
    os.truncate(path.with_name(name), 20)
    assert resolve_model(folder).read_bytes() == want


@pytest.mark.parametrize(
    "spec", ["typo", "models/typo.gguf", "./a/b", "a/b/c", "../b", "a/b:../c", "C:\\m", Path("a/b"), "a\0b"]
)
def test_a_mistyped_path_is_not_taken_for_a_repository(spec, monkeypatch):
    monkeypatch.setitem(sys.modules, "quantkit.sources.prepare", None)
    with pytest.raises(StorageError, match="does not exist"):
        resolve_model(spec)


def test_a_cache_that_cannot_be_written(folder, cache):
    cache.touch()
    with pytest.raises(StorageError, match="QUANTKIT_CACHE"):
        resolve_model(folder)


def test_ctrl_c_leaves_nothing(folder, cache):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve_model(folder, interrupt)
    assert kept_files(cache) == []


@pytest.mark.skipif(os.name == "nt", reason="needs a limit on file size")
def test_a_disk_that_fills_during_the_write_leaves_nothing(folder, cache):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); "
    command = [sys.executable, "-B", "-c", limit + RESOLVE + "resolve_model(sys.argv[1])", folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "StorageError: Cannot write" in done.stderr.splitlines()[-1]
    assert kept_files(cache) == []


@pytest.mark.parametrize("next_type", ["Q8_0", "F16"])
def test_what_a_killed_conversion_leaves_is_removed_by_the_next(next_type, folder, cache):
    with start(PAUSED, folder) as process:
        process.stdout.readline()
        process.kill()
    assert [name.rpartition(".")[2] for name in kept_files(cache)] == ["partial"]
    assert matrix_type(resolve_model(f"{folder}:{next_type}")) == next_type
    assert kept_files(cache) == ["entry.json", "model.gguf"]


def test_a_running_conversion_is_waited_for_and_left_alone(folder):
    with start(PAUSED, folder) as first:
        first.stdout.readline()
        resolve_model(f"{folder}:F16")
        with start(REPORTING, folder) as second:
            notice = second.stdout.readline()
            first.communicate()
            rest = second.stdout.read()
    assert "Waiting for another process" in notice
    assert "Converting" not in rest
    assert (first.returncode, second.returncode) == (0, 0)
    assert matrix_type(resolve_model(folder, never)) == "Q8_0"


def test_a_version_1_entry_is_found_without_heavy_imports(cache):
    """Later releases must go on reading exactly this."""
    entry = cache / "models" / "v1" / "hub" / "owner--repo" / "q8_0"
    entry.mkdir(parents=True)
    (entry / "model.gguf").write_bytes(b"GGUF")
    (entry / "entry.json").write_text(json.dumps({"sizes": [4], "a later key": 1}))
    code = RESOLVE + "print(resolve_model(sys.argv[1])); print(*sys.modules)"
    command = [sys.executable, "-c", code, "Owner/Repo"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    path, modules = subprocess.check_output(command, text=True, env=offline).splitlines()
    assert Path(path) == entry / "model.gguf"
    assert not {"huggingface_hub", "gguf", "filelock", "tokenizers"} & set(modules.split())
