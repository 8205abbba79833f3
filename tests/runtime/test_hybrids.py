"""Models with recurrent state reply the same however their tokens were computed, and reread little."""

import itertools
import json

import numpy as np
import pytest

import quantkit
from quantkit.errors import DeviceMemoryError
from quantkit.format import open_gguf
from quantkit.kernels.cpu.parallel.program import Program
from quantkit.runtime.cache.step import PAGE, first_step
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.batch import Batch
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan
from tests.commands import run_cli
from tests.gpu.conftest import use_gpu  # noqa: F401
from tests.kernels.harness import nmse
from tests.runtime.chats import SYSTEM, after_last_question, question, write_thinker
from tests.runtime.common import INT8_MODEL_NMSE, Recital, finish, some_tokens

GREEDY = {"temperature": 0, "max_tokens": 12, "draft_max": 0}


@pytest.fixture(scope="module", params=["qwen35", "granitehybrid"])
def path(request, tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("hybrid") / "m.gguf", request.param)


@pytest.fixture
def positions(monkeypatch):
    """The first of each step."""
    seen, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda plan, step: seen.append(step.positions[0]) or run(plan, step))
    return seen


def reply(model, messages, **options):
    return "".join(model.chat(messages, **GREEDY | options))


def test_ten_turns_reread_nothing_before_the_previous_question(path, positions):
    model, fresh, messages = quantkit.load(path), quantkit.load(path), [SYSTEM]
    for turn in range(10):
        least = after_last_question(model._template, messages) - PAGE if turn else 0
        messages.append(question(turn))
        positions.clear()
        text = reply(model, messages)
        assert positions[0] >= least
        if turn in (1, 9):
            fresh._engine.clear()
            assert reply(fresh, messages) == text
        messages.append({"role": "assistant", "content": f"{text}</think>{'so it is ' * turn}"})
    assert least > 10 * PAGE


def test_regenerating_editing_and_a_new_chat_resume(path, positions):
    """The history comes all at once, as from a client that kept it."""
    model, history = quantkit.load(path), [SYSTEM, question(0), {"role": "assistant", "content": "no " * 70}]
    cases = [
        ([*history, question(1)], [*history, question(1)]),
        ([*history, question(2)], history),
        ([SYSTEM, question(3)], [SYSTEM]),
    ]
    want = [reply(quantkit.load(path), messages) for messages, _ in cases]
    reply(model, [*history, question(1)])
    for (messages, shared), text in zip(cases, want, strict=True):
        positions.clear()
        assert reply(model, messages) == text
        assert positions[0] > len(model._template.encode(shared, False)) - PAGE > 0


def test_a_reply_that_the_template_keeps_is_not_computed_again(path):
    engine, tokens = quantkit.load(path)._engine, some_tokens(100)
    want = engine.all_logits(tokens)
    engine.clear()
    engine.next_logits(tokens[:90])
    engine.next_logits(some_tokens(30, 1))
    assert engine.begin(tokens) == 90
    np.testing.assert_array_equal(engine.next_logits(tokens, growing=True), want[-1])


@pytest.mark.parametrize("call", [1, 4, 9, 14])
def test_an_interrupt_after_the_state_was_written(path, monkeypatch, call):
    model, messages = quantkit.load(path), [SYSTEM, question(0)]
    want, calls, run = reply(quantkit.load(path), messages), itertools.count(), Program.run

    def interrupted(*arguments):
        run(*arguments)
        if next(calls) == call:
            raise KeyboardInterrupt

    monkeypatch.setattr(Program, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        reply(model, messages)
    assert reply(model, messages) == want


def test_logits_survive_a_step_that_ran_out_of_memory_halfway(path, monkeypatch):
    model, tokens, run = quantkit.load(path), some_tokens(300), Plan.run
    want = model.logits(tokens)

    def cramped(plan, step):
        logits = run(plan, step)
        if step.positions[0] and len(logits) > 20:
            raise DeviceMemoryError("The GPU is full.")
        return logits

    monkeypatch.setattr(Plan, "run", cramped)
    np.testing.assert_array_equal(model.logits(tokens), want)


def test_batched_and_preempted_jobs_get_the_logits_that_they_get_alone(path):
    batch, system = Batch(Engine(open_gguf(path), Settings(context=384, parallel=4)), 4), some_tokens(70)
    jobs = [Recital(system + some_tokens(100, seed), 90 + 9 * seed) for seed in range(1, 6)]
    batch.warm_up()
    finish(batch, *jobs)
    assert batch.counts.preempted
    assert batch.counts.reused
    model = quantkit.load(path)
    for job in jobs:
        np.testing.assert_array_equal(job.logits, model.logits(job.text)[job.first :])


@pytest.mark.parametrize(
    "settings", [{"backend": "reference"}, {"gpu_layers": 2}, {"backend": "cuda"}], ids=str
)
def test_snapshots_on_other_devices(settings, tmp_path, use_gpu):  # noqa: F811
    """With two layers on the GPU, the CPU has no attention."""
    if settings != {"backend": "reference"}:
        use_gpu()
    path, text = write_thinker(tmp_path / "m.gguf", "lfm2"), some_tokens(70)
    batch = Batch(Engine(open_gguf(path), Settings(context=256, parallel=2, **settings)), 2)
    jobs = [Recital([*text[:shared], 5, 6], shared + 1) for shared in (66, 70)]
    finish(batch, Recital(text, 70))
    finish(batch, *jobs)
    assert [job.reused for job in jobs] == [64, 70]
    for job in jobs:
        want = quantkit.load(path, backend="reference").logits(job.text)[job.first :]
        assert nmse(np.array(job.logits), want) < INT8_MODEL_NMSE


def test_first_tokens_are_sequences_of_their_own(path):
    engine, tokens = Engine(open_gguf(path), Settings(context=3 * PAGE)), [7, 8, 9]
    plan = Plan(engine.architecture, engine.ops, [(engine.new_device(), range(2))])
    for _ in range(2):
        np.testing.assert_array_equal(
            plan.run(first_step(tokens)), [engine.all_logits([t])[0] for t in tokens]
        )


def test_perplexity_starts_each_chunk_from_no_state(path, tmp_path):
    (file := tmp_path / "text.txt").write_text(text := question(0)["content"] * 3)
    result = run_cli("perplexity", path, "-f", file, "-c", "32", "--chunks", "2", "--json")
    model, losses = quantkit.load(path), []
    for chunk in np.reshape(model.tokenizer.encode(text)[:64], (2, 32)):
        logits = model.logits(chunk)[16:31].astype(np.float64)
        losses += list(np.log(np.exp(logits).sum(1)) - logits[range(15), chunk[17:]])
    assert json.loads(result.stdout)["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)
