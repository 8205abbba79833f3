"""`quantkit compare`, against the definitions and against llama-perplexity."""

import json
import re
import weakref

import numpy as np
import pytest

import quantkit
from quantkit.evaluate import comparison, plot
from quantkit.quantizer.texts import Texts
from quantkit.runtime.engine import Engine
from quantkit.text.tokenizer import Tokenizer
from tests.commands import run_cli
from tests.quantizer.texts import write_text
from tests.tiny_models import tokenizer_metadata, write_llama

SMALL = {"layers": 1, "width": 64, "ffn": 64, "heads": 2, "key_length": 32}
SHORT = ("-c", 32, "--chunks", 3, "--backend", "reference")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A base, a model near it, and a text."""
    folder = tmp_path_factory.mktemp("private")
    gains = {"blk.0.ffn_norm.weight": np.ones(64, np.float32)}
    base = write_llama(folder / "m-F32.gguf", **SMALL)
    return base, write_llama(folder / "m-near.gguf", **SMALL, tensors=gains), write_text(folder / "text.txt")


def compared(*words):
    result = run_cli("compare", *words)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_the_figures_by_their_definitions_with_the_base_run_once_and_alone(files, monkeypatch):
    base, near, text = files
    runs, engines, run = [], weakref.WeakSet(), Engine.logits_in_pieces

    def watched(engine, *arguments):
        engines.add(engine)
        runs.append((engine.file.path, len(engines)))
        return run(engine, *arguments)

    monkeypatch.setattr(Engine, "logits_in_pieces", watched)
    report = json.loads(compared(base, near, near, "-f", text, *SHORT, "-r", 1, "--json"))
    assert runs == [(base, 1)] * 3 + [(near, 1)] * 6
    assert [row["name"] for row in report["rows"]] == ["m-F32.gguf", "m-near.gguf", "m-near.gguf (2)"]

    tokens = Tokenizer(quantkit.open(base)).encode(text.read_text("utf-8"), parse_special=False)
    models = [quantkit.load(path, backend="reference") for path in (base, near)]
    chunks = np.reshape(tokens[:96], (3, 32)).tolist()
    logits = np.array([[model.logits(chunk)[16:-1] for chunk in chunks] for model in models], np.float64)
    theirs, own = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    kl, row = (np.exp(theirs) * (theirs - own)).sum(-1), report["rows"][1]
    got = [row["divergence"][key] for key in ("kl_mean", "kl_p99", "kl_worst_chunk", "top1_agreement")]
    want = [kl.mean(), np.quantile(kl, 0.99), kl.mean(1).max(), np.mean(own.argmax(-1) == theirs.argmax(-1))]
    assert got == pytest.approx(want, rel=1e-3)
    assert row["size_bytes"] == near.stat().st_size
    assert row["decode_tokens_per_s"] > 0


def test_llama_cpps_figures(llama_cpp, files, tmp_path):
    base, near, text = files
    options = ("-f", text, "-c", 128, "--chunks", 2)
    run = ("llama-perplexity", *options, "-b", 128, "-t", 1, "--kl-divergence-base", tmp_path / "logits")
    llama_cpp.run(*run, "-m", base)
    for _ in range(30):  # on a busy machine it may exit before its log is written
        log = llama_cpp.run(*run, "-m", near, "--kl-divergence")
        if "Same top p:" in (said := log.stdout + log.stderr):
            break
    want = [
        float(re.search(rf"{key}: +(\S+)", said)[1]) for key in ("Mean +KLD", r"99\.0% +KLD", "Same top p")
    ]
    report = json.loads(compared(base, near, *options, "--backend", "reference", "-r", 0, "--json"))
    got = report["rows"][1]["divergence"]
    assert [got["kl_mean"], got["kl_p99"], 100 * got["top1_agreement"]] == pytest.approx(want, rel=0.015)


def test_the_card_keeps_names_as_text_and_tells_its_method_but_no_folder(files, tmp_path):
    base, near, text = files
    (odd := tmp_path / "m-$a_$ `[x](y)` &amp;.gguf").write_bytes(base.read_bytes())
    card = compared(base, near, odd, "-f", text, *SHORT, "-r", 1, "--plot", tmp_path / "a plot.PNG")
    assert "<code>m-&#36;a&#95;&#36; &#96;&#91;x&#93;(y)&#96; &#38;amp&#59;.gguf</code>" in card
    assert re.search(r"0\.000000 ± 0\.000000 .* 100\.0 ± 0\.0 %", card.splitlines()[4])
    for words in ("`text.txt`", "3 chunk(s) of 32", "45 tokens", comparison.cpu_name(), "(a%20plot.PNG)"):
        assert re.sub(r"[@/]", lambda sign: f"&#{ord(sign[0])};", words) in card
    assert base.parent.name not in card
    assert (tmp_path / "a plot.PNG").read_bytes().startswith(b"\x89PNG")
    assert plot.short_names(["m-1-Q4_K_M.gguf", "m-1-Q4_0.GGUF"]) == ["Q4_K_M", "Q4_0"]


def test_without_a_text_the_base_writes_one_that_is_not_the_calibrations(files, monkeypatch):
    (base, near, _), seen, compare = files, [], comparison.compare
    monkeypatch.setattr(comparison, "compare", lambda *given: seen.append(given) or compare(*given))
    assert "text that the base model wrote" in compared(base, near, *SHORT, "-r", 0)
    ((models, chunks, settings, _, bars),) = seen
    calibration = Texts(["auto"]).chunks(models[0][1], settings, 32, 3, bars)
    assert not set(map(bytes, chunks)) & set(map(bytes, calibration))


def test_what_cannot_be_compared_is_refused_before_anything_runs(files, tmp_path, monkeypatch):
    base, near, _ = files
    monkeypatch.setattr(Texts, "chunks", None)
    tokens = tokenizer_metadata(512)["tokenizer.ggml.tokens"][::-1]
    other = write_llama(tmp_path / "other.gguf", **SMALL, metadata={"tokenizer.ggml.tokens": tokens})
    for words, message in [
        ((base, near, other), "other.gguf has another vocabulary"),
        ((other, near), "other.gguf has another vocabulary"),
        ((base, near, tmp_path / "absent.gguf"), "does not exist"),
        ((base, near, "--plot", "plot.gif"), "End it in .png"),
        ((base, near, "--plot", tmp_path / "absent" / "plot.svg"), "is no folder"),
    ]:
        assert message in run_cli("compare", *words, *SHORT).stderr
    monkeypatch.setattr(plot, "find_spec", lambda name: None)
    assert ".[plot]" in run_cli("compare", base, near, "--plot", tmp_path / "plot.svg").stderr
