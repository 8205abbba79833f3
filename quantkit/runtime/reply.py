"""One streamed reply."""

import time
from collections.abc import Iterator

from quantkit.errors import ArgumentError, ContextFullError
from quantkit.runtime.checks import check_number
from quantkit.runtime.engine import Engine
from quantkit.runtime.sampling import Sampler, Sampling
from quantkit.text.tokenizer import Tokenizer


class Reply:
    """Iterate for the text, in pieces of whole characters. Nothing is computed before that."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        prompt: list[int],
        max_tokens: int | None,
        sampling: Sampling,
        *,
        continuing: bool,
    ) -> None:
        if max_tokens is not None:
            check_number("The number of tokens to generate", max_tokens, 0, whole=True)
        if not prompt:
            raise ArgumentError("The prompt is empty, and this model has no start token. Give some text.")
        engine.check(prompt)
        self._engine, self._stop_ids, self._sampler = engine, tokenizer.stop_ids, Sampler(sampling)
        self._tokens = list(prompt)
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
        start, first, last = self._times[0], self._times[1], self._times[-1]
        fresh, chosen = self._prompt_length - self._reused, len(self._times) - 1
        prompt = f"prompt: {fresh:,} tokens, {fresh / (first - start):,.0f}/s"
        cached = f", {self._reused:,} more from the cache" if self._reused else ""
        speed = f", {(chosen - 1) / (last - first):,.1f}/s" if last > first else ""
        return f"{prompt}{cached}; reply: {chosen:,} tokens{speed}"

    def _generate(self, tokenizer: Tokenizer, max_tokens: int | None, continuing: bool) -> Iterator[str]:
        engine, tokens, decoder = self._engine, self._tokens, tokenizer.stream_decoder(continuing)
        engine.load()
        self._reused = engine.reusable(tokens)
        self._times.append(time.perf_counter())
        while len(tokens) - self._prompt_length != max_tokens:
            if len(tokens) > engine.context:
                raise ContextFullError(
                    f"The context of {engine.context:,} tokens is full, so the reply stops here. "
                    "Use a larger context (-c)."
                )
            # The head may have rows of padding, past the tokenizer's last token.
            logits = engine.next_logits(tokens, growing=True)[: tokenizer.vocab_size]
            token = self._sampler.choose(logits, tokens)
            self._times.append(time.perf_counter())
            if token in self._stop_ids:
                break
            tokens.append(token)
            if piece := decoder.push(token):
                yield piece
        if piece := decoder.flush():
            yield piece
