"""Speculative decoding by prompt lookup."""

import numpy as np
import pytest

import quantkit
from quantkit.errors import ContextFullError
from quantkit.runtime.generate.drafting import Drafter
from quantkit.runtime.plan import Plan
from tests.runtime.common import some_tokens


@pytest.mark.parametrize(
    ("tokens", "most", "room", "draft"),
    [
        ([], 15, 99, []),
        ([1], 15, 99, []),
        ([1, 2, 3, 4], 15, 99, []),
        ([1, 2, 3, 4, 9, 2], 15, 99, []),
        ([1, 2, 3, 4, 9, 1, 2], 15, 99, [3]),
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4], 15, 99, [5, 6, 7]),
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4], 2, 99, [5, 6]),
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4], 15, 1, [5]),
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4], 0, 99, []),
        ([1, 2, 3, 7, 7, 0, 2, 3, 8, 8, 1, 2, 3], 15, 99, [7, 7]),  # the longer match, not the later
        ([1, 2] * 4, 15, 99, [1, 2, 1, 2, 1]),
        ([5] * 99, 64, 99, [5] * 15),
    ],
)
def test_drafts(tokens, most, room, draft):
    assert Drafter(tokens, most).draft(room) == draft
    growing = []
    drafter = Drafter(growing, most)
    for token in tokens:
        drafter.draft(room)
        growing.append(token)
    assert drafter.draft(room) == draft


@pytest.fixture
def rows(monkeypatch):
    """Of each step."""
    seen, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda plan, step: seen.append(len(step.tokens)) or run(plan, step))
    return seen


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"temperature": 1, "seed": 3, "repeat_penalty": 1.3}]
)
def test_right_and_wrong_guesses_leave_the_reply_unchanged(mixed, monkeypatch, rows, sampling):
    model = quantkit.load(mixed)
    plain = model.complete("the rain", max_tokens=90, **sampling)
    want, truth = "".join(plain), plain._generation._tokens

    def mostly_right(drafter, room):
        first = len(drafter._tokens)
        return [token + (place % 11 == 0) for place, token in enumerate(truth)][first:][: min(room, 15)]

    monkeypatch.setattr(Drafter, "draft", mostly_right)
    rows.clear()
    drafted = model.complete("the rain", max_tokens=90, draft_max=15, **sampling)
    assert "".join(drafted) == want
    assert drafted._generation._tokens == truth
    assert len(rows) <= len(truth) // 11 + 2
    assert "drafted tokens were right" in drafted.statistics()


def test_drafts_stay_within_the_context_and_the_step(tiny, rows):
    """With no rivals left, the reply repeats itself."""
    model, texts = quantkit.load(tiny, context=150), []
    for draft_max in (0, 64):
        reply, pieces = model.complete("the", temperature=0, repeat_penalty=0.001, draft_max=draft_max), []
        rows.clear()
        with pytest.raises(ContextFullError):
            pieces.extend(reply)
        texts.append("".join(pieces))
    assert texts[0] == texts[1]
    assert max(rows) == 16


@pytest.mark.parametrize("length", [1, 245, 250, 256, 257, 506])
def test_a_draft_after_a_long_prompt_shares_its_last_step(mixed, length):
    model, tokens = quantkit.load(mixed), some_tokens(length + 11)
    want = model.logits(tokens)[length - 1 :]
    model._engine.clear()
    np.testing.assert_array_equal(model._engine.logits_through(tokens[:length], tokens[length:]), want)


@pytest.mark.parametrize("bad", [-1, 1.5, "4", None])
def test_a_bad_draft_max_is_refused(tiny, bad):
    with pytest.raises(quantkit.Error, match="draft-max"):
        quantkit.load(tiny).complete("the", draft_max=bad)
