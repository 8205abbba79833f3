"""`quantkit list` and `quantkit rm`."""

import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from quantkit.format import open_gguf
from quantkit.format.report import readable_size
from quantkit.sources.cache import lock_of
from quantkit.sources.listing import cached_models
from quantkit.sources.resolve import resolve_model
from tests.commands import run_cli
from tests.convert.checkpoints import SHARDS
from tests.convert.test_hub import GGUF_REPO, REPO, failure, hub  # noqa: F401
from tests.convert.test_pull import NEXT, put_in_ollama, site, succeeds  # noqa: F401
from tests.convert.test_resolve import kept_files

pytestmark = pytest.mark.usefixtures("site")
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs links, or deletes an open file")


def refused(*words):
    result = run_cli(*words)
    assert result.exit_code == 1
    return result.stderr


def listed():
    lines = succeeds("list").split("\nTotal")[0].splitlines()
    return [line.split("  ")[0] for line in lines if line and not line.startswith("Kernels")]


def stored_bytes(*folders):
    files = [path for folder in folders for path in folder.rglob("*")]
    return sum(path.stat().st_size for path in files if path.is_file() and not path.is_symlink())


def test_the_last_type_takes_the_checkpoint_with_it(cache, tmp_path):
    assert "no models yet" in succeeds("list")
    for quant in ("Q8_0", "F32"):
        succeeds("pull", f"{REPO}:{quant}")
    assert listed() == ["MODEL", f"{REPO}:F32", f"{REPO}:Q8_0", "ALSO ON DISK", f"{REPO} (checkpoint)"]
    assert [model.name for model in cached_models()] == listed()[1:3]
    total = stored_bytes(cache / "models", cache / "kernels", tmp_path / "hub" / REPO)
    assert f"Total: {readable_size(total)}" in succeeds("list")

    assert "Name one, or add --yes" in refused("rm", REPO)
    assert "not among the models" in refused("rm", f"{REPO}:Q4_0")
    succeeds("rm", f"hf.co/{REPO.lower()}:f32")
    assert listed() == ["MODEL", f"{REPO}:Q8_0", "ALSO ON DISK", f"{REPO} (checkpoint)"]
    succeeds("rm", REPO)
    assert (kept_files(cache), list(tmp_path.glob("downloads/models--*"))) == ([], [])


def test_a_model_that_is_listed_without_a_quant_goes_alone(site):  # noqa: F811
    site.put("m.gguf")
    bare = resolve_model(GGUF_REPO)
    site.put("m-Q4_0.gguf")
    other = resolve_model(f"{GGUF_REPO}:Q4_0")
    succeeds("rm", GGUF_REPO)
    assert (bare.exists(), other.exists()) == (False, True)


def test_a_checkpoint_can_go_alone(site):  # noqa: F811
    path = resolve_model(REPO)
    succeeds("rm", REPO, "--checkpoint")
    site.downloads.clear()
    succeeds("pull", REPO)
    assert "(checkpoint)" not in succeeds("list")
    assert (resolve_model(REPO), site.downloads) == (path, [])


@pytest.mark.parametrize("answer", ["no terminal", "no", "yes", "--yes"])
def test_what_another_program_downloaded_needs_consent(answer, site, monkeypatch, tmp_path):  # noqa: F811
    site.put("m-Q8_0.gguf")
    (site.root / REPO / "model.onnx").write_text("not ours to read")
    gguf = Path(hf_hub_download(GGUF_REPO, "m-Q8_0.gguf"))
    shard, other = (Path(hf_hub_download(REPO, name)) for name in (SHARDS[0], "model.onnx"))
    ours = resolve_model(REPO)
    if answer in ("no", "yes"):
        monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda _: True, raising=False)
    flags, agreed = ["--yes"] * (answer == "--yes"), "yes" in answer
    typed = "n\n" if answer == "no" else "y\n"
    codes = [run_cli("rm", repo, *flags, input=typed).exit_code for repo in (REPO, GGUF_REPO)]
    assert codes == [0, 0 if agreed else 1]
    assert (gguf.exists(), shard.exists()) == (not agreed, not agreed)
    assert (other.exists(), ours.exists(), shard.with_name(SHARDS[1]).exists()) == (True, False, False)
    assert scan_cache_dir(tmp_path / "downloads").warnings == []


def test_a_file_that_was_fetched_again_is_no_longer_ours(tmp_path):
    resolve_model(REPO)
    shutil.rmtree(tmp_path / "downloads")
    theirs = Path(hf_hub_download(REPO, SHARDS[0]))
    assert "Kept" in succeeds("rm", REPO)
    assert theirs.exists()


@posix_only
def test_shared_bytes_count_once_and_go_with_their_last_name(site, tmp_path):  # noqa: F811
    size, root = site.put("m-Q8_0.gguf").stat().st_size, tmp_path / "downloads"
    site.revisions["v2"] = NEXT
    shutil.copytree(site.root / GGUF_REPO, site.root / "Other/Copy")
    wanted = [(GGUF_REPO, "main"), (GGUF_REPO, "v2"), ("Other/Copy", "main")]
    files = [Path(hf_hub_download(repo, "m-Q8_0.gguf", revision=revision)) for repo, revision in wanted]
    (shared := root / "blobs/ab/abcd").parent.mkdir(parents=True)
    for blob in {file.resolve() for file in files}:
        blob.replace(shared)
        blob.symlink_to("../../blobs/ab/abcd")
    put_in_ollama(tmp_path / "ollama", "registry.ollama.ai/library/tiny/latest", model=shared)
    (linked := next(tmp_path.glob("ollama/blobs/*"))).unlink()
    os.link(shared, linked)
    assert f"Total: {readable_size(size)}" in succeeds("list")

    for name, left in ((f"{GGUF_REPO}@v2", 2), (GGUF_REPO, 1), ("Other/Copy", 0)):
        assert "Freed 0.0 KiB" in succeeds("rm", name, "--yes")
        assert (sum(file.exists() for file in files), shared.exists()) == (left, bool(left))
    assert "ollama rm" in refused("rm", "tiny", "--yes")
    assert linked.stat().st_size == size


@posix_only
def test_no_link_is_followed_out_of_a_cache(site, tmp_path):  # noqa: F811
    outside = site.put("m-Q8_0.gguf")
    (blob := Path(hf_hub_download(GGUF_REPO, outside.name)).resolve()).unlink()
    blob.symlink_to(outside)
    succeeds("rm", GGUF_REPO, "--yes")
    entry = resolve_model(REPO).parent
    (entry / "download").symlink_to(outside.parent)
    moved = entry.rename(tmp_path / "moved")
    entry.symlink_to(moved)
    assert "leads out of the cache" in refused("rm", REPO, "--yes")
    entry.unlink()
    moved.rename(entry)
    succeeds("rm", REPO)
    assert (outside.exists(), entry.exists()) == (True, False)


def test_the_users_files_stay(folder, cache):
    before, path = stored_bytes(folder), resolve_model(folder)
    (notes := path.with_name("notes.txt")).write_text("mine")
    assert "is a file" in refused("rm", folder / "config.json", "--yes")
    assert "Kept" in succeeds("rm", folder)
    other = resolve_model(f"{folder}:F32")  # which sweeps
    assert (stored_bytes(folder), notes.exists(), path.exists()) == (before, True, False)
    shutil.rmtree(folder)
    succeeds("rm", listed()[1])
    assert not other.exists()


@posix_only
def test_beside_a_download_and_a_reader():
    path = resolve_model(REPO)
    with lock_of(path.parent.with_name("f16")):
        path.parent.with_name("f16").mkdir()
        assert "Another process" in refused("rm", f"{REPO}:Q8_0")
    with open_gguf(path) as file:
        succeeds("rm", REPO)
        assert file.tensors["output_norm.weight"].data.any()
        file.check_unchanged()


def test_unfinished_downloads_and_projectors_are_not_models(site, cache, tmp_path):  # noqa: F811
    site.put("m-Q8_0.gguf")
    site.cut_after = {"m-Q8_0.gguf": 5000, SHARDS[0]: 3000}
    for repo in (GGUF_REPO, REPO):
        failure(repo)
    assert [name.rpartition(" ")[2] for name in listed()[2:]] == [
        "(unfinished)",
        "(checkpoint)",
        "(unfinished)",
    ]
    for repo in (GGUF_REPO, REPO):
        succeeds("rm", repo)
    assert not list(tmp_path.rglob("*.incomplete"))

    site.failures.clear()
    entry = resolve_model(GGUF_REPO).parent
    shutil.copytree(entry, entry.with_name("+mmproj"))
    assert listed() == ["MODEL", f"{GGUF_REPO}:Q8_0", "ALSO ON DISK", f"{GGUF_REPO} (projector)"]
    succeeds("rm", f"{GGUF_REPO}:Q8_0")
    assert kept_files(cache) == []


def test_the_other_caches(cache):
    ours = [cache / "kernels" / f"gemv_{'a' * 24}", cache / "texts" / f"{'b' * 24}.npz"]
    others = [cache / "texts" / "novel.txt", cache / "texts" / f"{'b' * 24}.lock"]
    for path in ours + others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(2048))
    assert "Total: 4.0 KiB" in succeeds("list")
    assert "Freed 4.0 KiB" in succeeds("rm", "--caches")
    assert [path.exists() for path in ours + others] == [False, False, True, True]
