"""`quantkit pull`, the ways to name a repository, and files that other programs hold."""

import hashlib
import json
import shutil

import pytest
from huggingface_hub import constants, hf_hub_download

from quantkit import Error
from quantkit.sources.listing import cached_models
from quantkit.sources.resolve import resolve_model
from quantkit.sources.spec import ModelSpec, parse_spec
from tests.commands import run_cli
from tests.convert.checkpoints import SHARDS, write_checkpoint
from tests.convert.test_hub import GGUF_REPO, REPO, as_from_0_1_0, disconnect, failure, hub  # noqa: F401
from tests.convert.test_resolve import kept_files, never
from tests.tiny_models import write_llama

NEXT = "abcdef0123" * 4


@pytest.fixture
def site(hub, monkeypatch):  # noqa: F811
    """The hub, with `put(name, mark)` for a GGUF file. Retries do not wait."""

    def put(name, mark=""):
        metadata = {"general.name": name + mark}
        return write_llama(hub.root / GGUF_REPO / name, layers=1, width=32, ffn=32, metadata=metadata)

    hub.put = put
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
    monkeypatch.setattr("quantkit.sources.prepare._remote_headers", lambda *_: None)
    return hub


def succeeds(*words):
    result = run_cli(*words)
    assert result.exit_code == 0, result.stderr
    return result.stdout + result.stderr


def put_in_ollama(store, name, **layers):
    entries = []
    for kind, file in layers.items():
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        shutil.copy(file, store / "blobs" / f"sha256-{digest}")
        entries.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"layers": entries}))


@pytest.mark.parametrize(
    ("text", "location", "quant"),
    [
        ("hf.co/a/b:Q4_K_M", "a/b", "Q4_K_M"),
        ("HF.co/a/b:latest", "a/b", None),
        ("https://huggingface.co/a/b/", "a/b", None),
        ("https://huggingface.co/a/b/tree/main", "a/b", None),
        ("https://huggingface.co/a/b/tree/v2/Q8_0", "a/b@v2", "Q8_0"),
        ("https://huggingface.co/a/b/blob/main/config.json", "a/b", None),
        ("https://huggingface.co/a/b?show_file_info=m%20x.gguf", "a/b", "m x"),
        (
            "https://hf.co/a/b/resolve/refs%2Fpr%2F1/x/m-00002-of-00003.gguf?download=true",
            "a/b@refs/pr/1",
            "x/m",
        ),
        ("a/b@v1.0:F16", "a/b@v1.0", "F16"),
        ("a/b:F16@v1.0", "a/b@v1.0", "F16"),
    ],
)
def test_the_ways_to_name_a_repository(text, location, quant):
    assert parse_spec(text) == ModelSpec(location, quant)


@pytest.mark.parametrize(
    "text",
    ["https://example.com/a/b", "https://hf.co/datasets/a", "a/b@../c", "a/b@x@y", "a/b@", "hf.co/a/b/c"],
)
def test_what_names_no_repository(text):
    with pytest.raises(Error, match=r"web address|does not exist"):
        parse_spec(text)


def test_a_revision_has_a_copy_of_its_own(site):
    site.revisions["refs/pr/1"] = NEXT
    site.put("m-Q8_0.gguf")
    assert resolve_model(f"{GGUF_REPO}@refs/pr/1") != resolve_model(GGUF_REPO)
    assert f"{GGUF_REPO}@refs/pr/1:Q8_0" in succeeds("list")
    assert "has no revision" in failure(f"{GGUF_REPO}@typo")


def test_one_file_is_fetched_once_by_any_name(site):
    site.put("m-fp16.gguf")
    names = (f"https://hf.co/{GGUF_REPO}/blob/main/m-fp16.gguf", f"{GGUF_REPO}:F16", f"{GGUF_REPO}:fp16")
    assert len({resolve_model(name) for name in names}) == len(site.downloads) == 1


@pytest.mark.parametrize("first", ["", ":Q8_0", ":Q5_0"])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_bare_name_keeps_giving_what_was_cached_first(site, first, is_old):
    files = {quant: site.put(f"m-{quant}.gguf") for quant in ("Q4_K_M", "Q5_0", "Q8_0")}
    path = resolve_model(GGUF_REPO + first)
    assert path.read_bytes() == files[first[1:] or "Q4_K_M"].read_bytes()
    if is_old:
        as_from_0_1_0(path)
    assert resolve_model(GGUF_REPO) == path
    if not is_old or first == ":Q8_0":
        for quant in files:
            resolve_model(f"{GGUF_REPO}:{quant}")
    site.downloads.clear()
    succeeds("pull", GGUF_REPO)
    assert (resolve_model(GGUF_REPO), site.downloads) == (path, [])


def test_pull_updates_and_a_failure_keeps_the_old_copy(site, cache):
    old = site.put("m-Q8_0.gguf").read_bytes()
    succeeds("pull", GGUF_REPO)
    site.commit = NEXT  # with the same file
    succeeds("pull", GGUF_REPO)
    assert len(site.downloads) == 1

    new = site.put("m-Q8_0.gguf", "new").read_bytes()
    site.cut_after["m-Q8_0.gguf"] = 5000
    assert run_cli("pull", GGUF_REPO).exit_code == 1
    assert "(unfinished)" in succeeds("list")
    with resolve_model(GGUF_REPO).open("rb") as in_use:
        assert in_use.read() == old
    site.failures.clear()
    assert "Resuming" in succeeds("pull", GGUF_REPO)
    assert (resolve_model(GGUF_REPO).read_bytes(), site.starts) == (new, [5000])
    assert kept_files(cache) == ["entry.json", "model.gguf"]


def test_a_checkpoint_is_resumed_and_its_update_frees_the_old_download(site, tmp_path):
    site.cut_after[SHARDS[1]] = 3000
    failure(REPO)
    site.failures.clear()
    old = resolve_model(REPO).read_bytes()
    assert (site.starts, site.downloads.count(SHARDS[1])) == ([3000], 2)
    assert "Converting" not in succeeds("pull", REPO)
    blobs = len(list(tmp_path.glob("downloads/*/blobs/*")))

    write_checkpoint(site.root / REPO, sharded=True, seed=1)
    site.commit = NEXT
    succeeds("pull", REPO)
    assert resolve_model(REPO, never).read_bytes() != old
    assert [path.name for path in tmp_path.glob("downloads/*/snapshots/*")] == [NEXT]
    assert len(list(tmp_path.glob("downloads/*/blobs/*"))) == blobs


def test_a_resumed_file_with_wrong_bytes_is_dropped(site, cache):
    whole = site.put("m-Q8_0.gguf").read_bytes()
    site.cut_after["m-Q8_0.gguf"] = 5000
    failure(GGUF_REPO)
    site.failures.clear()
    next(cache.rglob("*.incomplete")).write_bytes(whole[:4000] + b"\xff" * 1000)
    assert "arrived damaged" in failure(GGUF_REPO)
    assert resolve_model(GGUF_REPO).read_bytes() == whole


def test_pull_gets_the_projector_and_updates_it(site, monkeypatch):
    monkeypatch.setattr("quantkit.sources.projectors.ARCHITECTURES", ("llama",))
    monkeypatch.setattr("quantkit.sources.projectors._opened", lambda file, model: file.close())
    site.put("m-Q8_0.gguf")
    succeeds("pull", GGUF_REPO)  # which notes that there is none
    for mark in ("first", "second"):
        projector = site.put("mmproj-F16.gguf", mark)
        succeeds("pull", GGUF_REPO)
        (model,) = cached_models()
        assert model.projector.read_bytes() == projector.read_bytes()
    assert site.downloads == ["m-Q8_0.gguf", projector.name, projector.name]


def test_what_cannot_be_resumed_is_left_to_huggingface_hub(site, monkeypatch, cache):
    monkeypatch.setattr(constants, "HF_XET_HIGH_PERFORMANCE", True)
    monkeypatch.delattr("quantkit.sources.hub.transfer")
    file = site.put("m-Q8_0.gguf")
    assert resolve_model(GGUF_REPO).read_bytes() == file.read_bytes()
    assert kept_files(cache) == ["entry.json", "model.gguf"]


def test_a_rate_limit_is_waited_out(site):
    site.limited = ["listing", "listing", "config.json", SHARDS[0]]
    resolve_model(REPO)
    assert site.limited == []
    site.limited = ["listing"] * 20
    assert "HTTP 429" in failure(GGUF_REPO)


def test_a_file_in_hugging_faces_cache_is_used_where_it_lies(site, disconnect, cache):  # noqa: F811
    for name in ("m-Q4_K_M.gguf", "m-UD-Q2_K.gguf", "m-Q2_K.gguf", "m-Q6_K.gguf"):
        site.put(name)
    theirs = hf_hub_download(GGUF_REPO, "m-Q6_K.gguf")
    site.commit = NEXT
    assert theirs in succeeds("pull", GGUF_REPO)
    hf_hub_download(GGUF_REPO, "m-UD-Q2_K.gguf")
    assert resolve_model(f"{GGUF_REPO}:Q2_K").is_relative_to(cache)
    assert site.downloads == ["m-Q6_K.gguf", "m-UD-Q2_K.gguf", "m-Q2_K.gguf"]
    disconnect()
    assert str(resolve_model(f"{GGUF_REPO.lower()}:q6_k")) == theirs


def test_ollamas_models_are_used_by_their_names(site, disconnect, tmp_path):  # noqa: F811
    store, file = tmp_path / "ollama", site.put("m-Q8_0.gguf")
    names = {
        "registry.ollama.ai/library/tiny/latest": "tiny",
        "registry.ollama.ai/library/tiny/1b": "Tiny:1b",
        "registry.ollama.ai/someone/tiny/latest": "ollama.com/someone/tiny:latest",
        f"hf.co/{GGUF_REPO}/Q8_0": f"hf.co/{GGUF_REPO}:Q8_0",
    }
    for manifest in names:
        put_in_ollama(store, manifest, model=file)
    put_in_ollama(store, "registry.ollama.ai/library/tuned/latest", model=file, adapter=file)
    (store / "manifests/registry.ollama.ai/library/tiny/damaged").write_text("[")
    succeeds("pull", f"{GGUF_REPO}:Q8_0")
    disconnect()
    assert {resolve_model(name) for name in [*names.values(), GGUF_REPO]} == set(store.glob("blobs/*"))
    assert site.downloads == []
    assert "--lora" in failure("tuned")
    assert "does not exist" in failure("tiny:damaged")
