import json
import shutil
import socket
import threading
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from quantkit import Error
from quantkit.format import open_gguf
from quantkit.sources.gguf_choice import GGUFChoice
from quantkit.sources.resolve import resolve_model
from tests.commands import run_cli
from tests.convert.checkpoints import CONFIG, SHARDS, edit_json, write_checkpoint, write_json
from tests.convert.mock_hub import MockHub
from tests.convert.test_resolve import kept_files, matrix_type, never

REPO, GGUF_REPO = "Owner/Tiny", "Owner/Tiny-GGUF"


def use_endpoint(monkeypatch, url):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )


@pytest.fixture
def hub(tmp_path, cache, monkeypatch):
    write_checkpoint(tmp_path / "hub" / REPO, sharded=True)
    (tmp_path / "hub" / GGUF_REPO).mkdir()
    with MockHub(tmp_path / "hub") as server:
        use_endpoint(monkeypatch, server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


@pytest.fixture
def disconnect(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield lambda: use_endpoint(monkeypatch, f"http://127.0.0.1:{deaf.getsockname()[1]}")


@pytest.fixture
def publish(hub, convert):
    """`publish(name, type)` puts a GGUF in GGUF_REPO."""

    def run(name, type_name):
        return shutil.copy(convert(hub.root / REPO, type_name).path, hub.root / GGUF_REPO / name)

    return run


def as_from_0_1_0(path):
    """Give a cached model the record that the first release wrote."""
    record = json.loads(path.with_name("entry.json").read_bytes())
    write_json(path.with_name("entry.json"), {key: record[key] for key in ("source", "sizes", "quantkit")})


def failure(spec):
    with pytest.raises(Error) as caught:
        resolve_model(spec)
    (line,) = str(caught.value).splitlines()
    return line


def test_a_checkpoint_is_downloaded_once_and_then_needs_no_network(hub, disconnect, convert):
    for name in ("consolidated.safetensors", "pytorch_model.bin", "README.md"):
        (hub.root / REPO / name).write_bytes(b"text")
    path = resolve_model(REPO.lower())
    assert (matrix_type(path), matrix_type(resolve_model(f"{REPO}:f16"))) == ("Q8_0", "F16")
    small = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json"]
    assert hub.downloads == [*small, "README.md", *SHARDS]
    disconnect()
    assert resolve_model(f"{REPO.upper()}:q8_0", never) == path
    assert matrix_type(resolve_model(f"{REPO}:Q4_0")) == "Q4_0"
    assert convert(REPO).metadata["general.name"] == REPO


def test_a_type_without_an_encoder_is_refused_before_downloading(hub, refusal):
    assert "one of: F32, F16, BF16, Q8_0, Q6_K" in failure(f"{REPO}:Q4_K_XL")
    assert "--calibration" in failure(f"{REPO}:IQ2_M")
    assert "--calibration" in refusal(REPO, "--type", "IQ2_M")
    assert hub.downloads == []


def test_quantize_reads_the_checkpoint_itself_and_refuses_before_downloading(hub, cache, tmp_path, convert):
    out = tmp_path / "quantized.gguf"
    assert "blk.1.ffn_down.weight" in run_cli("quantize", REPO, "--dry-run").stdout
    assert "matches no" in run_cli("quantize", REPO, "-o", out, "--tensor-type", "absent=Q8_0").stderr
    assert not set(hub.downloads) & set(SHARDS)
    assert run_cli("quantize", REPO, "-o", out, "--type", "Q8_0").exit_code == 0
    assert kept_files(cache) == []
    assert out.read_bytes() == convert(REPO, "Q8_0").path.read_bytes()


def test_quantize_takes_the_most_exact_file_of_a_gguf_repository(hub, publish, disconnect, tmp_path):
    publish("tiny-Q8_0.gguf", "Q8_0")
    publish("tiny-F16.gguf", "F16")
    options = ("quantize", GGUF_REPO, "-o", tmp_path / "quantized.gguf", "--type", "Q4_0")
    for _ in ("online", "offline"):
        result = run_cli(*options)
        assert (result.exit_code, "Requantizing" in result.stderr) == (0, False)
        disconnect()
    assert "tiny-Q8_0.gguf" not in hub.downloads


def test_an_unknown_architecture_is_refused_before_any_weights_are_downloaded(hub):
    edit_json(hub.root / REPO / "config.json", architectures=["Other"])
    assert "'Other'" in failure(REPO)
    assert not set(hub.downloads) & set(SHARDS)


@pytest.mark.parametrize(
    ("file", "settings", "scheme"),
    [
        ("config.json", CONFIG | {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVFP4"),
    ],
)
def test_a_quantization_scheme_is_refused_before_any_weights_are_downloaded(file, settings, scheme, hub):
    write_json(hub.root / REPO / file, settings)
    assert scheme in failure(REPO)
    assert not set(hub.downloads) & set(SHARDS)


def test_a_missing_shard_is_found_before_any_weights_are_downloaded(hub):
    (hub.root / REPO / SHARDS[1]).unlink()
    assert f"missing: {SHARDS[1]}" in failure(REPO)
    assert SHARDS[0] not in hub.downloads


def test_quant_picks_a_file_of_a_gguf_repository(hub, publish, disconnect, cache):
    assert "neither GGUF files nor" in failure(GGUF_REPO)
    wanted = publish("tiny.Q4_K_M.gguf", "Q4_0")
    publish("tiny-f16.gguf", "F16")
    assert "one of: f16, Q4_K_M" in failure(f"{GGUF_REPO}:Q6_K")
    path = resolve_model(f"{GGUF_REPO}:q4_k_m")
    assert path.read_bytes() == wanted.read_bytes()
    assert hub.downloads == [wanted.name]
    assert kept_files(cache) == ["entry.json", "model.gguf"]
    disconnect()
    assert resolve_model(f"{GGUF_REPO}:Q4_K_M") == path


def test_a_repositorys_only_model_needs_no_quant(publish, disconnect):
    publish("tiny.gguf", "Q4_0")
    path = resolve_model(GGUF_REPO)
    assert matrix_type(path) == "Q4_0"
    assert "no Q8_0 file" in failure(f"{GGUF_REPO}:Q8_0")
    disconnect()
    assert resolve_model(GGUF_REPO) == path


def test_shards_that_arrived_are_kept_for_the_next_try(hub, convert, llama_cpp, cache):
    shards = hub.root / GGUF_REPO / "Q8_0"
    shards.mkdir()
    source = convert(hub.root / REPO, "Q8_0")
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 11, source.path, shards / "tiny")
    names = [f"Q8_0/tiny-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.failures[names[1]] = (404, "EntryNotFound")
    assert "HTTP 404" in failure(GGUF_REPO)
    hub.failures.clear()
    with open_gguf(resolve_model(GGUF_REPO)) as file:
        assert list(file.tensors) == list(source.tensors)
    assert hub.downloads == names
    assert kept_files(cache) == ["entry.json", "model-00001-of-00002.gguf", "model-00002-of-00002.gguf"]


def test_a_download_that_is_no_gguf_is_not_kept(hub, cache):
    (hub.root / GGUF_REPO / "tiny-Q8_0.gguf").write_text("<html>")
    assert "web page" in failure(GGUF_REPO)
    assert kept_files(cache) == []


def test_listed_names_that_leave_the_folder_are_ignored(hub):
    hub.extra_names = [f"{start}m-Q8_0.gguf" for start in ("../", "a/../../", "/", "C:", "..\\")]
    hub.extra_names += ["NUL.Q8_0.gguf", "a/com1 /m-Q8_0.gguf"]  # devices, on Windows
    assert "neither GGUF files nor" in failure(GGUF_REPO)


@pytest.mark.parametrize(
    ("name", "status", "code", "words"),
    [
        ("listing", 401, "RepoNotFound", "Check the spelling"),
        ("listing", 404, "RepoNotFound", "not a file or folder here"),
        ("listing", 200, "", "login page"),
        ("listing", 503, "", "HTTP 503"),
        ("config.json", 401, "GatedRepo", "is gated. Accept its terms"),
        (SHARDS[1], 403, "GatedRepo", "hf auth login"),
    ],
)
def test_each_refusal_of_the_hub_is_one_line(name, status, code, words, hub, cache):
    hub.failures[name] = (status, code)
    assert words in failure(REPO)
    assert kept_files(cache) == []


def test_no_network(hub, disconnect, refusal, monkeypatch):
    hub.failures[SHARDS[1]] = (404, "EntryNotFound")
    failure(REPO)  # half a download must not pass for a copy
    disconnect()
    assert "Check the network connection" in refusal(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in failure(REPO)


def test_a_download_that_cannot_fit_is_not_started(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**9, free=100_000))
    assert "No space left" in failure(REPO)
    assert SHARDS[0] not in hub.downloads


def test_a_download_folder_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "downloads").touch()
    assert "HF_HOME" in failure(REPO)


NAMES = [
    *(
        f"m-{quant}.gguf"
        for quant in ("BF16", "F16", "Q4_0_4_4", "Q4_K_M", "IQ4_XS", "Q2_K", "UD-Q2_K", "UD-Q6_K_XL")
    ),
    "m_q5_0.GGUF",
    "m-Q3_K_S-imatrix.gguf",
    "mmproj-m-F16.gguf",
    "imatrix.gguf",
    "Q8_0/m-00001-of-00003.gguf",
    "Q8_0/m-00003-of-00003.gguf",
]


@pytest.mark.parametrize(
    ("quant", "model"),
    [
        ("f16", "m-F16"),
        ("Q5_0", "m_q5_0"),
        ("Q6_K_XL", "m-UD-Q6_K_XL"),
        ("Q2_K", "m-Q2_K"),
        ("UD-Q2_K", "m-UD-Q2_K"),
        ("m-Q2_K.gguf", "m-Q2_K"),
        ("Q3_K_S", "m-Q3_K_S-imatrix"),
        ("Q4_0", None),
        ("Q4_K", None),
        ("Q4_XS", None),
    ],
)
def test_quant_is_a_whole_word_of_the_name(quant, model):
    assert GGUFChoice(REPO, NAMES).matching(quant) == model


@pytest.mark.parametrize(
    ("names", "quant", "model"),
    [
        (["m-BF16", "m-fp16"], "F16", "m-fp16"),
        (["m-f16", "m-fp16"], "FP16", "m-fp16"),
        (["m-F16", "m-Q8_0", "m-UD-Q4_K_M", "m-Q4_K_M"], None, "m-Q4_K_M"),
        (["m-F16", "m-Q4_K_M_L", "m.q8_0"], None, "m.q8_0"),
        (["m-Q6_K", "m-Q2_K", "mmproj-Q8_0"], None, "m-Q2_K"),
    ],
)
def test_other_spellings_and_the_default(names, quant, model):
    choice = GGUFChoice(REPO, [f"{name}.gguf" for name in names])
    assert (choice.matching(quant) if quant else choice.default()) == model


def test_ambiguous_and_incomplete_choices_are_refused():
    with pytest.raises(Error, match="a-Q4_0, b-Q4_0"):
        GGUFChoice(REPO, ["a-Q4_0.gguf", "b-Q4_0.gguf"]).matching("Q4_0")
    choice = GGUFChoice(REPO, NAMES)
    with pytest.raises(Error, match="m-00002-of-00003"):
        choice.files(choice.matching("Q8_0"))


def test_smollm_from_the_real_hub_answers_in_llama_cpp(smollm, llama_cpp):
    with open_gguf(smollm("Q8_0")) as file:
        assert sum(tensor.size for tensor in file.tensors.values()) == 134_515_008
        assert file.metadata["tokenizer.ggml.pre"] == "smollm"
        tokens = file.metadata["tokenizer.ggml.tokens"]
    prompt = [tokens.index(word) for word in ("The", "Ġcapital", "Ġof", "ĠFrance", "Ġis")]
    assert tokens[llama_cpp.logits(smollm("Q8_0"), prompt)[-1].argmax()] == "ĠParis"
