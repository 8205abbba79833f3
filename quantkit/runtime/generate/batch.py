"""Continuous batching: each step takes a token of every reply under way, and fills up with prompts.

All jobs draw on one KV cache. When it runs out, the youngest gives up its pages and waits to be computed
again, so any job that fits the context alone is finished.
"""

from collections import deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import TypeAlias

from quantkit.errors import Error
from quantkit.reference.shortlists import Request, Shortlist
from quantkit.runtime.ahead import check_candidates, has_room_ahead, shortlists_of
from quantkit.runtime.cache.handover import Candidates, CardLogits, Handover
from quantkit.runtime.cache.pages import common_length
from quantkit.runtime.cache.step import PAGE, pages_for
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.drafting import Drafter
from quantkit.runtime.generate.job import Job as Job

_MOST_LOGIT_ROWS = 8  # of one job in a step: each is as wide as the vocabulary

_Rows: TypeAlias = Sequence[Candidates] | Floats


@dataclass
class Counts:
    steps: int = 0
    computed: int = 0
    reused: int = 0
    preempted: int = 0
    drafted: int = 0
    accepted: int = 0


class Batch:
    """For one thread. It takes over the engine's cache."""

    def __init__(
        self, engine: Engine, slots: int, rows: int | None = None, *, one_user: bool = False
    ) -> None:
        self._engine, self._slots, most_rows = engine, slots, engine.loaded_plan().rows
        self._rows = min(max(rows or most_rows, engine.vision.least_rows if engine.vision else 0), most_rows)
        self.cache = engine.new_cache(one_user=one_user)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        """The oldest first."""
        self.counts = Counts()
        self.failure: Exception | None = None
        """Of the latest step."""
        self._ahead: CardLogits | None = None
        """Of a step that was queued before its tokens were read."""
        self._ahead_places: dict[Job, slice] = {}
        """Its rows, for the jobs that then chose those tokens."""

    @cached_property
    def _drafter(self) -> Drafter:
        return Drafter(self._engine, self._rows)

    @property
    def is_decoding(self) -> bool:
        """Whether the next step will be a short one."""
        may_admit = self.waiting and len(self.running) < self._slots
        return not may_admit and all(map(self._is_replying, self.running))

    def warm_up(self) -> None:
        """Touches the weights, and shows whether there is room for the logits of every slot."""
        rows = min(self._slots, self._rows)
        self.cache.begin(self, None, [], 0, 0)
        self.cache.run({self: [0] * rows}, range(rows))
        self.cache.end(self)

    def abandon(self) -> None:
        """Ends every job, even after Ctrl-C within a step. What they computed is kept where it can be."""
        self.cache.recover()
        for job in (*self.running, *self.waiting):
            if job in self.cache:
                self.cache.end(job)
        self.running, self.waiting, self._ahead = [], deque(), None

    def step(self) -> list[Job]:
        """Give the jobs that took part."""
        self._drop_ended()
        card, self._ahead = self._ahead, None
        places = (
            {job: place for job, place in self._ahead_places.items() if job in self.cache} if card else {}
        )
        spans = {} if places else self._scheduled()
        if not (jobs := list(places or spans)):
            return []
        # Beside a prompt, rows are not spare.
        may_draft = any(job.stream for job in jobs) and all(
            span.stop == len(job.tokens) > job.prompt_length and self._is_replying(job)
            for job, span in spans.items()
        )
        may_draft = may_draft and not self._drafter.sits_out() and not places
        try:
            drafts = self._drafts(spans) if may_draft else {}
            start = perf_counter()
            found = self._from_card(card, places, {}) if card and places else self._compute(spans, drafts)
            self.failure = None
            if may_draft:
                rows = sum(map(len, spans.values())) + sum(map(len, drafts.values()))
                self._drafter.took(rows, perf_counter() - start)
        except (Error, MemoryError) as error:
            self.failure, self._ahead = error, None
            for job in jobs:
                if job in self.cache:
                    self.cache.end(job)
                self.running.remove(job)
                job.fail(error)
            return jobs
        for job, rows_of_job in found.items():
            self._hand_over_all(job, rows_of_job, drafts.get(job, []))
        self._drop_ended()
        return jobs

    def _scheduled(self) -> dict[Job, range]:
        while self._lacking() > self.cache.available_pages:
            self._turn_out(self.running[-1])
            self.counts.preempted += 1
        while self.waiting and self._has_room_for(self.waiting[0]):
            self._admit(self.waiting[0])
            self.waiting.popleft()  # only now, so that `abandon` always finds the job
        return self._spans()

    def _turn_out(self, job: Job) -> None:
        self.running.remove(job)
        self.cache.end(job)
        self.waiting.appendleft(job)

    def _pending(self, job: Job) -> int:
        return len(job.tokens) - len(self.cache.tokens(job))

    def _is_replying(self, job: Job) -> bool:
        """With recurrent state, the right part of a draft that failed is still to be computed."""
        replays = job.stream.most if job.stream and len(job.tokens) > job.prompt_length else 0
        return self._pending(job) <= 1 + replays

    def _lacking(self) -> int:
        return sum(self.cache.lacking(job, len(job.tokens)) for job in self.running)

    def _drop_ended(self) -> None:
        for job in [job for job in self.running if job.is_over]:
            self.running.remove(job)
            self.cache.end(job)
        if any(job.is_over for job in self.waiting):
            self.waiting = deque(job for job in self.waiting if not job.is_over)

    def _has_room_for(self, job: Job) -> bool:
        if not self.running:
            return True
        if len(self.running) == self._slots or not self.cache.has_slot:
            return False
        match = self.cache.match(job.tenant, job.tokens, job.wanted)
        if self._awaits_prefix(job, match.length) or sum(map(self._pending, self.running)) >= self._rows:
            return False
        shared = sum(page.users > 0 for page in match.pages[: match.length // PAGE])
        # A page is left over, or the newcomer might be turned out again at once.
        return self._lacking() + pages_for(len(job.tokens)) - shared < self.cache.available_pages

    def _awaits_prefix(self, job: Job, cached: int) -> bool:
        """Whether a running job is about to compute more of its pages. That one then leaves a snapshot."""
        for other in self.running:
            if job.tenant is not None and other.tenant == job.tenant and not self._is_replying(other):
                stop = min(common_length(job.tokens, other.tokens), job.wanted) // PAGE * PAGE
                if stop > max(cached, len(self.cache.tokens(other))):
                    self.cache.mark(other, [stop])
                    return True
        return False

    def _admit(self, job: Job) -> None:
        reused = self.cache.begin(job, job.tenant, job.tokens, job.prompt_length, job.wanted, job.marks)
        self.running.append(job)
        if job.reused is None:
            self.counts.reused += reused
            job.start(reused)
            if job.sampling:
                job.stream = self._drafter.stream(job.tokens, job.sampling, job.tenant)

    def _spans(self) -> dict[Job, range]:
        """The positions that each job computes. Replies come before prompts."""
        spans, room = {}, self._rows
        for job in sorted(self.running, key=lambda job: not self._is_replying(job)):
            start = len(self.cache.tokens(job))
            stop = min(len(job.tokens), start + room, job.wanted + _MOST_LOGIT_ROWS)
            if span := range(start, self._engine.step_end(job.tokens, stop)):
                spans[job] = span
                room -= len(span)
        return spans

    def _drafts(self, spans: dict[Job, range]) -> dict[Job, list[int]]:
        """A draft never turns another job out: where pages may be short, it stays within its page."""
        cache, rows = self.cache, sum(map(len, spans.values()))
        has_pages = cache.available_pages - self._lacking() >= len(spans) and self._engine.may_leave_page
        streams = {job: job.stream for job in spans if job.stream}
        if cache.spare_slots is not None:
            streams = dict(list(streams.items())[: cache.spare_slots])
        rooms = {}
        for job, stream in streams.items():
            length = len(job.tokens)
            last = min(job.final_length - 1, self._engine.context)
            rooms[stream] = max((last if has_pages else min(last, pages_for(length) * PAGE)) - length, 0)
            if self._drafter.needs_pages:
                stream.sequence = cache.reserve(job, length + min(rooms[stream], stream.most))
        drafts = self._drafter.drafts(rooms, len(spans), rows)
        return {job: drafts[stream] for job, stream in streams.items() if stream in drafts}

    def _compute(self, spans: dict[Job, range], drafts: dict[Job, list[int]]) -> dict[Job, _Rows]:
        additions: dict[Hashable, list[int]] = {}
        wanted: list[int] = []
        places, rows = {}, 0
        for job, span in spans.items():
            additions[job] = tokens = job.tokens[span.start : span.stop] + drafts.get(job, [])
            own = range(rows + job.wanted - span.start, rows + len(tokens))
            places[job] = slice(len(wanted), len(wanted) + len(own))
            wanted += own
            rows += len(tokens)
        handover = Handover()
        logits = self.cache.run(additions, wanted, {job: len(own) for job, own in drafts.items()}, handover)
        self.counts.steps += 1
        self.counts.computed += rows
        if handover.logits:
            return self._from_card(handover.logits, places, drafts)
        return {job: logits[place] for job, place in places.items()}

    def _from_card(
        self, card: CardLogits, places: dict[Job, slice], drafts: dict[Job, list[int]]
    ) -> dict[Job, _Rows]:
        requests: list[Request | None] = [None] * card.rows
        found: dict[Job, _Rows] = {}
        for job, place in places.items():
            draft = drafts.get(job, [])
            own = [job.request(card.width, draft[:row]) for row in range(len(draft) + 1)]
            if len(own) == place.stop - place.start and job.wanted + 1 == len(job.tokens) and all(own):
                requests[place] = own
        if not any(requests):
            logits = card.fetch(slice(0, card.rows))
            return {job: logits[place] for job, place in places.items()}
        ahead = places if card.may_feed and self._goes_on(places) else {}
        shortlists, self._ahead = shortlists_of(card, requests, self.cache, ahead)
        if self._ahead:
            self._ahead_places = dict(places)
            self.counts.steps += 1
            self.counts.computed += len(places)
        for job, place in places.items():
            found[job] = [each for each in shortlists[place] if each]
            if not found[job] and place.stop > place.start:
                found[job] = card.fetch(place)
        return found

    def _goes_on(self, jobs: Collection[Job]) -> bool:
        """Whether the next step will likely have one token of each of these, and nothing else."""
        engine = self._engine
        return (
            len(jobs) == len(self.running)
            and self.is_decoding
            and all(len(job.tokens) < min(job.final_length - 1, engine.context) for job in jobs)
            and (not any(job.stream for job in jobs) or self._drafter.will_sit_out)
            and has_room_ahead(self.cache, jobs, may_leave_page=engine.may_leave_page)
        )

    def _hand_over_all(self, job: Job, logits: _Rows, draft: list[int]) -> None:
        """A draft's rows count for as long as the job chooses its tokens, as does a step that ran ahead."""
        length, right = len(job.tokens), 0
        for row in logits[: len(logits) - len(draft)]:
            self._hand_over(job, row)
        if self._ahead:
            if not (right := job.tokens[length:] == self.cache.tokens(job)[length:] and not job.is_over):
                del self._ahead_places[job]
        elif draft and job.stream:
            while right < len(draft) and job.tokens[length + right :] == [draft[right]]:
                self._hand_over(job, logits[right - len(draft)])
                right += 1
            self._drafter.accept(job.stream, right)
            self.counts.drafted += len(draft)
            self.counts.accepted += right
        else:
            return
        if not self.cache.rewind(job, length + right):  # another took the slot for its state
            self._turn_out(job)

    def _hand_over(self, job: Job, logits: Candidates) -> None:
        try:
            if not job.is_over:
                check_candidates(logits, self.cache, job, self._engine.check_logits)
                if isinstance(logits, Shortlist):
                    job.take_shortlist(logits)
                else:
                    job.take(logits)
                job.wanted += 1
        except Exception as error:  # one job's fault must not end the others
            job.fail(error)
