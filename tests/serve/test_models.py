"""Several models behind one port; embeddings, reranking and images."""

import base64
import io
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import pytest

import quantkit
from quantkit.cli.serve_models import ModelsOnDisk, several_cards
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement import hardware
from quantkit.serve import loaded
from quantkit.sources.resolve import resolve_model
from tests.commands import run_cli
from tests.convert.checkpoints import write_checkpoint
from tests.embed.models import write_encoder
from tests.images.checkpoints import noise
from tests.images.conftest import seeing  # noqa: F401
from tests.runtime.common import ask
from tests.serve.common import CHAT, ENDLESS, HELLO, LONG, official, wait_for
from tests.tiny_models import write_llama

TEXTS = ["a river", "the stone of a garden", "violin"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(("a", "b")):
        write_llama(folder / f"{name}.gguf", seed=seed, context_length=LONG)
    write_encoder(folder / "embedder.gguf", "bert")
    write_encoder(folder / "reranker.gguf", "bert-reranker")
    (folder / "broken.gguf").write_bytes(b"GGUF")
    return folder


@pytest.fixture(scope="module")
def cards(folder):
    return several_cards([], folder, Settings(context=LONG, threads=1, parallel=4))


def in_memory(client):
    return [model["name"] for model in client.ask("/api/ps")[1]["models"]]


def text_from(client, model, **fields):
    status, reply = client.ask(CHAT, HELLO | {"model": model, "seed": 0, **fields})
    assert status == 200, reply
    return reply["choices"][0]["message"]["content"]


def test_models_load_when_asked_for_and_make_room(start, cards, folder, monkeypatch):
    engines, begin = [], loaded.Loaded.start
    monkeypatch.setattr(
        loaded.Loaded, "start", lambda one: engines.append(weakref.ref(one.engine)) or begin(one)
    )
    client = start(cards=cards, max_models=2, idle_seconds=300)
    listed = client.ask("/v1/models")[1]["data"]
    assert [model["id"] for model in listed] == ["a", "b", "embedder", "reranker"]
    assert (listed[0]["context_length"], in_memory(client)) == (LONG, [])
    for name in ("a", "b"):
        want = "".join(
            quantkit.load(folder / f"{name}.gguf", context=64).chat(ask("Hi"), max_tokens=3, seed=0)
        )
        assert text_from(client, f"{name.upper()}:latest") == want
    assert text_from(client, None) == text_from(client, "a")
    assert client.ask("/v1/embeddings", {"input": "a"})[1]["model"] == "embedder"
    assert in_memory(client) == ["a", "embedder"]
    assert [engine() is None for engine in engines] == [False, True, False]


def test_models_leave_when_memory_is_short(start, cards, monkeypatch):
    client = start(cards=cards, idle_seconds=300)
    text_from(client, "a")
    client.ask("/v1/embeddings", {"input": "a"})
    assert in_memory(client) == ["a", "embedder"]
    monkeypatch.setattr(hardware, "available_memory", lambda: 1 << 20)
    wait_for(client, models_loaded=1)
    assert in_memory(client) == ["embedder"]
    text_from(client, "b")
    assert in_memory(client) == ["b"]


def test_default_contexts_fit_in_memory_together(start, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 8 << 30)  # as empty caches leave it
    for name in ("a", "b"):
        write_llama(tmp_path / f"{name}.gguf", context_length=1 << 26)
    client = start(cards=several_cards([], tmp_path, Settings(threads=1, parallel=4)), idle_seconds=300)
    for name in ("a", "b"):
        text_from(client, name)
    first, second = (model["context_length"] for model in client.ask("/api/ps")[1]["models"])
    assert 32768 < second < first / 3  # the first takes three quarters


def test_idle_models_leave(start, cards):
    client = start(cards=cards, idle_seconds=0.05)
    text_from(client, "a", keep_alive=-1)
    text_from(client, "b")
    wait_for(client, models_loaded=1)
    assert in_memory(client) == ["a"]
    assert client.ask("/api/generate", {"model": "a", "keep_alive": 0})[1]["done_reason"] == "unload"
    assert (in_memory(client), client.metrics()["steps_total"] > 0) == ([], True)


def test_a_busy_model_is_never_cut_off(start, cards):
    client = start(cards=cards, max_models=1, idle_seconds=0)
    with ThreadPoolExecutor(1) as threads:
        with client.sent(CHAT, ENDLESS | {"model": "a"}):
            wait_for(client, requests_processing=1)
            waiting = threads.submit(text_from, client, "b")
            time.sleep(0.3)
            assert (in_memory(client), waiting.done()) == (["a"], False)
        assert waiting.result(60)


def test_a_client_that_leaves_holds_up_no_model(start, cards):
    client = start(cards=cards, max_models=1, slots=2)
    with client.sent(CHAT, ENDLESS | {"model": "a"}):
        wait_for(client, requests_processing=1)
        assert [slot["is_processing"] for slot in client.ask("/slots?model=a")[1]] == [True, False]
        with client.sent(CHAT, HELLO | {"model": "b"}):
            time.sleep(0.1)
        text_from(client, "a")
        with client.sent(CHAT, ENDLESS | {"model": "a"}):
            wait_for(client, requests_processing=2)
            assert client.ask("/slots?model=a&fail_on_no_slot=1")[0] == 503
    assert in_memory(client) == ["a"]


def test_a_request_can_name_nothing_else(start, cards, tiny):
    client = start(cards=cards)
    for name in (str(tiny), "../a.gguf", "broken", "owner/repo"):
        for path in (CHAT, "/api/chat", "/api/show", "/api/pull", "/models/load"):
            assert client.ask(path, HELLO | {"model": name})[0] == 404
    assert (
        "embedder does not generate" in client.ask(CHAT, HELLO | {"model": "embedder"})[1]["error"]["message"]
    )
    assert "a does not embed" in client.ask("/api/embed", {"model": "a", "input": "a"})[1]["error"]
    assert in_memory(client) == []


def test_with_no_model_named_the_cache_is_served(start, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "downloads"))
    on_disk = ModelsOnDisk(Settings(threads=1))
    with pytest.raises(quantkit.Error, match="no model in the cache"):
        on_disk.first_cards()
    write_checkpoint(tmp_path / "Small")
    path = resolve_model(tmp_path / "Small")
    client = start(cards=on_disk.first_cards(), rescan=on_disk.cards)
    assert client.ask("/completion", {"prompt": [5], "n_predict": 1})[1]["model"] == "Small:Q8_0"
    assert str(tmp_path) not in str(client.ask("/props"))

    assert run_cli("rm", tmp_path / "Small").exit_code == 0
    assert client.ask("/api/tags")[1] == {"models": []}
    assert client.ask("/tokenize", {"content": "a"})[0] == 404
    wait_for(client, models_loaded=0)
    assert run_cli("pull", tmp_path / "Small").exit_code == 0
    assert client.ask("/tokenize", {"content": "a", "model": "small:q8_0"})[0] == 200
    assert [model["id"] for model in client.ask("/v1/models")[1]["data"]] == ["Small:Q8_0"]

    cards = several_cards(
        [str(tmp_path / "Small"), str(write_llama(tmp_path / "m.gguf"))], None, Settings(threads=1)
    )
    path.unlink()  # it is not made again for a request
    assert start(cards=cards).ask("/tokenize", {"content": "a"})[0] == 503
    assert not path.exists()


def test_embeddings(start, cards, folder):
    client, model = start(cards=cards), quantkit.load(folder / "embedder.gguf", threads=1)
    want, ids = model.embed(TEXTS), [model.tokenizer.encode(text) for text in TEXTS]
    with official(client) as api:  # it asks for base64 unless told otherwise
        for request in ({"input": TEXTS}, {"input": ids, "encoding_format": "float"}):
            reply = api.embeddings.create(model="embedder", **request)
            np.testing.assert_array_equal([one.embedding for one in reply.data], want)
            assert reply.usage.prompt_tokens == sum(map(len, ids))
        (short,) = api.embeddings.create(model="embedder", input=ids[0], dimensions=8).data
        np.testing.assert_allclose(short.embedding, want[0, :8] / np.linalg.norm(want[0, :8]), atol=1e-6)
    status, reply = client.ask("/v1/embeddings", {"input": (long := "a " * 2000)})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    np.testing.assert_array_equal(
        client.ask("/embedding", {"content": TEXTS[0]})[1][0]["embedding"], want[:1]
    )
    with ollama.Client(f"http://127.0.0.1:{client.port}") as api:
        np.testing.assert_array_equal(api.embed("embedder", TEXTS).embeddings, want)
        np.testing.assert_array_equal(
            api.embeddings("embedder", TEXTS[0]).embedding, model.embed(TEXTS[:1], normalize=False)[0]
        )
        assert (len(api.embed("embedder", long).embeddings), api.embed("embedder").embeddings) == (1, [])
        with pytest.raises(ollama.ResponseError, match="tokens"):
            api.embed("embedder", long, truncate=False)


def test_reranking(start, cards, folder):
    client, want = (
        start(cards=cards),
        quantkit.load(folder / "reranker.gguf", threads=1).rerank("stone", TEXTS),
    )
    request = {
        "query": "stone",
        "documents": [{"text": TEXTS[0]}, *TEXTS[1:]],
        "top_n": 2,
        "return_documents": True,
    }
    results = client.ask("/v1/rerank", request)[1]["results"]
    best = np.argsort(-want).tolist()
    assert [(one["index"], one["document"]["text"]) for one in results] == [(i, TEXTS[i]) for i in best[:2]]
    np.testing.assert_allclose(
        [one["relevance_score"] for one in results], 1 / (1 + np.exp(-want[best[:2]])), 1e-6
    )
    raw = client.ask("/rerank", {"query": "stone", "texts": TEXTS, "raw_scores": True})[1]
    assert raw == [{"index": index, "score": want[index]} for index in best]


def test_images_in_every_dialect(start, seeing, prompts):  # noqa: F811
    def requests(url, data):
        source = (
            {"type": "base64", "media_type": "image/png", "data": data}
            if data != url
            else {"type": "url", "url": url}
        )
        question = {"type": "text", "text": "What?"}
        return {
            CHAT: {"messages": ask([{"type": "image_url", "image_url": {"url": url}}, question])},
            "/v1/responses": {"input": ask([{"type": "input_image", "image_url": url}, question])},
            "/v1/messages": {"messages": ask([{"type": "image", "source": source}, question])},
            "/api/chat": {"messages": [{"role": "user", "content": "What?", "images": [data]}]},
            "/api/generate": {"prompt": "What?", "images": [data]},
        }.items()

    client, file = start(seeing("smolvlm"), settings={"mmproj": True}, max_text=2000), io.BytesIO()
    noise(200, 150).save(file, "PNG")
    data, limits = (
        base64.b64encode(file.getvalue()).decode(),
        {"stream": False, "n_predict": 2, "dry_multiplier": 1},
    )
    assert len(data) > 2000
    for path, body in requests(f"data:image/png;base64,{data}", data):
        assert client.ask(path, body | limits)[0] == 200
    assert prompts == [prompts[0]] * 5
    assert min(prompts[0]) < 0

    own = f"http://127.0.0.1:{client.port}/health"
    for path, body in requests(own, own):
        status, reply = client.ask(path, body)
        assert (status, "fetches no URL" in str(reply)) == (400, True)
    assert client.metrics()['responses_total{status="200"}'] == 5
    assert client.ask(CHAT, {"messages": ask("A" * 3000)})[0] == 413
    assert "vision" in client.ask("/api/show", {})[1]["capabilities"]
