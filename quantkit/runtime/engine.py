"""A model that computes one sequence, reusing whatever prefix of it is cached."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from quantkit.errors import (
    DeviceMemoryError,
)
from quantkit.reference.shortlists import Request
from quantkit.runtime.ahead import check_candidates, has_room_ahead, shortlists_of
from quantkit.runtime.cache.handover import Candidates, CardLogits, Handover
from quantkit.runtime.cache.manager import CacheManager
from quantkit.runtime.cache.pages import common_length
from quantkit.runtime.cache.sequences import Running
from quantkit.runtime.cache.step import CPU_ROWS, GPU_ROWS, pages_for
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.instance import Instance
from quantkit.runtime.plan import Plan

_OWN = "own"  # the name of the engine's sequence, and of its tenant
_FEWER = 8


class Engine(Instance):
    _growing: list[int] | None = None
    _compared = 0
    """So many tokens of `_growing` are known to be those of the engine's sequence."""
    _most_logit_rows = GPU_ROWS
    _ahead: CardLogits | None = None
    """Those after the sequence's last token, if that step was queued before `_growing` had the token."""

    @cached_property
    def _cache(self) -> CacheManager:
        return self.new_cache(one_user=True)

    @cached_property
    def may_leave_page(self) -> bool:
        """Whether tokens that may be taken back can have a new page. Windows have few to spare."""
        return all(
            not (model and model.caches.windows(pages_for(model.context)))
            for model in (self, self.draft_model)
        )

    def for_generating(self) -> "Engine":
        """Itself, or for a decoder that pools in this process, a second engine that does not."""
        if self.pooling and self.pooling.is_optional and isinstance(self.loaded_plan(), Plan):
            projector = self.vision.projector if self.vision else self.why_no_images
            return Engine(self.file, replace(self._settings, pooling="none"), projector, self.draft_file)
        self.check_generates()
        return self

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()

    def begin(self, tokens: list[int], marks: Sequence[int] = ()) -> int:
        """Start on a growing list, and give how many of its tokens need no computing. See `CacheManager`."""
        with self._lock:
            self._growing = None
            return len(self._resume(tokens, marks, growing=True))

    def next_logits(self, tokens: list[int], *, growing: bool = False) -> Floats:
        """The logits that follow `tokens`. A `growing` list is only ever appended to, and compared once."""
        logits: Floats = self.logits_through(tokens, [], growing=growing)[0]
        return logits

    def logits_through(self, tokens: list[int], draft: list[int], *, growing: bool = False) -> Floats:
        """Like `next_logits`, with a further row for each token of a draft of what may follow."""
        with self._lock:
            return self._through(tokens, draft, None, growing=growing)

    def candidates_through(
        self,
        tokens: list[int],
        draft: list[int],
        request: Callable[[int, list[int]], Request | None],
        *,
        goes_on: bool,
    ) -> Sequence[Candidates] | Floats:
        """Like `logits_through` for a growing list, but a GPU gives shortlists.

        `request` takes the width of the logits, and the part of the draft before a row. `goes_on` says that
        the next call will likely have one more token and no draft, so that its step can be queued now.
        """
        with self._lock:
            handover = Handover(logits=None if draft else self._computed_ahead(tokens))
            logits = None if handover.logits else self._through(tokens, draft, handover, growing=True)
            if card := handover.logits:
                requests = [request(card.width, draft[:row]) for row in range(card.rows)]
                return self._candidates(card, requests, goes_on=goes_on)
        assert logits is not None
        return logits

    def _through(
        self, tokens: list[int], draft: list[int], handover: Handover | None, *, growing: bool
    ) -> Floats:
        cached = self._resume(tokens, growing=growing)
        while len(tokens) + len(draft) - len(cached) > self._plan.rows:
            stop = self.step_end(tokens, min(len(cached) + self._plan.rows, len(tokens) - 1))
            assert stop > len(cached), "the plan's steps must hold a whole image"
            self._advance(tokens[len(cached) : stop], 0)
        logits = self._advance(tokens[len(cached) :] + draft, 1 + len(draft), len(draft), handover)
        self._compared = len(tokens)
        return logits

    def _computed_ahead(self, tokens: list[int]) -> CardLogits | None:
        ahead, self._ahead, cache = self._ahead, None, self._cache
        if not ahead or tokens is not self._growing:
            return None
        cache.recover()
        if _OWN not in cache or cache.tokens(_OWN)[self._compared :] != tokens[self._compared :]:
            return None
        cache.rewind(_OWN, len(tokens))
        self._compared = len(tokens)
        return ahead

    def _candidates(
        self, card: CardLogits, requests: list[Request | None], *, goes_on: bool
    ) -> Sequence[Candidates] | Floats:
        cache, ahead = self._cache, None
        if all(requests):
            goes_on = goes_on and card.may_feed
            goes_on = goes_on and has_room_ahead(cache, [_OWN], may_leave_page=self.may_leave_page)
            shortlists, ahead = shortlists_of(card, requests, cache, [_OWN] * goes_on)
            rows: Sequence[Candidates] | Floats = [each for each in shortlists if each]
        else:
            rows = card.fetch(slice(0, card.rows))
        for row in rows:
            check_candidates(row, cache, _OWN, self.check_logits)
        self._ahead = ahead
        return rows

    def reserve(self, tokens: list[int], length: int) -> Running | None:
        """See `CacheManager.reserve`. None if another has used the engine since this growing list did."""
        with self._lock:
            self._cache.recover()
            return (
                self._cache.reserve(_OWN, length) if tokens is self._growing and _OWN in self._cache else None
            )

    def _resume(self, tokens: list[int], marks: Sequence[int] = (), *, growing: bool) -> list[int]:
        """Gives the sequence's computed tokens, which lack at least the last, for its logits."""
        cache, last, self._ahead = self._cache, len(tokens) - 1, None
        cache.recover()
        if tokens is self._growing and _OWN in cache:
            cached = cache.tokens(_OWN)
            kept = min(common_length(tokens, cached, self._compared), last)
            self.check(tokens, kept)
            if cache.rewind(_OWN, kept):
                self._compared = len(cached)
                return cached
        self.check(tokens)
        self._restart(tokens, len(tokens), last, marks)
        self._compared = len(cached := cache.tokens(_OWN))
        self._growing = tokens if growing else None
        return cached

    def _restart(self, tokens: list[int], prompt_length: int, most: int, marks: Sequence[int] = ()) -> None:
        self._growing = None
        if _OWN in self._cache:
            self._cache.end(_OWN)
        self._cache.begin(_OWN, _OWN, tokens, prompt_length, most, marks)

    def all_logits(self, tokens: list[int]) -> Floats:
        self.check(tokens)
        with self._lock:
            self._cache.clear()
            self._reach(tokens, 0)
            return self._new_logits(tokens, 0)

    def logits_in_pieces(self, tokens: list[int], first: int) -> Iterator[Floats]:
        """The logits of the rows from `first` on, from an empty cache. No other call may come in between."""
        self.check(tokens)
        with self._lock:
            self._cache.clear()
            self._reach(tokens, first)
        for start in range(first, len(tokens), CPU_ROWS):
            with self._lock:
                piece = self._new_logits(tokens[: start + CPU_ROWS], start)
            yield piece
            del piece  # before the next is made

    def _reach(self, tokens: list[int], length: int) -> None:
        self._restart(tokens, 0, length)
        for start in range(len(self._cache.tokens(_OWN)), length, self._plan.rows):
            self._advance(tokens[start : min(start + self._plan.rows, length)], 0)

    def _new_logits(self, tokens: list[int], start: int) -> Floats:
        """Those of the rows from `start` on, up to which the sequence has been computed."""
        logits, first = np.empty((len(tokens) - start, self.architecture.vocabulary), np.float32), start
        while first < len(tokens):
            rows = min(len(tokens) - first, self._plan.rows, self._most_logit_rows)
            try:
                logits[first - start :][:rows] = self._advance(tokens[first : first + rows], rows)
                first += rows
            except DeviceMemoryError:  # a GPU is filled with room for only a few rows of logits
                if rows < _FEWER:
                    raise
                self._most_logit_rows = rows // _FEWER
                self._reach(tokens, first)  # the failure ended the sequence
        return logits

    def _advance(
        self, part: list[int], wanted: int, drafted: int = 0, handover: Handover | None = None
    ) -> Floats:
        """Run the next step, for the logits of its last `wanted` rows."""
        if wanted:
            self.check_generates()
        rows = range(len(part) - wanted, len(part))
        logits = self._cache.run({_OWN: part}, rows, {_OWN: drafted}, handover)
        self.check_logits(logits)
        return logits
