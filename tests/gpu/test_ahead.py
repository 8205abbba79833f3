"""Generating with shortlists, while the next step is already queued."""

from contextlib import suppress
from itertools import count, islice

import numpy as np
import pytest

import quantkit
from quantkit.errors import NumericError
from quantkit.format import open_gguf
from quantkit.kernels.cuda.shortlist import Shortlister
from quantkit.kernels.gpu.driver import Driver
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate import drafting
from quantkit.runtime.generate.batch import Batch
from quantkit.runtime.generate.sampler import Sampler
from quantkit.runtime.generate.sampling import Sampling
from quantkit.runtime.options.settings import Settings
from quantkit.serve.generation import Generation, Rules
from quantkit.text.tokenizer import Tokenizer
from tests.gpu.emulator import emulation_of
from tests.gpu.test_architectures import FLOAT_MODEL_NMSE, narrow
from tests.gpu.test_models import SMALL
from tests.kernels.harness import nmse
from tests.runtime.common import finish, some_tokens
from tests.tiny_models import write_llama

OPTIONS = {"seed": 3, "temperature": 1.5, "repeat_penalty": 1.2, "max_tokens": 8}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """It has recurrent state and a KV cache."""
    return narrow("qwen35").write(tmp_path_factory.mktemp("ahead") / "m.gguf", vocab=300)


@pytest.fixture
def wrong_guesses(monkeypatch):
    """Every third time the card draws by another number than the host's, and says that it is unsure."""
    ask, answers, calls = Shortlister.ask, Shortlister.answers, count()

    def misled(shortlister, logits, columns, requests):
        if not next(calls) % 3:
            requests = [
                r._replace(draw=r.draw._replace(uniform=0.999)) if r and r.draw else r for r in requests
            ]
        ask(shortlister, logits, columns, requests)

    monkeypatch.setattr(Shortlister, "ask", misled)
    monkeypatch.setattr(
        Shortlister, "answers", lambda own: [one and one._replace(is_certain=False) for one in answers(own)]
    )


def reply_of(model, **options):
    reply = model.complete("the", **OPTIONS | options)
    list(reply)
    return reply._generation._tokens


def test_a_greedy_token_copies_a_few_bytes_after_the_next_step_is_queued(use_gpu, tmp_path, monkeypatch):
    emulation, calls, call = emulation_of(use_gpu(emulated=True)), [], Driver.call
    path = write_llama(tmp_path / "m.gguf", **SMALL | {"layers": 1})
    model, options = quantkit.load(path, "cuda"), {"temperature": 0, "repeat_penalty": 1.3}
    monkeypatch.setattr(Driver, "call", lambda own, name, *rest: calls.append(name) or call(own, name, *rest))
    assert reply_of(model, **options) == reply_of(quantkit.load(path, backend="reference"), **options)
    assert emulation.downloaded_bytes == 8 * 20
    order = "".join({"cuGraphLaunch": "s", "cuEventSynchronize": "w"}.get(name, "") for name in calls)
    assert order == "sw" + "s" + "sw" * 6 + "w"  # the prompt, and no step after the last token


@pytest.mark.usefixtures("wrong_guesses")
@pytest.mark.parametrize("ending", ["length", "cancel", "interrupt"])
def test_the_cache_is_right_however_a_reply_ends(use_gpu, hybrid, monkeypatch, ending):
    use_gpu("cuda", 90)
    model, reference = quantkit.load(hybrid, "cuda", context=128), quantkit.load(hybrid, backend="reference")
    want, answers, calls = reply_of(reference), Shortlister.answers, count()

    def interrupted(shortlister):
        if ending == "interrupt" and next(calls) == 4:
            raise KeyboardInterrupt
        return answers(shortlister)

    monkeypatch.setattr(Shortlister, "answers", interrupted)
    reply = model.complete("the", **OPTIONS)
    with suppress(KeyboardInterrupt):
        list(islice(reply, 3 if ending == "cancel" else None))
    tokens, engine = reply._generation._tokens, model._engine
    assert tokens == want[: len(tokens)]
    assert (tokens == want) == (ending == "length")
    later = [*tokens, 11, 12]
    assert ending == "interrupt" or engine.begin(later) >= len(tokens) - 1
    assert nmse(engine.next_logits(later), reference.logits(later)[-1]) < FLOAT_MODEL_NMSE


@pytest.mark.usefixtures("wrong_guesses")
def test_a_batch_with_a_stop_a_cancel_and_a_reply_that_needs_all_logits(use_gpu, hybrid):
    use_gpu("cuda", 90)
    tokenizer = Tokenizer(open_gguf(hybrid))

    def replies(backend, stop_ids):
        engine = Engine(open_gguf(hybrid), Settings(backend=backend, context=512, parallel=4))
        batch, limits = Batch(engine, 4), [{}, {"frequency_penalty": 1}, {}, {"alternatives": 2}]
        jobs = [
            Generation(
                some_tokens(2, n, 300), tokenizer, Rules(Sampling(seed=n), most, stops, tenant=1, **more)
            )
            for n, (most, stops, more) in enumerate(
                zip((11, 11, 11, 2), ((), stop_ids, (), ()), limits, strict=True)
            )
        ]
        batch.waiting += jobs
        aheads = 0
        while len(jobs[2].tokens) < 6:
            batch.step()
            aheads += bool(batch._ahead)
        jobs[2].is_over = True
        finish(batch)
        rules = Rules(Sampling(temperature=0), 2, (), tenant=1)
        later = [Generation([*job.tokens, 11], tokenizer, rules) for job in jobs[1:3]]
        finish(batch, *later)
        assert all(job.reused >= job.prompt_length - 2 for job in later)
        return [job.tokens for job in (*jobs, *later)], aheads

    stop_ids = replies("reference", ())[0][1][8:9]
    (got, aheads), (want, _) = replies("cuda", stop_ids), replies("reference", stop_ids)
    assert got == want
    assert aheads


def test_a_draft_model_and_its_rows_use_shortlists(use_gpu, tmp_path, monkeypatch):
    emulation = emulation_of(use_gpu(emulated=True))
    path = write_llama(tmp_path / "m.gguf", **SMALL | {"layers": 1})
    monkeypatch.setattr(drafting.Costs, "__call__", lambda *_: 1.0)  # rows are free
    monkeypatch.setattr(drafting.Drafter, "_guess_cost", lambda *_: 0.01)
    monkeypatch.setattr(drafting.Account, "is_open", True)
    reply = quantkit.load(path, "cuda", draft=path).complete("the", **OPTIONS | {"top_k": 2}, draft_max=2)
    list(reply)
    assert reply._generation._tokens == reply_of(quantkit.load(path, backend="reference"), top_k=2)
    assert reply._generation._stream.accepted
    assert emulation.downloaded_bytes < 4 * SMALL["vocab"]


def test_nan_is_an_error_though_the_logits_stay_on_the_card(use_gpu, tmp_path, monkeypatch):
    use_gpu()
    weight = np.ones((300, 64), np.float32)
    weight[299, 3] = np.nan
    path = write_llama(tmp_path / "m.gguf", **SMALL | {"layers": 1}, tensors={"output.weight": weight})
    monkeypatch.setattr(Sampler, "choose", None)
    with pytest.raises(NumericError):
        reply_of(quantkit.load(path, "cuda"))
