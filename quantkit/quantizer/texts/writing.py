"""One chunk as a model writes it: documents one after another, or a conversation of several turns.

A chunk depends only on its number, not on which others are written beside it.
"""

from collections import Counter
from contextlib import suppress
from itertools import chain

import numpy as np

from quantkit.errors import TemplateError
from quantkit.format import GGUFFile
from quantkit.quantizer.texts.conversations import Conversation, Conversations
from quantkit.quantizer.texts.prompts import Chat, Prompt, passage_length, prompts_for, texts_of
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.generate.batch import Job
from quantkit.runtime.generate.sampler import Sampler
from quantkit.runtime.generate.sampling import Sampling
from quantkit.text.tokenizer import Tokenizer
from quantkit.text.vocabulary import HIDDEN_TYPES, TokenType

_SEED = 20_250_612
_MIN_P = 0.002
"""At temperature 1, this keeps the rare words where many fit, and drops the slips where one does."""
_LEAST_DOCUMENT = 192
"""Outside its template, a chat model would stop after a sentence."""
_LOOP_TOKENS, _LOOP_TIMES = 16, 3
_STARTS_EVERY = 3
"""The other chunks lose their first tokens, as those do that are cut from a long text."""
_SKIPPED = 32
_MOST_BOILERPLATE = 0.25
"""Of a chunk. Some default system prompts would fill one."""


class Author:
    """What the chunks of one model share."""

    def __init__(
        self, file: GGUFFile, tokenizer: Tokenizer, size: int, trained_context: int, held_out: bool
    ) -> None:
        self.tokenizer = tokenizer
        self.conversations = Conversations(file, tokenizer)
        self.size, self.held_out = size, held_out
        self.most_skipped = max(trained_context - size, 0)
        types, self.suppressed = np.array(tokenizer.vocabulary.types), Sampling.of_file(file).suppressed
        self.stops = np.isin(np.arange(len(types)), list(tokenizer.stop_ids))
        self.unused = (types == TokenType.UNUSED) & ~self.stops
        self.controls = np.isin(types, list(HIDDEN_TYPES)) & ~self.stops

    def opening(self, prompt: Prompt, thinks: bool) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer.around[0] + self.tokenizer.encode(prompt, add_bos=False)
        with suppress(TemplateError):  # it may ask more of the assistant's turns than ours have
            return self.conversations.encode(prompt.opening, reply=True, thinks=thinks)
        alone = Conversation([{"role": "user", "content": prompt.turns[0]}])
        return self.conversations.encode(alone, reply=True, thinks=thinks)


class Writing(Job):
    def __init__(self, author: Author, number: int) -> None:
        self._author, self.number, self._passage = author, number, passage_length(number)
        seed = _SEED + 2 * number + author.held_out
        sampling = Sampling(1.0, top_k=0, top_p=1.0, min_p=_MIN_P, seed=seed, suppressed=author.suppressed)
        self._sampler = Sampler(sampling)
        self._thinks = self._passage is None  # a thought would be cut off, and no reply ever reached
        prompts = prompts_for(number, author.held_out)
        first = next(prompts)
        self._is_chat, tokens = isinstance(first, Chat), author.opening(first, self._thinks)
        boilerplate = author.conversations.boilerplate(tokens) if self._is_chat else 0
        super().__init__(tokens, len(tokens) - 1)
        self._later = chain(texts_of(first)[1:], chain.from_iterable(map(texts_of, prompts)))
        reach = max(_SKIPPED, (len(tokens) - boilerplate) // 2)
        skipped = boilerplate + int(np.random.default_rng([seed, 0]).integers(1, reach))
        is_whole = number % _STARTS_EVERY == 0 and boilerplate <= author.size * _MOST_BOILERPLATE
        self._skipped = 0 if is_whole else min(skipped, author.most_skipped)
        self.length = self._skipped + author.size
        self._start_passage()
        self.is_over = len(tokens) >= self.length

    @property
    def chunk(self) -> list[int]:
        return self.tokens[self._skipped : self.length]

    def _next_prompt(self) -> list[int]:
        """It has no BOS or system prompt: in use, a model sees those only at the start."""
        if self._is_chat:
            return self._author.conversations.next_turn(next(self._later), self._thinks)
        return self._author.tokenizer.encode(f"\n\n{next(self._later)}", add_bos=False)

    def _start_passage(self) -> None:
        self._start = len(self.tokens)
        self._seen: Counter[tuple[int, ...]] = Counter()

    def take(self, logits: Floats) -> None:
        author, written = self._author, len(self.tokens) - self._start
        barred = author.unused if self._is_chat else author.unused | author.controls
        if written < (1 if self._is_chat else _LEAST_DOCUMENT):
            barred = barred | author.stops
        scores = logits[: len(barred)].copy()
        scores[barred[: len(scores)]] = -np.inf
        token = self._sampler.choose(scores, self.tokens)
        if not author.stops[token]:
            self.tokens.append(token)
        if author.stops[token] or self._is_looping() or self._has_said_enough(token, written):
            self.tokens += self._next_prompt()
            del self.tokens[self.length :]
            self.wanted = len(self.tokens) - 2  # the batch adds one
            self._start_passage()
        self.is_over = len(self.tokens) >= self.length

    def _is_looping(self) -> bool:
        self._seen[latest := tuple(self.tokens[-_LOOP_TOKENS:])] += 1
        return self._seen[latest] >= _LOOP_TIMES

    def _has_said_enough(self, token: int, written: int) -> bool:
        if self._passage is None or written < self._passage:
            return False
        return written >= 2 * self._passage or b"\n" in self._author.tokenizer.token_bytes(token)

    def fail(self, error: Exception) -> None:
        raise error
