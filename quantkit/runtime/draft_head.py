"""Runs a model's draft head, whose KV cache lies in the model's own pages.

A cell of it depends only on the tokens up to there, so it is shared, copied and stored with its page. The
head may lag behind a sequence, and catches up when a draft is wanted or before others can see the page. The
state before a resumed prefix's end is not kept: zeros stand in, which can only worsen guesses.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from quantkit.graph import Ops
from quantkit.models.draft_head import HIDDEN, DraftHead
from quantkit.runtime.cache.handover import Handover
from quantkit.runtime.cache.sequences import Running
from quantkit.runtime.cache.step import PAGE, Span, pages_for, step_of
from quantkit.runtime.devices.device import Device, Floats
from quantkit.runtime.plan import Plan


@dataclass
class _Backlog:
    done: int
    """The head has the cells before this position."""
    first: int
    states: list[Floats]
    """The model's, before its last norm, from position `first` on."""
    own: Floats | None = None
    """The head's own, from its latest guess."""


class _Rows(NamedTuple):
    sequence: Running
    tokens: Sequence[int]
    start: int
    hidden: Floats


class HeadRunner:
    """A `Follower`. The model's plan must show it each step's final states."""

    def __init__(self, head: DraftHead, ops: Ops) -> None:
        self._head, self._ops = head, ops
        self._backlogs: WeakKeyDictionary[Running, _Backlog] = WeakKeyDictionary()
        self._final = self._own = np.empty((0, head.width), np.float32)

    def load(self, device: Device, elsewhere: dict[str, Device]) -> None:
        head = self._head
        ranges, taps = (
            [(device, range(head.layer_count, head.layer_count))],
            {f"{head.norm}.weight": self._keep},
        )
        self._plan = Plan(head, self._ops, ranges, elsewhere, taps=taps)  # type: ignore[arg-type]
        self._gain = device.weight(f"{head.model_norm}.weight").decoded().ravel()

    def see(self, states: Floats) -> None:
        self._final = states

    def _keep(self, states: Floats) -> None:
        self._own = states

    def follow(self, sequence: Running, first_row: int, count: int) -> None:
        start, backlog = len(sequence.tokens), self._backlogs.get(sequence)
        if not (backlog and backlog.first < start <= backlog.first + len(backlog.states)):
            nothing = np.zeros(self._head.width, np.float32)
            backlog = self._backlogs[sequence] = _Backlog(start, start - 1, [nothing])
        first = min(backlog.done, start) - 1
        kept = backlog.states[first - backlog.first : start - backlog.first]
        backlog.first, backlog.states = first, [*kept, *self._final[first_row : first_row + count].copy()]

    def catch_up(self, sequence: Running, tokens: Sequence[int], length: int, *, whole_pages: bool) -> None:
        if not (backlog := self._backlogs.get(sequence)):
            return
        if whole_pages and length // PAGE <= backlog.done // PAGE:
            return
        while backlog.done < length:
            stop = min(backlog.done + self._plan.rows, length)
            self._run([self._rows(sequence, tokens, stop)], guesses=False)
            backlog.done = stop

    def lag(self, sequence: Running, length: int) -> int | None:
        """The rows that a first guess after so many tokens takes; None if the model has yet to get there."""
        backlog = self._backlogs.get(sequence)
        is_ready = backlog and backlog.done < length <= backlog.first + len(backlog.states) + 1
        return length - backlog.done if backlog and is_ready else None

    def logits(
        self, drafts: Sequence[tuple[Running, list[int], list[int]]], handover: Handover | None = None
    ) -> Floats:
        """After each sequence's tokens and guesses. The guesses grow by one from call to call."""
        if sum(len(tokens) - self._backlogs[one].done for one, tokens, _ in drafts) > self._plan.rows:
            for sequence, tokens, _ in drafts:
                self.catch_up(sequence, tokens, len(tokens) - 1, whole_pages=False)
        parts = []
        for sequence, tokens, guesses in drafts:
            if guesses and (own := self._backlogs[sequence].own) is not None:
                parts.append(_Rows(sequence, guesses[-1:], len(tokens) + len(guesses) - 1, own[None]))
            else:
                parts.append(self._rows(sequence, tokens, len(tokens)))
        logits = self._run(parts, handover, guesses=True)
        for (sequence, tokens, _), own in zip(drafts, self._own, strict=True):
            self._backlogs[sequence].done, self._backlogs[sequence].own = len(tokens), own
        return logits

    def _rows(self, sequence: Running, tokens: Sequence[int], stop: int) -> _Rows:
        backlog = self._backlogs[sequence]
        states = np.stack(backlog.states[backlog.done - 1 - backlog.first : stop - 1 - backlog.first])
        hidden = states / np.sqrt(np.square(states).mean(1, keepdims=True) + self._head.epsilon) * self._gain
        ids = [max(token, 0) for token in tokens[backlog.done : stop]]  # an image has no embedding
        return _Rows(sequence, ids, backlog.done, hidden)

    def _run(self, parts: Sequence[_Rows], handover: Handover | None = None, *, guesses: bool) -> Floats:
        spans = [
            Span(tokens, start, sequence.table[: pages_for(start + len(tokens))], ())
            for sequence, tokens, start, _ in parts
        ]
        lasts = (np.cumsum([len(part.tokens) for part in parts]) - 1).tolist() if guesses else []
        hidden = np.concatenate([part.hidden for part in parts])
        return self._plan.run(replace(step_of(spans, lasts, handover), given={HIDDEN: hidden}))
