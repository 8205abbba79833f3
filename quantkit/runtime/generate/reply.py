"""One streamed reply."""

from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

from quantkit.checks import check_number
from quantkit.errors import ArgumentError, ContextFullError
from quantkit.reference.shortlists import Request, Shortlist
from quantkit.runtime.cache.handover import Candidates
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.drafting import Drafter
from quantkit.runtime.generate.sampler import Sampler
from quantkit.runtime.generate.sampling import Sampling
from quantkit.runtime.generate.stream import Stream
from quantkit.runtime.generate.turns import Turns
from quantkit.text.tokenizer import Tokenizer


def work_line(
    prompt: int, reused: int, chosen: int, times: tuple[float, float, float], stream: Stream | None
) -> str:
    """`times` are when the prompt was begun, and when the first and the last token were chosen."""
    (start, first, last), fresh = times, prompt - reused
    reading = f"prompt: {fresh:,} tokens, {fresh / (first - start):,.0f}/s"
    cached = f", {reused:,} more from the cache" if reused else ""
    speed = f", {(chosen - 1) / (last - first):,.1f}/s" if last > first else ""
    drafts = ""
    if stream and stream.drafted:
        drafts = f"; {stream.accepted:,} of {stream.drafted:,} drafted tokens were right"
    return f"{reading}{cached}; reply: {chosen:,} tokens{speed}{drafts}"


class Reply:
    """Iterate for the text, in pieces of whole characters. Nothing is computed before that."""

    def __init__(self, generation: "Generation", turns: Turns) -> None:
        # Nothing refers back to this object, so dropping it ends its turn at once.
        self._generation, self._pieces = generation, turns.stream(generation)

    def statistics(self) -> str:
        return self._generation.statistics()

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        return next(self._pieces)


class Generation:
    """A reply's pieces, computed as they are asked for, whoever else uses the engine."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        prompt: list[int],
        max_tokens: int | None,
        sampling: Sampling,
        *,
        continuing: bool,
        drafter: Callable[[], Drafter],
        draft_max: int | None = None,
        marks: Sequence[int] = (),
    ) -> None:
        """`drafter` is called once the engine is loaded."""
        if draft_max is not None:
            check_number("draft-max", draft_max, 0, whole=True)
        if max_tokens is not None:
            check_number("The number of tokens to generate", max_tokens, 0, whole=True)
        if not prompt:
            raise ArgumentError("The prompt is empty, and this model has no start token. Give some text.")
        engine.check(prompt)
        self._engine, self._stop_ids, self._sampler = engine, tokenizer.stop_ids, Sampler(sampling, tokenizer)
        self._tokens, self._marks = list(prompt), marks
        self._width = tokenizer.vocab_size  # the head may have rows of padding past it
        self._drafter, self._sampling, self._draft_max = drafter, sampling, draft_max
        self._stream: Stream | None = None
        self._pieces = self._generate(tokenizer, max_tokens, continuing)
        self._prompt_length = len(prompt)
        self._reused = 0
        self._times: list[float] = []  # when the prompt was begun, then when each token was chosen

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def statistics(self) -> str:
        """A line for people to read, on the work so far."""
        if len(self._times) < 2:
            return ""
        times = self._times[0], self._times[1], self._times[-1]
        return work_line(self._prompt_length, self._reused, len(self._times) - 1, times, self._stream)

    def _generate(self, tokenizer: Tokenizer, max_tokens: int | None, continuing: bool) -> Iterator[str]:
        engine, tokens, decoder = self._engine, self._tokens, tokenizer.stream_decoder(continuing)
        engine.load()
        self._times.append(perf_counter())
        self._reused = engine.begin(tokens, self._marks)
        upcoming = self._logits(None if max_tokens is None else self._prompt_length + max_tokens)
        while len(tokens) - self._prompt_length != max_tokens:
            row = next(upcoming)
            token = self._sampler.choose(row if isinstance(row, Shortlist) else row[: self._width], tokens)
            self._times.append(perf_counter())
            if token in self._stop_ids:
                break
            tokens.append(token)
            if piece := decoder.push(token):
                yield piece
        if piece := decoder.flush():
            yield piece

    def _request(self, width: int, draft: list[int]) -> Request | None:
        return self._sampler.request(min(width, self._width), self._tokens, draft)

    def _logits(self, final_length: int | None) -> Iterator[Candidates]:
        """Those that follow the tokens so far. Sampling never sees a draft, so it cannot change the reply."""
        engine, tokens = self._engine, self._tokens
        last = engine.context if final_length is None else min(engine.context, final_length - 1)
        yield engine.candidates_through(tokens, [], self._request, goes_on=False)[0]
        drafter, rows = self._drafter(), 1
        stream = self._stream = drafter.stream(tokens, self._sampling, most=self._draft_max)
        while len(tokens) <= engine.context:
            if not stream or drafter.sits_out():
                goes_on = len(tokens) < last and (not stream or drafter.will_sit_out)
                yield engine.candidates_through(tokens, [], self._request, goes_on=goes_on)[0]
                continue
            if drafter.needs_pages:
                stream.sequence = engine.reserve(tokens, min(len(tokens) + stream.most, last))
            draft = drafter.drafts({stream: last - len(tokens)}, 1, rows).get(stream, [])
            start, goes_on = perf_counter(), len(tokens) < last and drafter.will_sit_out
            first, *further = engine.candidates_through(tokens, draft, self._request, goes_on=goes_on)
            drafter.took(rows + len(draft), perf_counter() - start)
            rows = 1
            yield first
            for right, (guess, logits) in enumerate(zip(draft, further, strict=True)):
                if guess != tokens[-1]:
                    rows += right if engine.state_slots else 0  # state goes back to before the draft
                    break
                drafter.accept(stream, 1)
                yield logits
        raise ContextFullError(
            f"The context of {engine.context:,} tokens is full, so the reply stops here. "
            "Use a larger context (-c)."
        )
