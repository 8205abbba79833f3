"""One reply as a job of the batch: chooses its tokens, and turns them into pieces."""

import time
from collections import Counter, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from quantkit.reference.shortlists import Request, Shortlist
from quantkit.runtime.cache.handover import Candidates
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.generate.job import Job
from quantkit.runtime.generate.requests import Change
from quantkit.runtime.generate.sampler import Sampler
from quantkit.runtime.generate.sampling import Sampling
from quantkit.serve.budget import Budget
from quantkit.serve.calls.parsing import ReplyParser
from quantkit.serve.constraint import Constraint
from quantkit.serve.parts import Part, Piece, Score, parts_of
from quantkit.serve.stops import LineLimits, Stops
from quantkit.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Rules:
    sampling: Sampling
    max_tokens: int
    """No more than the context has room for."""
    stop_ids: Collection[int]
    stop: Sequence[str] = ()
    indent: int = 0
    seconds: float = 0
    """See `LineLimits` for both."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    alternatives: int | None = None
    """How many of the likeliest tokens to report beside each; None for no log-probabilities at all."""
    echo: bool = False
    tenant: Hashable = None
    """See `Job`."""
    continuing: bool = False
    reasoning_budget: int = 0
    reasoning_end: Sequence[int] = ()
    """What closes reasoning that has spent its budget. Without it there is no limit."""


class Generation(Job):
    def __init__(
        self,
        prompt: list[int],
        tokenizer: Tokenizer,
        rules: Rules,
        constraint: Constraint | None = None,
        parser: ReplyParser | None = None,
        marks: Sequence[int] = (),
    ) -> None:
        """Without a `parser`, all that it writes is text."""
        self._scores_prompt = rules.echo and rules.alternatives is not None
        wanted = 0 if self._scores_prompt else len(prompt) - 1
        super().__init__(list(prompt), wanted, tenant=rules.tenant, marks=marks)
        self.sampling, self.final_length = rules.sampling, len(prompt) + rules.max_tokens
        self.pieces: deque[Piece] = deque()
        """For another thread to take. The last has `finish` or `error`."""
        self.chosen = self.reasoned = 0
        """The reply's tokens, and those up to the end of its reasoning."""
        self.ending: list[int] = []
        """The token that ended it, which is not among `tokens`."""
        self.started_at = self.first_at = self.last_at = 0.0
        self._tokenizer, self.rules, self._constraint, self._parser = tokenizer, rules, constraint, parser
        self._sampler, self._uses = Sampler(rules.sampling, tokenizer), Counter[int]()
        self._biased = np.fromiter(rules.logit_bias, np.intp)
        self._biases = np.fromiter(rules.logit_bias.values(), np.float32)
        self._marks = parser.marks if parser else {}
        named = {
            token: text
            for token, text in _named_in(rules.stop, tokenizer).items()
            if token not in self._marks
        }
        self._decoder = tokenizer.stream_decoder(rules.continuing and not rules.echo, named)
        self.stops = Stops(rules.stop, list(named.values()))
        self._lines = (
            LineLimits(rules.indent, rules.seconds) if rules.indent > 0 or rules.seconds > 0 else None
        )
        self._budget = (
            Budget(rules.reasoning_budget, rules.reasoning_end, parser, tokenizer)
            if parser and rules.reasoning_end
            else None
        )
        self._written, self._has_called = 0, False
        self._held_scores: deque[Score] = deque()

    def start(self, reused: int) -> None:
        super().start(reused)
        self.started_at = time.perf_counter()
        if self.rules.echo:
            self._echo(self.tokens[:1] if self._scores_prompt else self.tokens, None)

    def take(self, logits: Floats) -> None:
        logits = logits[: self._tokenizer.vocab_size]  # the head may have rows of padding
        if self.wanted + 1 < len(self.tokens):
            self._echo([self.tokens[self.wanted + 1]], logits)
        else:
            self._choose_from(self._adjusted(logits), logits)

    def request(self, width: int, draft: list[int]) -> Request | None:
        rules = self.rules
        if self._constraint or rules.alternatives is not None:
            return None
        changes: list[Change] = [("bias", self._biased, self._biases)] if rules.logit_bias else []
        if rules.presence_penalty or rules.frequency_penalty:
            changes.append(("loss", *self._losses(self._uses + Counter(draft) if draft else self._uses)))
        return self._sampler.request(min(width, self._tokenizer.vocab_size), self.tokens, draft, changes)

    def take_shortlist(self, shortlist: Shortlist) -> None:
        self._choose_from(shortlist, None)

    def _choose_from(self, adjusted: Candidates, logits: Floats | None) -> None:
        self.last_at = time.perf_counter()
        self.first_at = self.first_at or self.last_at
        if not self.rules.max_tokens:
            self._release([], "length")
            return
        token = self._choice(adjusted)
        self.chosen += 1
        if token in self.rules.stop_ids:
            self.ending = [token]
            self._write("", "stop")
        else:
            self._add(token, logits)

    def fail(self, error: Exception) -> None:
        self.is_over = True
        self.pieces.append(Piece(error=error))

    def _echo(self, tokens: list[int], logits: Floats | None) -> None:
        if self._scores_prompt:
            self._held_scores.append(self._score(tokens[0], logits))
        self._written += len(text := "".join(map(self._decoder.push, tokens)))
        self._release([Part("text", text)] if text else [])

    def _adjusted(self, logits: Floats) -> Floats:
        if self._uses or self.rules.logit_bias:
            logits = logits.copy()
            logits[self._biased] += self._biases
            used, losses = self._losses(self._uses)
            logits[used] -= losses
        return logits

    def _losses(self, uses: Counter[int]) -> tuple[NDArray[np.intp], Floats]:
        counts, rules = np.fromiter(uses.values(), np.float32), self.rules
        return np.fromiter(uses, np.intp), rules.presence_penalty + rules.frequency_penalty * counts

    def _choice(self, logits: Candidates) -> int:
        forced = self._budget.forced(self.tokens) if self._budget else None
        if forced is not None and (not self._constraint or self._constraint.allows(forced)):
            return forced
        if constraint := self._constraint:
            assert not isinstance(logits, Shortlist)
            if constraint.is_slow and constraint.allows(token := self._sampler.choose(logits, self.tokens)):
                return token
            logits = constraint.masked(logits)
        return self._sampler.choose(logits, self.tokens)

    def _add(self, token: int, logits: Floats | None) -> None:
        rules = self.rules
        self.tokens.append(token)
        if rules.presence_penalty or rules.frequency_penalty:
            self._uses[token] += 1
        if rules.alternatives is not None:
            self._held_scores.append(self._score(token, logits))
        is_complete = self._constraint is not None and self._constraint.accept(token)
        finish = "stop" if is_complete else "length" if self.chosen == rules.max_tokens else None
        text = self._marks.get(token) or self._decoder.push(token)
        if self._lines and (ending := self._lines.ending(text)) is not None:
            text, finish = ending, "length"
        self._write(text, finish)

    def _write(self, text: str, finish: str | None) -> None:
        self._written += len(text)
        if self._parser:
            parts = list(parts_of(self._parser.feed(text, is_last=bool(finish))))
        else:
            parts = [Part("text", text)] if text else []
        if self.rules.stop:
            parts = self.stops.passed(parts, is_last=bool(finish))
        for part in parts:
            self._has_called |= part.kind == "call"
            self.reasoned = self.chosen if part.kind == "reasoning" else self.reasoned
        finish = "stop" if self.stops.found else finish
        self._release(parts, "tool_calls" if finish == "stop" and self._has_called else finish)

    def _score(self, token: int, logits: Floats | None) -> Score:
        """By the model's own distribution, before any sampling rule."""
        if logits is None:
            return Score(token, self._written, None)
        gaps = logits - logits.max()
        logprobs = gaps - np.log(np.exp(gaps).sum(dtype=np.float64))
        count = min(self.rules.alternatives or 0, len(logits))
        best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
        likeliest = sorted(((other, float(logprobs[other])) for other in best), key=lambda pair: -pair[1])
        return Score(token, self._written, float(logprobs[token]), likeliest)

    def _release(self, parts: list[Part], finish: str | None = None) -> None:
        """A token's score goes with the start of its text, so those of a stop string are never sent."""
        scores, everything = [], finish and not self.stops.found
        sent = self._written - len(self.stops.unsent)
        while self._held_scores and (everything or self._held_scores[0].offset < sent):
            scores.append(self._held_scores.popleft())
        if parts or scores or finish:
            self.pieces.append(Piece(parts, scores, finish))
        if finish:
            self.is_over = True


def _named_in(stops: Sequence[str], tokenizer: Tokenizer) -> dict[int, str]:
    """The control tokens that stop strings spell, or begin to. Replies leave those out."""
    vocabulary = tokenizer.vocabulary
    return {
        vocabulary.ids[marker]: marker
        for stop in stops
        for marker in tokenizer.special.markers
        if (marker in stop or marker.startswith(stop)) and vocabulary.is_hidden(vocabulary.ids[marker])
    }
