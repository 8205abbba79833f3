"""Continuous batching. On the CPU a job's logits must be those that it gets alone, to the bit."""

import numpy as np
import pytest

import quantkit
from quantkit.errors import DeviceError, NumericError
from quantkit.format import open_gguf
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.batch import Batch
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan
from tests.gpu.conftest import use_gpu  # noqa: F401
from tests.kernels.harness import nmse
from tests.runtime.common import INT8_MODEL_NMSE, Recital, finish, some_tokens
from tests.tiny_models import write_llama


def batch_of(path, context=512, slots=4, rows=None, **settings):
    return Batch(Engine(open_gguf(path), Settings(context=context, **settings)), slots, rows)


def assert_as_alone(path, jobs):
    model = quantkit.load(path)
    for job in jobs:
        assert job.error is None
        np.testing.assert_array_equal(job.logits, model.logits(job.text)[job.first :][: len(job.logits)])


def test_replies_share_their_steps(tiny):
    batch, jobs = batch_of(tiny), [Recital(some_tokens(30, seed), 10) for seed in range(5)]
    batch.warm_up()
    finish(batch, *jobs)
    assert_as_alone(tiny, jobs)
    assert batch.counts.steps == 2 * 21  # the fifth waits for a slot


def test_a_long_prompt_does_not_stop_a_reply(tiny):
    batch, old, new = batch_of(tiny, rows=32), Recital(some_tokens(50), 1), Recital(some_tokens(200, 1), 200)
    batch.waiting += [old, new]
    for count in range(1, 8):
        assert not new.logits
        batch.step()
        assert len(old.logits) == count
    assert_as_alone(tiny, [old, new])


def test_a_prefix_is_computed_once_even_for_jobs_that_come_together(tiny):
    batch, system = batch_of(tiny), some_tokens(200)
    jobs = [Recital(system + some_tokens(20, seed), 210) for seed in (1, 2, 3, 4)]
    finish(batch, *jobs)  # apart, they would need 16 pages of the 8
    assert [job.reused for job in jobs] == [0, 192, 192, 192]
    assert not batch.counts.preempted
    later = [
        Recital(jobs[2].text + some_tokens(9, 5), 225),
        Recital(system[:70] + some_tokens(9, 6), 75),
        Recital(system, 128),
        Recital(system, 150, tenant=None),
    ]
    finish(batch, *later)
    assert [job.reused for job in later] == [220, 64, 127, 0]
    assert_as_alone(tiny, jobs + later)


def test_random_traffic_in_a_cache_that_runs_out(tiny):
    rng, batch, jobs = np.random.default_rng(0), batch_of(tiny, context=320, rows=100), []
    for seed in range(60):
        text = some_tokens(320, seed % 3)[: rng.integers(1, 200)] + some_tokens(rng.integers(1, 121), seed)
        prompt = int(rng.integers(max(1, len(text) - 70), len(text) + 1))
        jobs.append(Recital(text, prompt, wanted=prompt - 1 if seed % 10 else 0))
        batch.waiting.append(jobs[-1])
        for _ in range(rng.integers(25)):
            batch.step()
        if seed % 5 == 4:
            jobs[-rng.integers(1, 4)].is_over = True
    whole = Recital(some_tokens(320), 300)
    finish(batch, whole)
    assert batch.counts.preempted
    assert len(whole.logits) == 21
    assert_as_alone(tiny, [job for job in [*jobs, whole] if job.logits])


def test_a_failed_step_leaves_nothing_in_the_cache(tiny, monkeypatch):
    def broken(plan, step):
        raise DeviceError("The GPU is lost.")

    batch, jobs = batch_of(tiny), [Recital(some_tokens(100), 90) for _ in range(2)]
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "run", broken)
        finish(batch, jobs[0])
    assert jobs[0].error is batch.failure is not None
    finish(batch, jobs[1])
    assert (jobs[1].reused, batch.failure) == (0, None)
    assert_as_alone(tiny, jobs[1:])


def test_nan_ends_only_its_own_job(tmp_path):
    table = np.random.default_rng(0).standard_normal((512, 256), np.float32)
    table[7] = np.nan
    path = write_llama(tmp_path / "m.gguf", tensors={"token_embd.weight": table})
    batch, bad = batch_of(path, context=192), Recital([7] * 60, 50)
    good = [Recital([seed, 9, 10, 11], 2) for seed in range(8, 12)]  # some get the pages that it left
    finish(batch, bad, *good)
    assert isinstance(bad.error, NumericError)
    assert_as_alone(path, good)


@pytest.mark.parametrize(
    "settings",
    [{"backend": "reference"}, {"cache_type_k": "q8_0"}, {"backend": "cuda"}, {"gpu_layers": 2}],
    ids=["reference", "q8_0", "gpu", "both"],
)
def test_shared_and_copied_pages_on_other_devices(settings, tmp_path, use_gpu):  # noqa: F811
    if settings in ({"backend": "cuda"}, {"gpu_layers": 2}):
        use_gpu()
    path = write_llama(tmp_path / "m.gguf", width=64, ffn=96, heads=4, kv_heads=2, key_length=32, vocab=300)
    batch, text = batch_of(path, **settings), some_tokens(80, vocabulary=300)
    jobs = [Recital([*text[:75], token, 5, 6], 76) for token in (1, 2)]
    finish(batch, Recital(text[:75], 75))
    finish(batch, *jobs)
    for job in jobs:
        assert job.reused == 75
        want = quantkit.load(path, backend="reference").logits(job.text)[75:]
        assert nmse(np.array(job.logits), want) < INT8_MODEL_NMSE
