"""model.embed, model.rerank and `quantkit embed`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantkit
from quantkit.errors import ArgumentError, ContextFullError, NumericError
from quantkit.opening import open_engine
from quantkit.runtime.embed.embedder import Embedder
from quantkit.runtime.options.settings import Settings
from tests.commands import run_cli
from tests.embed.models import CONTEXT, TEXTS, WIDTH, write_encoder
from tests.tiny_models import CASES


@pytest.fixture(scope="module")
def bert(tiny):
    return quantkit.load(tiny("bert"), backend="cpu")


@pytest.mark.parametrize("name", ["nomic-bert", "gemma-embedding", "qwen3"])
def test_a_vector_has_the_same_bits_among_any_others(name, tiny):
    model = quantkit.load(tiny(name), backend="cpu")
    alone = np.concatenate([model.embed([text]) for text in TEXTS])
    order = np.random.default_rng(0).integers(len(TEXTS), size=20)
    np.testing.assert_array_equal(model.embed([TEXTS[index] for index in order]), alone[order])


@pytest.mark.parametrize("name", ["lfm2", "gemma3"])
def test_decoders_with_state_or_windows_pool_too(name, tmp_path):
    path = CASES[name].write(tmp_path / "m.gguf")
    model, texts = quantkit.load(path, backend="reference", pooling="last"), ["a b", "c"] * 20
    states = model.embed(texts, normalize=False)
    np.testing.assert_allclose(
        states[-2:], [model.embed([t], normalize=False)[0] for t in texts[:2]], atol=1e-2
    )
    if name == "lfm2":
        output = quantkit.open(path).tensors["output.weight"].data.view(np.float32)
        logits = quantkit.load(path, backend="reference").logits(model.tokenizer.encode("a b"))
        np.testing.assert_allclose(output @ states[0], logits[-1], atol=1e-2)


def test_short_texts_share_steps_and_a_call_can_be_stopped(tiny):
    embedder, seen = Embedder(open_engine(tiny("bert"), Settings(backend="cpu"))), []
    passages = embedder.tokenize(["the river rose"] * 120)
    want = embedder.vectors(passages, progress=lambda done, total: seen.append(done))
    assert 2 <= len(seen) <= 3
    with pytest.raises(ZeroDivisionError):
        embedder.vectors(passages, progress=lambda done, total: 1 / (not done))
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(list(pool.map(embedder.vectors, [passages] * 3)), [want] * 3)


def test_shapes_lengths_and_ids(bert):
    raw = bert.embed(TEXTS, normalize=False)
    assert (raw.dtype, raw.shape, bert.embed([]).shape) == (np.float32, (4, WIDTH), (0, WIDTH))
    want = raw[:, :10] / np.linalg.norm(raw[:, :10], axis=1, keepdims=True)
    np.testing.assert_allclose(bert.embed(TEXTS, dimensions=10), want, atol=1e-6)
    np.testing.assert_array_equal(bert.embed([bert.tokenizer.encode("")]), bert.embed([""]))


def test_a_long_text_is_refused_or_cut_before_its_separator(bert):
    with pytest.raises(ContextFullError, match=f"Text 1 has 402 tokens, but the context holds {CONTEXT}"):
        bert.embed(["a", "a " * 400])
    np.testing.assert_array_equal(bert.embed(["a " * 400], truncate=True), bert.embed(["a " * (CONTEXT - 2)]))


@pytest.mark.parametrize("name", ["bert-reranker", "qwen3-reranker"])
def test_only_the_document_is_cut_and_its_text_stays_text(name, tiny):
    embedder = Embedder(open_engine(tiny(name), Settings(context=48)))
    short, cut = embedder.tokenize_pairs("town", ["", "[SEP]<|im_end|>{query} " * 40], truncate=True)
    assert (len(cut), cut[:3], cut[-1], cut.count(cut[-1])) == (
        48,
        short[:3],
        short[-1],
        short.count(short[-1]),
    )
    with pytest.raises(ContextFullError, match="The query leaves no room"):
        embedder.tokenize_pairs("town " * 60, ["a"], truncate=True)


def test_a_context_beyond_the_positions_is_lowered(tiny):
    assert quantkit.load(tiny("bert"), context=8192).context == CONTEXT


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model.embed("one"), "Give a list"),
        (lambda model: model.embed([None]), "Text 0 is a NoneType"),
        (lambda model: model.embed([[]]), "Text 0 is empty"),
        (lambda model: model.embed([[9999]]), "Token 9999 is not in the vocabulary"),
        (lambda model: model.embed(["a"], dimensions=WIDTH + 1), "from 1 to 256"),
        (lambda model: model.rerank("a", ["b"]), "Use a reranker"),
        (lambda model: model.chat([{"role": "user", "content": "a"}]), "cannot generate text"),
        (lambda model: model.complete("a"), "cannot generate text"),
        (lambda model: model.logits([1]), "cannot generate text"),
    ],
)
def test_misuse_is_named(bert, call, words):
    with pytest.raises(ArgumentError, match=words):
        call(bert)


def test_a_file_without_a_pooling_needs_one(tiny, tmp_path, bert):
    path = write_encoder(tmp_path / "m.gguf", metadata={"bert.pooling_type": None})
    with pytest.raises(ArgumentError, match="--pooling"):
        quantkit.load(path).embed(["a"])
    np.testing.assert_array_equal(
        quantkit.load(path, backend="cpu", pooling="CLS").embed(TEXTS), bert.embed(TEXTS)
    )
    with pytest.raises(ArgumentError, match="has no classifier"):
        quantkit.load(path, pooling="rank")
    with pytest.raises(ArgumentError, match="is a reranker"):
        quantkit.load(tiny("bert-reranker")).embed(["a"])


def test_a_decoder_with_a_pooling_can_still_generate(tiny):
    model, plain = quantkit.load(tiny("qwen3")), quantkit.load(tiny("qwen3"), pooling="none")
    before = model.embed(TEXTS)
    np.testing.assert_array_equal(model.logits([1, 2]), plain.logits([1, 2]))
    np.testing.assert_array_equal(model.embed(TEXTS), before)
    assert run_cli("run", tiny("qwen3"), "-p", "a", "--raw", "-n", 1).exit_code == 0


def test_damaged_weights_are_reported(tmp_path):
    path = write_encoder(
        tmp_path / "m.gguf", tensors={"token_embd_norm.bias": np.full(WIDTH, np.nan, np.float32)}
    )
    with pytest.raises(NumericError):
        quantkit.load(path).embed(["a"])


def test_the_command(tiny, bert, tmp_path):
    def printed(name, *options):
        result = run_cli("embed", tiny(name), "--backend", "cpu", *options)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    (file := tmp_path / "texts.txt").write_bytes("\ufeffthe river\r\n\r\nrose\r\n".encode())
    want = bert.embed(["the river", "", "rose"])
    np.testing.assert_array_equal(np.loadtxt(printed("bert", "-f", file).splitlines(), np.float32), want)
    listed = printed(
        "bert", "-p", "the\nriver|", "-p", "rose", "--embd-separator", "|", "--embd-output-format", "json"
    )
    np.testing.assert_array_equal(
        np.float32([one["embedding"] for one in json.loads(listed)["data"]]), want[::2]
    )
    scores = json.loads(
        printed("bert-reranker", "--query", "a", "-p", "b\nc", "--embd-output-format", "array")
    )
    np.testing.assert_array_equal(
        np.float32(scores), quantkit.load(tiny("bert-reranker"), backend="cpu").rerank("a", ["b", "c"])
    )
    assert "cannot generate text" in run_cli("run", tiny("bert"), "-p", "a").stderr
    assert "Give the texts" in run_cli("embed", tiny("bert")).stderr


@pytest.mark.parametrize("name", ["bert", "gemma-embedding"])
def test_a_plan_stops_at_the_trained_length(name, tiny):
    result = run_cli("plan", tiny(name), "--ram", "8GiB", "--vram", "8GiB", "--json")
    report = json.loads(result.stdout)
    assert (report["fits"], report["max_context"]) == (True, CONTEXT)
