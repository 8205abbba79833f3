"""Layers that keep only their window: what resumes, what it costs, and that no bit changes."""

import random
import re

import numpy as np
import pytest

import quantkit
from quantkit.runtime.cache.manager import CacheManager
from quantkit.runtime.cache.step import PAGE
from tests.placement.common import MIB, plan
from tests.runtime.chats import SYSTEM, THINKING, after_last_question, question
from tests.runtime.common import Recital, finish, some_tokens
from tests.runtime.hashing import Hasher, batch_with, engine_with, truth, windows_for
from tests.tiny_models import CASES

WINDOW = 128


def write_gemma(path, window=WINDOW, **keys):
    keys = {"context_length": 32768, "attention.sliding_window": window, **keys}
    return CASES["gemma3"].but(keys).write(path, metadata={"tokenizer.chat_template": THINKING})


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_gemma(tmp_path_factory.mktemp("gemma") / "m.gguf")


def answer(engine, prompt, reply=(), marks=()):
    """Gives how many tokens were reused."""
    reused = engine.begin(tokens := list(prompt), marks)
    assert engine.next_logits(tokens, growing=True)[0] == truth(tokens)
    tokens += reply
    assert engine.next_logits(tokens, growing=True)[0] == truth(tokens)
    return reused


def test_every_way_of_going_on_resumes_after_a_long_reply(gemma):
    engine, model = engine_with(gemma, 16384)
    prompt, reply, marks = some_tokens(2000), some_tokens(1000, 1), [700, 1500, 1990]
    assert len(reply) > model.windows.page_count * PAGE
    assert answer(engine, prompt, reply, marks) == 0
    assert answer(engine, prompt, reply[::-1], marks) == len(prompt) - 1  # regenerated
    assert answer(engine, [*prompt, *reply, 1], marks=marks) == 3000  # the first reply, continued
    for mark in marks:  # another chat, an edited question, and a history without the reasoning
        assert answer(engine, prompt[:mark] + some_tokens(800, mark), marks=marks[:1]) == mark


def test_windows_are_copied_only_when_their_room_is_needed(gemma):
    engine, model = engine_with(gemma)
    answer(engine, tokens := some_tokens(500), marks=[100, 300])
    assert (model.saved, answer(engine, [*tokens[:201], 1, 2])) == (0, 201)
    engine.clear()
    answer(engine, some_tokens(1500), marks=[300])
    assert model.saved == 3


@pytest.mark.parametrize(
    ("settings", "reused"), [({"ctx_checkpoints": 0}, 0), ({"cache_ram": 0}, 0), ({"swa_full": True}, 300)]
)
def test_the_options_that_take_no_snapshots(gemma, settings, reused):
    engine, model = engine_with(gemma, **settings)
    answer(engine, tokens := some_tokens(1500), marks=[300])
    assert answer(engine, [*tokens, 1]) == 1500
    assert (answer(engine, [*tokens[:300], 1, 2]), model.saved) == (reused, 0)


def test_a_rejected_draft_costs_nothing_more(gemma):
    (engine, model), tokens = engine_with(gemma), some_tokens(700)
    engine.next_logits(tokens, growing=True)
    tokens.append(5)
    for _ in range(30):
        assert engine.logits_through(tokens, [1, 2, 3, 4], growing=True)[2, 0] == truth([*tokens, 1, 2])
        tokens += [1, 2, 9]
    assert model.computed == 700 + 30 * 5


def test_random_edits_drafts_and_interrupts(gemma):
    rng, texts, (engine, model) = random.Random(0), [[]], engine_with(gemma, 1536, ctx_checkpoints=2)
    for seed in range(80):
        tokens = rng.choice(texts[-4:])[: rng.choice([rng.randrange(1100), 1100])]
        texts.append(tokens := tokens + some_tokens(rng.randint(1, 300), seed))
        engine.begin(tokens, [rng.randrange(len(tokens))])
        for _ in range(rng.randrange(5)):
            draft = some_tokens(rng.choice([0, 15]), seed)
            if rng.random() < 0.1:
                model.failure = KeyboardInterrupt
                with pytest.raises(KeyboardInterrupt):
                    engine.logits_through(tokens, draft, growing=True)
            assert engine.logits_through(tokens, draft, growing=True)[-1, 0] == truth(tokens + draft)
            tokens += [*draft[: rng.randint(0, len(draft))], 7]
    assert model.saved


def test_a_step_is_cut_to_the_pages_at_hand_but_never_within_an_image():
    model = Hasher(32, 0, windows := windows_for(1, 0))
    cache, tokens = CacheManager(model, 32, 0, windows), [*range(300), *[-(1 << 62)] * 100, *range(200)]
    cache.begin("one", "", tokens, len(tokens), 0)
    logits = cache.run({"one": tokens}, [599, 5, 350])
    assert logits[:, 0].tolist() == [truth(tokens[:stop]) for stop in (600, 6, 351)]
    assert [len(step) for step in model.steps] == [300, 148, 152]


@pytest.mark.parametrize("state_slots", [0, 12])
def test_a_server_shares_a_marked_prefix_within_a_tenant_and_by_whole_pages(state_slots):
    (batch, _), system = batch_with(state_slots, 4096, windows_for(4, 6)), some_tokens(300)
    jobs = [
        Recital(system + some_tokens(1000, seed), 1295, marks=[300], tenant=tenant)
        for seed, tenant in enumerate("aab", 1)
    ]
    for job in jobs:
        finish(batch, job)
    assert [job.reused for job in jobs] == [0, 256, 0]


def test_a_chat_has_the_bits_of_a_whole_cache(gemma):
    windowed, whole = (quantkit.load(gemma, "cpu", context=2048, swa_full=full) for full in (False, True))
    assert windowed._engine.caches.windows(32).page_count == 10
    messages = [SYSTEM, question(0), {"role": "assistant", "content": "let me see " * 90}]
    tokens = windowed._template.encode(messages)
    assert len(tokens) > 12 * PAGE
    np.testing.assert_array_equal(windowed.logits(tokens), whole.logits(tokens))
    windowed._engine.clear()
    "".join(windowed.chat(messages, max_tokens=1))
    later = windowed._template.encode([*messages[:2], {"role": "assistant", "content": "so"}, question(1)])
    assert windowed._engine.begin(later) >= after_last_question(windowed._template, messages)
    np.testing.assert_array_equal(windowed._engine.next_logits(later), whole.logits(later)[-1])


@pytest.mark.parametrize(("window", "sequences"), [(512, 1), (1024, 1), (1024, 4)])
def test_gemmas_cache_is_no_larger_than_llama_cpps(tmp_path, llama_cpp, window, sequences):
    path = write_gemma(tmp_path / "m.gguf", window, block_count=6, **{"attention.sliding_window_pattern": 6})
    log = llama_cpp.context_log(path, n_ctx=32768, n_seq_max=sequences, kv_unified=True, swa_full=False)
    theirs = [float(size) for size in re.findall(r"KV buffer size = +([\d.]+) MiB", log)]
    assert len(theirs) == 2
    report = plan(path, "-c", 32768, "-np", sequences, "--ram", "8GiB")
    print(report["kv_cache_bytes"] / MIB, theirs)
    assert report["kv_cache_bytes"] <= sum(theirs) * MIB
    assert report["window_cells"] >= window * sequences
