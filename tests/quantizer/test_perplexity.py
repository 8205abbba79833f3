"""`quantkit perplexity`, against llama-perplexity and against the definitions."""

import json
import re

import numpy as np
import pytest

import quantkit
from quantkit.format import open_gguf
from quantkit.runtime.plan import Plan
from quantkit.text.chunks import Corpus
from quantkit.text.tokenizer import Tokenizer
from tests.commands import run_cli
from tests.quantizer.texts import write_text
from tests.tiny_models import tokenizer_metadata, write_llama

REFERENCE = ("--backend", "reference")
SHORT = ("-c", 32, "--chunks", 2, *REFERENCE)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "text.txt")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model") / "m.gguf", layers=1, context_length=1024)


def scored(model, text, *options):
    result = run_cli("perplexity", model, "-f", text, "--json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(("adds_bos", "size", "limit"), [(True, 33, 3), (False, 512, -1)])
def test_llama_cpps_figures(llama_cpp, text, tmp_path, adds_bos, size, limit):
    model = write_llama(tmp_path / "m.gguf", layers=1, metadata={"tokenizer.ggml.add_bos_token": adds_bos})
    options = ("-c", size, "--chunks", limit, "-t", 1)
    for _ in range(30):  # on a busy machine it may exit before its log is written
        log = llama_cpp.run("llama-perplexity", "-m", model, "-f", text, "-b", size, *options)
        if found := re.search(r"PPL = (\S+) \+/- (\S+)", log.stdout + log.stderr):
            break
    want = found.groups()
    got = scored(model, text, *options)
    assert [got["perplexity"], got["perplexity_error"]] == pytest.approx(list(map(float, want)), rel=0.005)
    assert got["kl_mean"] is got["top1_agreement"] is None


def test_a_base_by_the_definitions_with_few_logits_at_a_time(model, text, tmp_path, monkeypatch):
    gains = {"blk.0.ffn_norm.weight": np.ones(256, np.float32)}
    base = write_llama(tmp_path / "base.gguf", layers=1, tensors=gains, context_length=1024)
    rows, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda plan, step: rows.append(len(step.logit_rows)) or run(plan, step))
    got = scored(model, text, "--base", base, "-c", 600, "--chunks", 1, *REFERENCE)
    assert (got["tokens"], sum(rows), max(rows)) == (299, 2 * 299, 256)

    tokens = Tokenizer(open_gguf(model)).encode(text.read_text("utf-8"), parse_special=False)[:600]
    logits = [quantkit.load(path, backend="reference").logits(tokens)[300:-1] for path in (model, base)]
    q, p = (each - np.logaddexp.reduce(each.astype(float), axis=1, keepdims=True) for each in logits)
    divergences = (np.exp(p) * (p - q)).sum(axis=1)
    want = {
        "perplexity": np.exp(-q[range(299), tokens[301:]].mean()),
        "base_perplexity": np.exp(-p[range(299), tokens[301:]].mean()),
        "kl_mean": divergences.mean(),
        "kl_mean_error": divergences.std(ddof=1) / 299**0.5,
        "kl_p99": np.percentile(divergences, 99),
        "top1_agreement": np.mean(p.argmax(axis=1) == q.argmax(axis=1)),
    }
    assert 0.3 < want["top1_agreement"] < 0.95
    assert {key: got[key] for key in want} == pytest.approx(want, rel=1e-3)


def test_a_model_against_itself(model, text):
    result = run_cli("perplexity", model, "-f", text, "--base", model, *SHORT)
    assert re.search(r"mean +0.000000 ± 0.000000\n.*\nTop-1 agreement +100.00%", result.stdout)
    assert result.stderr == "Scoring 2 chunk(s) of 32 tokens.\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(model, text, tmp_path, encoding):
    (tmp_path / "t.txt").write_text(text.read_text("utf-8"), encoding, newline="\r\n")
    assert scored(model, tmp_path / "t.txt", *SHORT) == scored(model, text, *SHORT)


def test_a_limit_gives_the_same_chunks_from_the_start_of_the_text(model, tmp_path, caplog):
    corpus, tokenizer = Corpus(write_text(tmp_path / "t.txt", 4000)), Tokenizer(open_gguf(model))
    every = corpus.chunks(tokenizer, 100)
    np.testing.assert_array_equal(corpus.chunks(tokenizer, 100, 3), every[:3])
    np.testing.assert_array_equal(corpus.chunks(tokenizer, 100, 999), every)
    assert f"fills only {len(every)} of the 999 chunks" in caplog.text


def test_refusals(model, text, tmp_path):
    tokens = tokenizer_metadata(512)["tokenizer.ggml.tokens"]
    tokens[300], tokens[301] = tokens[301], tokens[300]
    swapped = write_llama(tmp_path / "s.gguf", layers=1, metadata={"tokenizer.ggml.tokens": tokens})
    larger = write_llama(tmp_path / "l.gguf", layers=1, vocab=600)
    nan, huge = (
        write_llama(
            tmp_path / f"{gain}.gguf", layers=1, tensors={"output_norm.weight": np.full(256, gain, "f4")}
        )
        for gain in (np.nan, 1e6)
    )
    for arguments, cause in [
        ((model, "--base", swapped), "another vocabulary than .* its token 300 is"),
        ((model, "--base", larger), "600 tokens, not 512"),
        ((model, "--base", nan), "nan.gguf gave logits that are NaN"),
        ((huge,), "beyond any number"),
        ((model, "-c", 4096), r"too short: it has 1,\d+ tokens, and a chunk takes 4,096"),
        ((model, "-c", 4), "-c 5 or more"),
    ]:
        result = run_cli("perplexity", "-f", text, *(SHORT[2:] if "-c" in arguments else SHORT), *arguments)
        assert (result.exit_code, result.stdout) == (1, "")
        assert re.search(cause, result.stderr)
    assert run_cli("perplexity", model, "-f", text, "--chunks", 0).exit_code == 2
