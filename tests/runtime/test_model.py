"""What quantkit.load returns."""

import gc
import itertools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantkit
from quantkit.errors import ContextFullError, NumericError
from quantkit.kernels.cpu.parallel.program import Program
from quantkit.runtime.plan import Plan
from tests.runtime.common import ask, some_tokens
from tests.tiny_models import write_llama

GREEDY = {"temperature": 0, "max_tokens": 20, "draft_max": 0}


def reply(model, text="hello there", **options):
    return "".join(model.chat(ask(text), **GREEDY | options))


@pytest.fixture
def model(tiny):
    return quantkit.load(tiny)


def test_greedy_text_follows_the_logits(model):
    tokens = model.tokenizer.encode("the rain")
    start = len(tokens)
    for _ in range(12):
        tokens.append(int(model.logits(tokens)[-1].argmax()))
    decoder = model.tokenizer.stream_decoder(continuing=True)
    want = "".join(decoder.push(token) for token in tokens[start:])
    assert want
    assert "".join(model.complete("the rain", temperature=0, max_tokens=12)) == want


def test_a_seed_fixes_the_reply(model):
    first, same, other = (reply(model, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == same != other


def test_a_second_turn_computes_only_what_is_new(model, tiny, monkeypatch):
    history = [*ask("tell a tale " * 20), {"role": "assistant", "content": "no"}, *ask("oh")]
    want = "".join(quantkit.load(tiny).chat(history, **GREEDY))
    list(model.chat(history[:1], **GREEDY))
    rows, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda plan, step: rows.append(len(step.tokens)) or run(plan, step))
    assert "".join(model.chat(history, **GREEDY)) == want
    assert rows[0] < 25
    assert set(rows[1:]) == {1}


def test_interleaved_replies_do_not_mix(model):
    questions = ["one", "another one", "third"]
    want = [reply(model, question) for question in questions]
    pieces = itertools.zip_longest(*(model.chat(ask(q), **GREEDY) for q in questions), fillvalue="")
    assert ["".join(column) for column in zip(*pieces, strict=True)] == want
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(lambda question: reply(model, question), questions)) == want


def test_an_interrupt_inside_a_step_leaves_the_cache_sound(model, tiny, monkeypatch):
    text, calls, run = "a long tale " * 50, itertools.count(), Program.run

    def interrupted(*arguments):
        run(*arguments)
        if next(calls) == 2:
            raise KeyboardInterrupt

    reply(model, "a long story")
    monkeypatch.setattr(Program, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        reply(model, text)
    assert reply(model, text) == reply(quantkit.load(tiny), text)


def test_growing_lists_that_take_turns_do_not_share_a_cache(model):
    engine, lists = model._engine, [some_tokens(9), [*some_tokens(9)[:5], 1, 2, 3]]
    want = [model.logits([*tokens, 7, 8])[-3:] for tokens in lists]
    for index in range(2):
        for tokens, rows in zip(lists, want, strict=True):
            np.testing.assert_array_equal(engine.next_logits(tokens, growing=True), rows[index])
            tokens.append(7 + index)
    model.logits(some_tokens(20, seed=5))
    for _ in range(2):
        np.testing.assert_array_equal(engine.next_logits(lists[1], growing=True), want[1][2])


def test_an_interrupt_at_any_line_leaves_the_cache_sound(model):
    tokens, engine = some_tokens(70), model._engine
    want = model.logits(tokens)[-1]
    for line in itertools.count():
        engine.next_logits([*tokens[:66], 1, 2])
        lines = itertools.count()

        def interrupt(frame, event, argument, line=line, lines=lines):
            if frame.f_code.co_name == "logits_through" or "runtime" not in frame.f_code.co_filename:
                return None  # a traced line can lie outside its own `with`, where no real interrupt arrives
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return interrupt

        tracer = sys.gettrace()
        sys.settrace(interrupt)
        try:
            engine.next_logits(tokens)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        np.testing.assert_array_equal(engine.next_logits(tokens), want)
    assert line > 50


def test_an_unknown_option_is_named(model):
    with pytest.raises(quantkit.Error, match=r"no option temp\..*temperature"):
        reply(model, temp=0)


def test_too_many_threads_get_a_warning(tiny, monkeypatch, caplog):
    monkeypatch.setattr("quantkit.runtime.loading.usable_cpus", lambda: 2)
    quantkit.load(tiny, threads=3)
    assert "2 processors" in caplog.text


def test_a_full_context_ends_the_reply_after_its_text(tiny, model):
    small, pieces = quantkit.load(tiny, context=30), []
    with pytest.raises(ContextFullError, match="30 tokens is full"):
        pieces.extend(small.complete("the", temperature=0))
    capacity = 31 - len(model.tokenizer.encode("the"))
    assert "".join(pieces) == "".join(model.complete("the", temperature=0, max_tokens=capacity))
    with pytest.raises(ContextFullError, match="31 tokens, but the context holds 30"):
        small.logits(some_tokens(31))
    assert small.logits(some_tokens(30)).shape == (30, 512)


def test_context_defaults(tmp_path, tiny, caplog):
    long = write_llama(tmp_path / "long.gguf", layers=1, context_length=9000)
    assert [quantkit.load(p, context=c).context for p, c in [(tiny, None), (long, None), (long, 0)]] == [
        512,
        9000,
        9000,
    ]
    assert "beyond" not in caplog.text
    assert quantkit.load(tiny, context=513).context == 513
    assert "beyond the 512" in caplog.text


def test_logits_arguments(model):
    assert model.logits([]).shape == (0, 512)
    np.testing.assert_array_equal(model.logits(np.array([5, 6], np.uint16)), model.logits((5, 6)))
    for bad in ([512], [-1], [1.5], "text", [[1, 2]], [[1], [2, 3]], None):
        with pytest.raises(quantkit.Error):
            model.logits(bad)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["blk.0.attn_k", "blk.0.attn_v", "blk.1.ffn_gate"])
def test_nan_in_a_weight_is_an_error(tmp_path, backend, name):
    weight = np.ones((512 if "ffn" in name else 128, 256), np.float32)
    weight[3, 3] = np.nan
    path = write_llama(tmp_path / "nan.gguf", types="Q8_0", tensors={f"{name}.weight": weight})
    with pytest.raises(NumericError, match="inspect --check"):
        reply(quantkit.load(path, backend=backend))


def test_a_broken_template_stops_chat_only(tmp_path):
    model = quantkit.load(write_llama(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": "{% if %}"}))
    assert list(model.complete("the", **GREEDY))
    with pytest.raises(quantkit.Error, match="does not compile"):
        model.chat(ask("hi"))


def test_a_deleted_model_lets_go_of_its_file_at_once(tmp_path):
    """Windows lets nobody replace a file that is mapped."""
    gc.disable()
    try:
        model = quantkit.load(write_llama(tmp_path / "m.gguf", layers=1))
        assert "".join(model.complete("a", max_tokens=3, temperature=0))
        file = weakref.ref(model._loaded.file)
        del model
        assert file() is None
    finally:
        gc.enable()
