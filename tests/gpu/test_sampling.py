"""Sampling on the card chooses what the host's sampler does from all logits."""

import numpy as np
import pytest

from quantkit.format import open_gguf
from quantkit.kernels import proof
from quantkit.kernels.backends import Choice
from quantkit.kernels.cuda.shortlist import Shortlister
from quantkit.kernels.gpu.launch import Rows
from quantkit.kernels.gpu.paths import FastPath
from quantkit.kernels.gpu.streams import Event
from quantkit.kernels.proof import prove
from quantkit.reference.shortlists import Draw, Request, shortlist_of
from quantkit.runtime.devices.gpu.sampling_trial import SamplingTrial
from quantkit.runtime.generate.sampler import Sampler
from quantkit.runtime.generate.sampling import Sampling
from quantkit.serve.generation import Generation, Rules
from quantkit.text.tokenizer import Tokenizer
from tests.gpu.emulator.faults import Fault, planted
from tests.tiny_models import write_llama

VOCABULARY, PADDING = 300, 20
DRY = {"dry_multiplier": 0.8, "dry_allowed_length": 1}
LISTED = [
    {"temperature": 0},
    {"temperature": 0, "repeat_penalty": 1.3, **DRY},
    {},
    {"top_k": 1},
    {"top_k": 256, "top_p": 1, "min_p": 0, "temperature": 3},
    {"top_k": 7, "top_p": 0.5, "min_p": 0.6, "repeat_penalty": 0.7, "repeat_last_n": -1},
    {"top_p": 1, "min_p": 1, **DRY},
    {"typical_p": 0.8, "xtc_probability": 0.5, "dynatemp_range": 0.5},
    {"samplers": "top_k;temperature;penalties;min_p", "repeat_penalty": 2},
    {"samplers": "top_k"},
]
UNLISTED = [
    {"top_k": 0},
    {"top_k": 257},
    {"mirostat": 2, "top_k": 5},
    {"top_n_sigma": 1},
    {"samplers": "temperature;top_k"},
    {"samplers": "top_k;infill"},
    {"samplers": "dry;penalties;top_k", "repeat_penalty": 2, **DRY},
]
RULES = [{}, {"presence_penalty": 0.3, "frequency_penalty": 0.7, "logit_bias": {5: 9.1, 6: -np.inf, 7: 100}}]


def shortlists(gpu, logits, requests):
    shortlister = Shortlister(gpu, gpu.allocate(4 * len(logits)), len(logits))
    shortlister.ask(Rows(gpu.upload(logits), logits.shape[1]), logits.shape[1], requests)
    return shortlister.answers()


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("sampling") / "m.gguf"
    return Tokenizer(open_gguf(write_llama(path, layers=1, width=32, ffn=32, heads=2, vocab=VOCABULARY)))


def test_replies_are_those_of_the_host(use_gpu, tokenizer):
    gpu, rng = use_gpu("cuda", 90), np.random.default_rng(0)
    rules = [
        Rules(Sampling(seed=seed, suppressed=(7, 9, 9999)).but(options), 99, (), **more)
        for seed, options in enumerate(LISTED)
        for more in RULES
    ]
    ours, theirs = ([Generation([-3, 5, 8, 5], tokenizer, each) for each in rules] for _ in range(2))
    for step in range(9):
        logits = rng.normal(0, 2, (len(rules), VOCABULARY + PADDING)).astype(np.float32)
        logits[:, 5:12] += 4  # so that tokens repeat
        if step % 3:  # ties, or only zeros of either sign
            logits = logits.round() if step % 3 == 1 else logits * 0
        logits[:, VOCABULARY:] = 50
        requests = [job.request(logits.shape[1], []) for job in ours]
        for job, other, row, best in zip(
            ours, theirs, logits, shortlists(gpu, logits, requests), strict=True
        ):
            job.take_shortlist(best)
            other.take(row)
            job.wanted = other.wanted = other.wanted + 1
    assert [job.tokens for job in ours] == [job.tokens for job in theirs]
    assert len(ours[0].tokens) == 13


def test_a_drafts_rows_are_penalized_for_the_tokens_before_them(tokenizer):
    rules = Rules(Sampling(seed=1, repeat_penalty=1.5, **DRY), 99, (), **RULES[1])
    drafting, plain = (Generation([5, 8], tokenizer, rules) for _ in range(2))
    for token in (draft := [5, 8, 5]):
        plain._add(token, None)
    got, want = drafting.request(VOCABULARY, draft), plain.request(VOCABULARY, [])
    assert got.edits.tolist() == want.edits.tolist()
    assert (got.draw, bool(want.draw), want.edits["dry"].any()) == (None, True, True)


def test_what_needs_every_logit_asks_for_no_shortlist(tokenizer):
    assert not any(Sampler(Sampling().but(options)).request(VOCABULARY, [1]) for options in UNLISTED)
    assert not Sampler(Sampling(suppressed=tuple(range(VOCABULARY)))).request(VOCABULARY, [1])
    assert not Generation([1], tokenizer, Rules(Sampling(), 9, (), alternatives=0)).request(VOCABULARY, [])
    assert not Generation([1], tokenizer, Rules(Sampling(), 9, ()), object()).request(VOCABULARY, [])


def test_a_wide_row_and_rows_that_are_not_finite(use_gpu):
    gpu, width = use_gpu("cuda", 90), 70_000  # more parts' keys than one merge takes
    logits = np.random.default_rng(0).normal(0, 2, (1, width)).astype(np.float32).round(1)
    logits[0, 4096:8192:256] = 20  # all of one thread's
    (got,), want = (
        shortlists(gpu, logits, [Request(256, width)]),
        shortlist_of(logits[0], Request(256, width)),
    )
    assert (got.token, got.ids.tolist(), got.scores.tolist()) == (
        4096,
        want.ids.tolist(),
        want.scores.tolist(),
    )
    broken = np.zeros((4, 40), np.float32)
    broken[:, -1] = np.nan, np.inf, -np.inf, 3e38
    found = shortlists(gpu, broken, [Request(3, 30, None, Draw(0.9, 0, 1, 0.5))] * 4)
    assert [each.is_finite for each in found] == [False, False, False, True]


def test_a_draw_that_rounding_could_turn_is_left_to_the_host(use_gpu):
    logits = np.log(np.float32([[0.5, 0.3, 0.2]] * 4))
    draws = Draw(1, 0, 1, 0.6), Draw(1, 0, 1, 0.8), Draw(0.8, 0, 1, 0.1), Draw(1, 0.4, 1, 0.1)
    found = shortlists(use_gpu("cuda", 90), logits, [Request(3, 3, None, draw) for draw in draws])
    assert [each.is_certain for each in found] == [True, False, False, False]
    assert found[0].token == 1


def test_a_card_that_samples_wrongly_does_without(use_gpu, monkeypatch):
    def no_worker():
        raise OSError

    monkeypatch.setattr(proof, "Worker", no_worker)
    use_gpu("cuda", 90, emulated=True)
    with planted(Fault("idle", "shortlist")):
        assert prove(Choice("cuda", 0), [SamplingTrial()]).avoided == {FastPath.SAMPLING}


def test_the_trial_passes_but_not_without_its_wait(use_gpu, monkeypatch):
    use_gpu("cuda", 90, emulated=True, reverse=True)
    backend, rng = Choice("cuda", 0).open_gpu(), np.random.default_rng(0)
    assert SamplingTrial().run(backend, rng) is None
    monkeypatch.setattr(Event, "synchronize", lambda _: None)
    assert SamplingTrial().run(backend, rng)
