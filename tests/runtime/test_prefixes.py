"""Prefixes on disk."""

import math
import os
import re
import stat
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest

import quantkit
from quantkit.runtime.cache.disk import Archive
from quantkit.runtime.cache.folder import Folder, private_folder
from quantkit.runtime.cache.step import PAGE
from tests.adapters.test_gguf import EVERY_MATRIX, write_adapter
from tests.commands import run_cli
from tests.runtime.common import Recital, finish, some_tokens
from tests.runtime.hashing import batch_with, truth, windows_for
from tests.tiny_models import CASES, write_llama

TEXT = some_tokens(1000)
KINDS = {
    "whole": (0, None),
    "windows": (0, windows_for(4, 2)),
    "state": (8, None),
    "both": (8, windows_for(4, 4)),
}


def after_restart(folder, text=TEXT, kind="whole", limit=math.inf, **options):
    """How much of the text is reused. Its logits must be right."""
    archive, (slots, windows) = Archive(Folder(private_folder(folder), limit), b"model"), KINDS[kind]
    finish(batch_with(slots, 2048, windows, archive)[0], job := Recital(text, len(text), **options))
    archive.folder.flush()
    assert job.logits[0][0] == truth(text)
    return job.reused


def files(folder):
    return sorted(folder.glob("*/*.*"))


@pytest.mark.parametrize("kind", KINDS)
def test_prompts_and_marked_prefixes_survive_a_restart(tmp_path, kind):
    assert after_restart(tmp_path, kind=kind, marks=[300]) == 0
    assert after_restart(tmp_path, kind=kind) == 960
    assert after_restart(tmp_path, [*TEXT[:300], *some_tokens(200, 1)], kind) == 256
    assert after_restart(tmp_path, [-(1 << 62), *TEXT[1:]], kind) == 0
    assert after_restart(tmp_path, [-(1 << 62), *TEXT[1:]], kind) == 960


def test_tenants_are_apart_and_files_are_private(tmp_path):
    tenants = [("secret", b"salt"), ("secret", b"pepper"), ("other", b"salt")]
    folder = tmp_path / "new"
    assert (after_restart(folder, tenant=None), files(folder)) == (0, [])
    for want in (0, 960):
        assert [after_restart(folder, tenant=tenant) for tenant in tenants] == [want] * 3
    assert all(re.fullmatch(r"[0-9a-f]{64}\.pages", path.name) for path in files(folder))
    if sys.platform != "win32":
        for path in (folder, *folder.rglob("*")):
            assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "another's", "gone"])
@pytest.mark.parametrize("suffix", [".pages", ".window_pages", ".states"])
def test_a_damaged_file_is_ignored_and_written_again(tmp_path, damage, suffix):
    after_restart(tmp_path, kind="both", marks=[300])
    last, *_, first = sorted(tmp_path.glob(f"*/*{suffix}"), key=lambda path: path.stat().st_mtime_ns)
    good = last.read_bytes()
    changed = {"flipped": good[:-1] + b"\1", "cut": good[:-8], "another's": first.read_bytes()}
    last.unlink() if damage == "gone" else last.write_bytes(changed.get(damage, b""))
    assert after_restart(tmp_path, kind="both") == 256
    assert last.read_bytes() == good


def test_the_least_recently_used_go_first_and_from_their_ends(tmp_path):
    limit, (one, two, three) = 40 * 4096, (some_tokens(1000, seed) for seed in range(3))
    (stranger := private_folder(tmp_path) / "notes").write_text("Not ours.")
    assert [after_restart(tmp_path, text, limit=limit) for text in (one, two, one, three)] == [0, 0, 960, 0]
    assert len(files(tmp_path)) <= 40
    assert [after_restart(tmp_path, text, limit=limit) for text in (one, three)] == [960, 960]
    assert 0 < after_restart(tmp_path, two, limit=limit) <= 10 * PAGE
    assert after_restart(tmp_path, some_tokens(1000, 4), limit=5 * 4096) == 0
    assert (len(files(tmp_path)), after_restart(tmp_path, some_tokens(1000, 4), limit=5 * 4096)) == (
        5,
        5 * PAGE,
    )
    assert stranger.exists()


def test_two_users_of_a_folder_keep_within_its_limit(tmp_path):
    reused = []

    def work(seeds):
        reused.extend(after_restart(tmp_path, some_tokens(400, seed), limit=20 * 4096) for seed in seeds)

    other = threading.Thread(target=work, args=([0, 1, 2, 3, 4, 4],))
    other.start()
    work([4, 3, 2, 1, 0, 0])
    other.join()
    assert len(reused) == 12
    assert any(reused)
    assert len(files(tmp_path)) <= 20


def test_a_disk_that_fails_stops_nothing(tmp_path, caplog):
    (private_folder(tmp_path) / "partial").mkdir()
    assert after_restart(tmp_path) == 0
    assert caplog.text.count("Some prefixes are not kept") == 1


def reuse(path, folder, tokens=TEXT[:800], **options):
    engine = quantkit.load(path, "cpu", **{"context": 1024, **options}, prompt_cache=folder)._engine
    reused = engine.begin(tokens := list(tokens))
    logits = engine.next_logits(tokens, growing=True)
    engine._cache._archive.folder.flush()
    return reused, logits


@pytest.mark.parametrize(("case", "kind"), [("gemma3", "f16"), ("lfm2", "f16"), ("gemma3", "q4_0")])
def test_real_kernels_give_the_same_bits_from_disk(tmp_path, case, kind):
    path = CASES[case].but({"context_length": 2048}).write(tmp_path / "m.gguf")
    run = partial(reuse, path, tmp_path, cache_type_k=kind, cache_type_v=kind)
    (none, want), (reused, got) = run(), run(context=2048, threads=1)
    assert (none, reused) == (0, 768)
    np.testing.assert_array_equal(got, want)


def test_whatever_shapes_the_cache_is_in_the_key(tmp_path):
    path, tokens = write_llama(tmp_path / "m.gguf", layers=1), TEXT[:70]
    yarn = {"rope_scaling": "yarn", "yarn_orig_ctx": 256}
    others = [{}, {"backend": "reference"}, {"cache_type_k": "q8_0"}, {"rope_freq_base": 99}, yarn]
    write_adapter(adapter := tmp_path / "adapter.gguf", path, EVERY_MATRIX)
    others += [{"lora": adapter}, {"lora": [(adapter, 0.5)]}]
    for options in [*others, yarn | {"context": 2048}]:
        assert [reuse(path, tmp_path, tokens, **options)[0] for _ in range(2)] == [0, 64]
    before = path.stat()
    write_llama(path, layers=1, seed=1)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reuse(path, tmp_path, tokens)[0] == 0


def test_a_failed_computation_is_not_kept(tmp_path):
    path = write_llama(tmp_path / "m.gguf", tensors={"output_norm.weight": np.full(256, np.nan, np.float32)})
    with pytest.raises(quantkit.Error, match="NaN"):
        reuse(path, tmp_path, TEXT[:300])
    assert not files(tmp_path)


def test_run_resumes_what_another_process_left(tiny, tmp_path):
    arguments = ["run", str(tiny), "-p", "why is the sky blue? " * 9, "-n", "4", "--temp", "0", "--no-stdin"]
    command = [sys.executable, "-m", "quantkit", *arguments, "--prompt-cache", str(tmp_path)]
    first = subprocess.run(command, capture_output=True, text=True, check=True)
    second = run_cli(*arguments, "--slot-save-path", tmp_path)
    assert second.stdout == first.stdout
    assert ["more from the cache" in each.stderr for each in (first, second)] == [False, True]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt_cache": __file__}, "is a file"),
        ({"prompt_cache": ""}, "Give a path"),
        ({"cache_disk": 5}, "--prompt-cache"),
        ({"prompt_cache": "x", "cache_disk": "1GiB"}, "in MiB"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_sought(options, cause):
    with pytest.raises(quantkit.Error, match=cause):
        quantkit.load("absent.gguf", **options)
