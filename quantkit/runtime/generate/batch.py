"""Continuous batching: each step takes a token of every reply under way, and fills up with prompts.

All jobs draw on one KV cache. When it runs out, the youngest gives up its pages and waits to be computed
again, so any job that fits the context alone is finished.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter

from quantkit.errors import Error
from quantkit.runtime.cache.pages import common_length
from quantkit.runtime.cache.step import PAGE, pages_for
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.drafting import Drafter
from quantkit.runtime.generate.sampling import Sampling
from quantkit.runtime.generate.stream import Stream

_MOST_LOGIT_ROWS = 8  # of one job in a step: each is as wide as the vocabulary


class Job(ABC):
    def __init__(
        self, tokens: list[int], wanted: int, *, tenant: Hashable = "", marks: Sequence[int] = ()
    ) -> None:
        self.tokens, self.prompt_length = tokens, len(tokens)
        self.wanted = wanted
        """The position whose logits it takes next."""
        self.tenant = tenant
        """Only jobs of one tenant share their pages and snapshots. With None it shares none."""
        self.marks = marks
        """See `CacheManager.begin`."""
        self.reused: int | None = None
        """How many tokens the cache had when its turn first came."""
        self.is_over = False
        """Any thread may set this, to cancel it."""
        self.sampling: Sampling | None = None
        """With it, tokens may be drafted for the job, up to `final_length`."""
        self.final_length = 0
        self.stream: Stream | None = None

    def start(self, reused: int) -> None:
        self.reused = reused

    @abstractmethod
    def take(self, logits: Floats) -> None:
        """If they are the last token's, it must add a token or set `is_over`."""

    @abstractmethod
    def fail(self, error: Exception) -> None: ...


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

    def __init__(self, engine: Engine, slots: int, rows: int | None = None) -> None:
        self._engine, self._slots, most_rows = engine, slots, engine.loaded_plan().rows
        self._rows = min(max(rows or most_rows, engine.vision.least_rows if engine.vision else 0), most_rows)
        self.cache = engine.new_cache()
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        """The oldest first."""
        self.counts = Counts()
        self.failure: Exception | None = None
        """Of the latest step."""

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

    def step(self) -> list[Job]:
        """Give the jobs that took part."""
        self._drop_ended()
        while self._lacking() > self.cache.available_pages:
            self.waiting.appendleft(job := self.running.pop())
            self.cache.end(job)
            self.counts.preempted += 1
        while self.waiting and self._has_room_for(self.waiting[0]):
            self._admit(self.waiting.popleft())
        if not (spans := self._spans()):
            return []
        # Beside a prompt, rows are not spare.
        may_draft = any(job.stream for job in spans) and all(
            span.stop == len(job.tokens) > job.prompt_length and self._is_replying(job)
            for job, span in spans.items()
        )
        may_draft = may_draft and not self._drafter.sits_out()
        try:
            drafts = self._drafts(spans) if may_draft else {}
            start = perf_counter()
            logits, self.failure = self._compute(spans, drafts), None
            if may_draft:
                rows = sum(map(len, spans.values())) + sum(map(len, drafts.values()))
                self._drafter.took(rows, perf_counter() - start)
        except (Error, MemoryError) as error:
            self.failure = error
            for job in spans:
                if job in self.cache:
                    self.cache.end(job)
                self.running.remove(job)
                job.fail(error)
            return list(spans)
        for job, rows_of_job in logits.items():
            self._hand_over_all(job, rows_of_job, drafts.get(job, []))
        self._drop_ended()
        return list(spans)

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
        has_pages = cache.available_pages - self._lacking() >= len(spans) and self._may_leave_page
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

    @cached_property
    def _may_leave_page(self) -> bool:
        """Windows have few pages to spare."""
        return all(
            not (model and model.caches.windows(pages_for(model.context)))
            for model in (self._engine, self._engine.draft_model)
        )

    def _compute(self, spans: dict[Job, range], drafts: dict[Job, list[int]]) -> dict[Job, Floats]:
        additions: dict[Hashable, list[int]] = {}
        wanted: list[int] = []
        places, rows = {}, 0
        for job, span in spans.items():
            additions[job] = tokens = job.tokens[span.start : span.stop] + drafts.get(job, [])
            own = range(rows + job.wanted - span.start, rows + len(tokens))
            places[job] = slice(len(wanted), len(wanted) + len(own))
            wanted += own
            rows += len(tokens)
        logits = self.cache.run(additions, wanted, {job: len(draft) for job, draft in drafts.items()})
        self.counts.steps += 1
        self.counts.computed += rows
        return {job: logits[place] for job, place in places.items()}

    def _hand_over_all(self, job: Job, logits: Floats, draft: list[int]) -> None:
        """A draft's rows count for as long as the job chooses its tokens."""
        length, right = len(job.tokens), 0
        for row in logits[: len(logits) - len(draft)]:
            self._hand_over(job, row)
        if not (draft and job.stream):
            return
        while right < len(draft) and job.tokens[length + right :] == [draft[right]]:
            self._hand_over(job, logits[right - len(draft)])
            right += 1
        self._drafter.accept(job.stream, right)
        self.counts.drafted += len(draft)
        self.counts.accepted += right
        if not self.cache.rewind(job, length + right):  # another took the slot for its state
            self.running.remove(job)
            self.cache.end(job)
            self.waiting.appendleft(job)

    def _hand_over(self, job: Job, logits: Floats) -> None:
        try:
            if not job.is_over:
                self._engine.check_logits(logits)
                job.take(logits)
                job.wanted += 1
        except Exception as error:  # one job's fault must not end the others
            job.fail(error)
