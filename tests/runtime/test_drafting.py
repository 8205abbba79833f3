"""Speculative decoding: replies stay the same, and drafts are as long as pays."""

import numpy as np
import pytest

import quantkit
from quantkit.errors import ContextFullError
from quantkit.format import open_gguf
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.batch import Batch
from quantkit.runtime.generate.lookup import Lookup
from quantkit.runtime.generate.model import Model
from quantkit.runtime.generate.sampling import Sampling
from quantkit.runtime.options.drafting import Drafting
from quantkit.runtime.options.settings import Settings
from quantkit.serve.generation import Generation, Rules
from quantkit.text.tokenizer import Tokenizer
from tests.runtime.common import Recital, finish, some_tokens
from tests.runtime.drafts import HEADS, Clock, look_up_in, write_guessable
from tests.runtime.hashing import engine_with, truth
from tests.tiny_models import CASES, write_llama

SAMPLINGS = [{"temperature": 0, "repeat_penalty": 1.1}, {"temperature": 0.3, "seed": 3}]


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    return write_guessable(HEADS["qwen35"], tmp_path_factory.mktemp("headed") / "m.gguf")


def reply_of(model, count=90, **options):
    reply = model.complete("the rain", max_tokens=count, **options)
    reply._generation._stop_ids = ()
    return "".join(reply), reply._generation._tokens, reply._generation._stream


@pytest.mark.parametrize(
    ("tokens", "most", "found"),
    [
        ([], 3, (0, [])),
        ([1, 2, 3, 4, 9, 2], 3, (0, [])),
        ([1, 2, 3, 4, 9, 1, 2], 2, (2, [3, 4])),
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4], 3, (4, [5, 6, 7])),
        ([1, 2, 3, 7, 7, 0, 2, 3, 8, 8, 1, 2, 3], 2, (3, [7, 7])),  # the longer match, not the later
        ([1, 2] * 4, 5, (6, [1, 2, 1, 2, 1])),
    ],
)
def test_lookup(tokens, most, found):
    assert Lookup(tokens).continuation(most) == found
    lookup = Lookup(growing := [])
    for token in tokens:
        lookup.continuation(most)
        growing.append(token)
    assert lookup.continuation(most) == found


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("has_state", [False, True])
def test_right_and_wrong_guesses_leave_the_reply_unchanged(mixed, headed, monkeypatch, sampling, has_state):
    model = quantkit.load(headed if has_state else mixed, spec_type="ngram-simple", ctx_checkpoints=0)
    want, tokens, _ = reply_of(model, draft_max=0, **sampling)
    clock = Clock(monkeypatch)
    look_up_in(monkeypatch, tokens, 23)
    assert reply_of(model, **sampling)[:2] == (want, tokens)
    assert len(clock.rows) < len(tokens) / 5
    assert sum(clock.rows) < 2 * len(tokens)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("name", ["qwen35", "deepseek2"])
def test_a_head_saves_steps_and_changes_no_bit(tmp_path, monkeypatch, name, sampling):
    path = write_guessable(HEADS[name], tmp_path / "m.gguf")
    plain, model = (quantkit.load(path, spec_type=kind) for kind in ("none", "draft-mtp"))
    np.testing.assert_array_equal(model.logits(some_tokens(70)), plain.logits(some_tokens(70)))
    want, tokens, _ = reply_of(plain, **sampling)
    clock = Clock(monkeypatch)
    text, _, stream = reply_of(model, **sampling)
    assert text == want
    assert stream.drafted > stream.accepted > 0.2 * len(tokens)
    assert len(clock.rows) < 0.8 * len(tokens)


@pytest.mark.parametrize("name", ["llama", "qwen35", "gemma3"])
def test_a_draft_model_saves_steps(tmp_path, monkeypatch, name):
    path, draft = (write_guessable(CASES[name], tmp_path / f"{n}.gguf", n) for n in (0.25, 0.2))
    want, tokens, _ = reply_of(quantkit.load(path, spec_type="none"), **SAMPLINGS[0])
    model, clock = quantkit.load(path, draft=draft, spec_type="draft-simple"), Clock(monkeypatch)
    clock.cheap.append(model._engine.draft_model.loaded_plan())
    model._drafter._guesser.usual_cost = 0.05
    for _ in range(2):
        clock.rows.clear()
        assert reply_of(model, **SAMPLINGS[0])[0] == want
        assert len(clock.rows) < 0.75 * len(tokens)


@pytest.mark.parametrize(("row", "guess"), [(0.1, 0.1), (0.9, 0.1), (0.1, 0.6)])
def test_drafts_that_fail_cost_under_three_percent(tmp_path, monkeypatch, row, guess):
    """This head is random, and the lookup is sure of itself and always wrong."""
    model = quantkit.load(HEADS["qwen35"].write(tmp_path / "m.gguf"))
    _, tokens, _ = reply_of(model, 300, draft_max=0, **SAMPLINGS[0])
    clock = Clock(monkeypatch, row, guess)
    reply_of(model, 300, draft_max=0, **SAMPLINGS[0])
    plain = clock.now
    look_up_in(monkeypatch, tokens, 1)
    assert reply_of(model, 300, **SAMPLINGS[0])[2].drafted
    assert clock.now - plain < 1.03 * plain


def test_limits_on_a_draft_are_honoured(mixed, monkeypatch):
    _, tokens, _ = reply_of(quantkit.load(mixed, spec_type="none"), temperature=0)
    clock = Clock(monkeypatch)
    look_up_in(monkeypatch, tokens, 9)
    reply_of(Model(Engine(open_gguf(mixed), Settings(drafting=Drafting(most=5, least=4)))), temperature=0)
    assert {1, 6} <= set(clock.rows[1:]) <= {1, 5, 6}


def test_a_repeatable_reply_drafts_only_on_request_where_steps_round_differently(tiny):
    model = quantkit.load(tiny, backend="reference")
    assert [bool(reply_of(model, 3, **each)[2]) for each in SAMPLINGS] == [False, False]
    assert reply_of(model, 3, seed=1, draft_max=4)[2]
    assert model._drafter.stream([1], Sampling())


def test_drafts_stay_within_the_context_and_the_step(tiny, monkeypatch):
    """With no rivals left, the reply repeats itself."""
    model, texts, clock = quantkit.load(tiny, context=150), [], Clock(monkeypatch)
    for draft_max in (0, 64):
        reply, pieces = model.complete("the", temperature=0, repeat_penalty=0.001, draft_max=draft_max), []
        with pytest.raises(ContextFullError):
            pieces.extend(reply)
        texts.append("".join(pieces))
    assert texts[0] == texts[1]
    assert max(clock.rows) == 16
    assert "drafted tokens were right" in reply.statistics()


@pytest.mark.parametrize("length", [1, 245, 250, 256, 257, 506])
def test_a_draft_after_a_long_prompt_shares_its_last_step(mixed, length):
    model, tokens = quantkit.load(mixed), some_tokens(length + 11)
    want = model.logits(tokens)[length - 1 :]
    model._engine.clear()
    np.testing.assert_array_equal(model._engine.logits_through(tokens[:length], tokens[length:]), want)


@pytest.mark.parametrize("has_draft_model", [False, True])
def test_streams_keep_their_tokens_and_scores(headed, monkeypatch, has_draft_model):
    """The cache is too small for all of them at once."""
    tokenizer, clock = Tokenizer(open_gguf(headed)), Clock(monkeypatch)

    def replies(drafting, draft=None):
        engine = Engine(open_gguf(headed), Settings(context=320, parallel=3, drafting=drafting), "", draft)
        batch, jobs = Batch(engine, 3), []
        if draft:
            clock.cheap.append(engine.draft_model.loaded_plan())
            batch._drafter._guesser.usual_cost = 0.05
        for seed in range(4):
            sampling = Sampling(temperature=0.1 * seed, seed=seed)
            options = {
                "stop": ["ea"] * (seed == 2),
                "frequency_penalty": 0.2,
                "alternatives": 2,
                "tenant": "",
            }
            jobs.append(Generation(some_tokens(40 + seed), tokenizer, Rules(sampling, 100, {2}, **options)))
        finish(batch, *jobs)
        return [list(job.pieces) for job in jobs], batch.counts

    want, plain = replies(Drafting(types="none"))
    got, counts = replies(Drafting(), open_gguf(headed) if has_draft_model else None)
    assert got == want
    assert counts.preempted
    assert counts.drafted > counts.accepted > 50
    assert counts.steps < 0.85 * plain.steps


@pytest.mark.parametrize(("name", "snapshots"), [("llama", 0), ("qwen35", 0), ("qwen35", 4), ("gemma3", 2)])
def test_the_books_stay_right_with_many_drafting_jobs(tmp_path, monkeypatch, name, snapshots):
    path = CASES[name].but({"context_length": 4096}).write(tmp_path / "m.gguf")
    engine, _ = engine_with(path, 2048, parallel=6, ctx_checkpoints=snapshots)
    Clock(monkeypatch)
    monkeypatch.setattr("quantkit.runtime.generate.pace.Costs.__call__", lambda *_: 1.0)
    phrase, rng = some_tokens(37), np.random.default_rng(0)
    jobs = []
    for _ in range(9):
        text = [token if rng.random() < 0.93 else 7 for token in phrase * int(rng.integers(3, 13))]
        jobs.append(job := Recital(text, int(rng.integers(1, 90))))
        job.sampling, job.final_length = Sampling(), len(text) + 1
    finish(batch := Batch(engine, 6), *jobs)
    assert batch.counts.drafted > batch.counts.accepted > 50
    for job in jobs:
        want = [truth(job.text[:stop]) for stop in range(job.first + 1, len(job.text) + 1)]
        assert [row[0] for row in job.logits] == want


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"draft": 3}, "Give a model"),
        ({"spec_type": "best"}, "no --spec-type"),
        ({"spec_type": "draft"}, "-md"),
    ],
)
def test_bad_options_are_refused(tiny, options, cause):
    with pytest.raises(quantkit.Error, match=cause):
        quantkit.load(tiny, **options)


@pytest.mark.parametrize("bad", [-1, 1.5, "4"])
def test_a_bad_draft_max_is_refused(tiny, bad):
    with pytest.raises(quantkit.Error, match="draft-max"):
        quantkit.load(tiny).complete("the", draft_max=bad)


def test_a_draft_model_must_share_the_vocabulary(tiny, tmp_path):
    with pytest.raises(quantkit.Error, match="has 300 tokens"):
        quantkit.load(tiny, draft=write_llama(tmp_path / "few.gguf", vocab=300))
    tokens = open_gguf(tiny).metadata["tokenizer.ggml.tokens"][::-1]
    with pytest.raises(quantkit.Error, match="tokens differ"):
        quantkit.load(
            tiny, draft=write_llama(tmp_path / "d.gguf", metadata={"tokenizer.ggml.tokens": tokens})
        )
    quantkit.load(tiny, draft=write_llama(tmp_path / "near.gguf", vocab=500))
