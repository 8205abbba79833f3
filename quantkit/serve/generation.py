"""One reply as a job of the batch: chooses its tokens, and turns them into pieces of text."""

import time
from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from quantkit.runtime.devices.device import Floats
from quantkit.runtime.generate.batch import Job
from quantkit.runtime.generate.sampler import Sampler
from quantkit.runtime.generate.sampling import Sampling
from quantkit.serve.constraint import Constraint
from quantkit.serve.parsing import ReplyParser
from quantkit.serve.stops import Stops
from quantkit.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Rules:
    sampling: Sampling
    max_tokens: int
    """No more than the context has room for."""
    stop: Sequence[str] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    alternatives: int | None = None
    """How many of the likeliest tokens to report beside each; None for no log-probabilities at all."""
    echo: bool = False
    tenant: Hashable = None
    """See `Job`."""
    continuing: bool = False


class Score(NamedTuple):
    token: int
    offset: int
    """Where its text starts."""
    logprob: float | None
    """None for the first of a prompt."""
    likeliest: Sequence[tuple[int, float]] = ()


class Piece(NamedTuple):
    text: str = ""
    scores: Sequence[Score] = ()
    finish: str | None = None
    error: Exception | None = None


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
        """`parser` is for `Stops`."""
        self._scores_prompt = rules.echo and rules.alternatives is not None
        wanted = 0 if self._scores_prompt else len(prompt) - 1
        super().__init__(list(prompt), wanted, tenant=rules.tenant, marks=marks)
        self.pieces: deque[Piece] = deque()
        """For another thread to take. The last has `finish` or `error`."""
        self.chosen = 0
        self.started_at = self.first_at = self.last_at = 0.0
        self._tokenizer, self._rules, self._constraint = tokenizer, rules, constraint
        self._sampler, self._uses = Sampler(rules.sampling), Counter[int]()
        self._biased = np.fromiter(rules.logit_bias, np.intp)
        self._biases = np.fromiter(rules.logit_bias.values(), np.float32)
        shown = constraint.shown if constraint else ()
        self._decoder = tokenizer.stream_decoder(rules.continuing and not rules.echo, shown)
        self._released, self._stops = 0, Stops(rules.stop, parser)
        self._held_scores: deque[Score] = deque()

    def start(self, reused: int) -> None:
        super().start(reused)
        self.started_at = time.perf_counter()
        if self._rules.echo:
            self._echo(self.tokens[:1] if self._scores_prompt else self.tokens, None)

    def take(self, logits: Floats) -> None:
        logits = logits[: self._tokenizer.vocab_size]  # the head may have rows of padding
        if self.wanted + 1 < len(self.tokens):
            self._echo([self.tokens[self.wanted + 1]], logits)
            return
        self.last_at = time.perf_counter()
        self.first_at = self.first_at or self.last_at
        if not self._rules.max_tokens:
            self._release("", "length")
            return
        token = self._sampler.choose(self._adjusted(logits), self.tokens)
        self.chosen += 1
        if token in self._tokenizer.stop_ids:
            self._write("", "stop")
        else:
            self._add(token, logits)

    def fail(self, error: Exception) -> None:
        self.is_over = True
        self.pieces.append(Piece(error=error))

    def _echo(self, tokens: list[int], logits: Floats | None) -> None:
        if self._scores_prompt:
            self._held_scores.append(self._score(tokens[0], logits))
        self._release("".join(map(self._decoder.push, tokens)))

    def _adjusted(self, logits: Floats) -> Floats:
        rules = self._rules
        if self._uses or rules.logit_bias:
            logits = logits.copy()
            logits[self._biased] += self._biases
            uses = np.fromiter(self._uses.values(), np.float32)
            logits[list(self._uses)] -= rules.presence_penalty + rules.frequency_penalty * uses
        return self._constraint.masked(logits) if self._constraint else logits

    def _add(self, token: int, logits: Floats) -> None:
        rules = self._rules
        self.tokens.append(token)
        if rules.presence_penalty or rules.frequency_penalty:
            self._uses[token] += 1
        if rules.alternatives is not None:
            self._held_scores.append(self._score(token, logits))
        is_complete = self._constraint is not None and self._constraint.accept(token)
        finish = "stop" if is_complete else "length" if self.chosen == rules.max_tokens else None
        self._write(self._decoder.push(token), finish)

    def _write(self, text: str, finish: str | None) -> None:
        text, has_stopped = self._stops.push(text, is_last=bool(finish))
        self._release(text, "stop" if has_stopped else finish, whole=not has_stopped)

    def _score(self, token: int, logits: Floats | None) -> Score:
        """By the model's own distribution, before any sampling rule."""
        offset = self._released + len(self._stops.held)
        if logits is None:
            return Score(token, offset, None)
        gaps = logits - logits.max()
        logprobs, count = gaps - np.log(np.exp(gaps).sum(dtype=np.float64)), self._rules.alternatives
        best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
        likeliest = sorted(((other, float(logprobs[other])) for other in best), key=lambda pair: -pair[1])
        return Score(token, offset, float(logprobs[token]), likeliest)

    def _release(self, text: str, finish: str | None = None, *, whole: bool = True) -> None:
        """A token's score goes with the start of its text, so those of a stop string are never sent."""
        self._released += len(text)
        scores, everything = [], finish and whole
        while self._held_scores and (everything or self._held_scores[0].offset < self._released):
            scores.append(self._held_scores.popleft())
        if text or finish:
            self.pieces.append(Piece(text, scores, finish))
        if finish:
            self.is_over = True
