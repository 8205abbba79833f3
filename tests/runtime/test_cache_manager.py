"""The cache manager's books, under a model whose logits are a hash of all that a row has seen."""

import itertools
import random
import sys

import pytest

from quantkit.errors import DeviceError
from quantkit.runtime.cache.windows import WindowSizes
from tests.runtime.common import Recital, finish, some_tokens
from tests.runtime.hashing import Hasher, batch_with, engine_with, mixed, truth, windows_for
from tests.tiny_models import CASES


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return CASES["lfm2"].but({"context_length": 4096}).write(tmp_path_factory.mktemp("lfm2") / "m.gguf")


@pytest.mark.parametrize(
    ("state_slots", "window_snapshots"),
    [*((slots, None) for slots in (0, 2, 4, 5, 20)), (0, 0), (0, 2), (9, 3)],
)
def test_random_traffic_gets_its_own_state_and_gives_all_back(state_slots, window_snapshots):
    windows = None if window_snapshots is None else windows_for(3, window_snapshots)
    rng, (batch, model), jobs = random.Random(state_slots), batch_with(state_slots, windows=windows), []
    for seed in range(250):
        earlier = rng.choice(jobs[-6:]).text if jobs else []
        text = earlier[: rng.choice([rng.randrange(1100), 1100, 1100])] + some_tokens(
            rng.randint(1, 150), seed
        )
        prompt = rng.randint(max(1, len(text) - 12), len(text))
        options = {"tenant": rng.choice("aaab") if seed % 9 else None, "marks": [rng.randrange(len(text))]}
        jobs.append(Recital(text, prompt, **options))
        batch.waiting.append(jobs[-1])
        if seed % 17 == 16:
            model.failure = DeviceError("The GPU is lost.")
        for _ in range(rng.randrange(14)):
            batch.step()
        if seed % 5 == 4:
            rng.choice(jobs[-3:]).is_over = True
    finish(batch)
    assert batch.cache._slots.available == state_slots
    assert not windows or batch.cache._windows.available == windows.page_count
    assert bool(model.saved) == bool(window_snapshots)
    assert batch.counts.reused
    assert sum(bool(job.logits) for job in jobs) > 150
    for job in jobs:
        want = list(itertools.accumulate(job.text, mixed, initial=0))[job.first + 1 :]
        assert [row[0] for row in job.logits] == want[: len(job.logits)]


@pytest.mark.parametrize("snapshots", [None, 0, 2, 8])
def test_random_edits_drafts_and_interrupts_of_one_user(tiny, hybrid, snapshots):
    rng, texts = random.Random(snapshots or 0), [[]]
    engine, model = engine_with(tiny if snapshots is None else hybrid, 512, ctx_checkpoints=snapshots)
    for seed in range(150):
        tokens = rng.choice(texts[-3:])[: rng.choice([rng.randrange(350), 350])]
        texts.append(tokens := tokens + some_tokens(rng.randint(not tokens, 60), seed))
        engine.begin(tokens, [rng.randrange(len(tokens))])
        for _ in range(rng.randrange(7)):
            draft = [rng.randrange(512) for _ in range(rng.choice([0, 3, 15]))]
            if rng.random() < 0.1:
                model.failure = KeyboardInterrupt
                with pytest.raises(KeyboardInterrupt):
                    engine.logits_through(tokens, draft, growing=True)
            got = engine.logits_through(tokens, draft, growing=True)
            assert got[:, 0].tolist() == [truth(tokens + draft[:count]) for count in range(len(draft) + 1)]
            tokens += [*draft[: rng.randint(0, len(draft))], rng.randrange(512)]


@pytest.mark.slow
@pytest.mark.parametrize("is_windowed", [False, True])
def test_an_interrupt_at_any_line_leaves_no_state_half_written(hybrid, is_windowed):
    (engine, _), start = engine_with(hybrid, 256, ctx_checkpoints=2), some_tokens(130)
    if is_windowed:
        engine.run_through(Hasher(4, engine.state_slots, windows := WindowSizes(1, 1, 3, 2)))
        engine.caches.windows = lambda _: windows

    def work():
        tokens = [*start[:70], *range(60)]
        engine.logits_through(tokens, [1, 2, 3], growing=True)
        tokens += [1, 7]
        return engine.next_logits(tokens, growing=True)[0], truth(tokens)

    for line in itertools.count():
        engine.clear()
        assert engine.next_logits(start[:70])[0] == truth(start[:70])
        lines = itertools.count()

        def interrupt(frame, event, argument, line=line, lines=lines):
            code = frame.f_code
            if code.co_name in ("logits_through", "step_of") or "quantkit/runtime" not in code.co_filename:
                return None  # a traced line can lie outside its own `with`, where no real interrupt arrives
            if event == "line" and code.co_name[0] != "<" and next(lines) == line:
                raise KeyboardInterrupt
            return interrupt

        tracer = sys.gettrace()
        sys.settrace(interrupt)
        try:
            work()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        got, want = work()
        assert got == want
        assert engine.next_logits(start)[0] == truth(start)
    assert line > 300


@pytest.mark.parametrize("snapshots", [0, 8])
def test_a_rejected_draft_costs_only_its_accepted_tokens(hybrid, snapshots):
    (engine, model), tokens = engine_with(hybrid, ctx_checkpoints=snapshots), some_tokens(60)
    engine.next_logits(tokens, growing=True)
    tokens.append(5)
    for _ in range(20):
        engine.logits_through(tokens, [1, 2, 3, 4], growing=True)
        tokens += [1, 2, 9]
    assert model.computed == 60 + 5 + 19 * (3 + 4)


def test_an_interrupt_in_a_long_prompt_loses_little_of_it(hybrid, monkeypatch):
    (engine, _), tokens, run = engine_with(hybrid), some_tokens(3000), Hasher.run

    def interrupted(model, step):
        model.failure = KeyboardInterrupt if step.positions[0] > 2500 else None
        return run(model, step)

    with monkeypatch.context() as patch:
        patch.setattr(Hasher, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            engine.next_logits(tokens)
    assert engine.begin(tokens) == 2048


@pytest.mark.parametrize("mark", [70, 100, 127])
def test_a_mark_keeps_the_snapshot_that_it_would_resume_from(hybrid, mark):
    (engine, _), tokens = engine_with(hybrid), some_tokens(1500)
    engine.next_logits(tokens[:70])
    for length in range(200, 1500, 100):
        engine.begin(step := tokens[:length], [mark])
        engine.next_logits(step, growing=True)
    assert engine.begin([*tokens[:mark], 1, 2]) == 70


def test_a_prefix_that_nobody_foresaw_is_kept_once_it_has_come_twice():
    (batch, _), system = batch_with(12), some_tokens(200)
    jobs = [Recital(system + some_tokens(100, seed), 290) for seed in (1, 2, 3)]
    for job in jobs:
        finish(batch, job)
    assert [job.reused for job in jobs] == [0, 0, 192]


def test_jobs_that_come_together_compute_their_prefix_once():
    (batch, _), system = batch_with(12), some_tokens(200)
    jobs = [Recital(system + some_tokens(100, seed), 290) for seed in (1, 2, 3, 4)]
    finish(batch, *jobs)
    assert [job.reused for job in jobs] == [0, 192, 192, 192]
