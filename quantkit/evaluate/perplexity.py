"""Perplexity by llama.cpp's method, and how far a model's predictions lie from a base model's.

Each chunk runs from an empty cache, and only the predictions made in its second half are scored.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError, NumericError
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.engine import Engine
from quantkit.text.tokenizer import Tokenizer
from quantkit.text.vocabulary import TokenType

_LOG = logging.getLogger("quantkit")
_SMALLEST_CHUNK = 5  # it scores two tokens, the fewest that have a standard error
_LARGEST_LOSS = 700  # beyond it, perplexity overflows a float


@dataclass(frozen=True)
class Score:
    """Each `_error` is a standard error. What compares with a base is None without one."""

    chunks: int
    context: int
    tokens: int
    """Those scored."""
    perplexity: float
    perplexity_error: float
    base_perplexity: float | None = None
    base_perplexity_error: float | None = None
    kl_mean: float | None = None
    """KL(base || model), in nats."""
    kl_mean_error: float | None = None
    kl_p99: float | None = None
    top1_agreement: float | None = None
    """From 0 to 1."""
    top1_agreement_error: float | None = None


def check_vocabulary(engine: Engine, tokenizer: Tokenizer, base: Engine) -> None:
    """Converters spell the padding at the end of a vocabulary in several ways."""
    ours, theirs = tokenizer.vocabulary, Tokenizer(base.file).vocabulary
    fault = None
    if len(ours.tokens) != len(theirs.tokens):
        fault = f"it has {len(theirs.tokens):,} tokens, not {len(ours.tokens):,}"
    elif engine.architecture.vocabulary != base.architecture.vocabulary:
        fault = f"it gives {base.architecture.vocabulary:,} logits, not {engine.architecture.vocabulary:,}"
    else:
        for token, (own, other) in enumerate(zip(ours.tokens, theirs.tokens, strict=True)):
            if own != other and TokenType.UNUSED not in (ours.types[token], theirs.types[token]):
                fault = f"its token {token} is {other[:40]!r}, not {own[:40]!r}"
                break
    if fault:
        raise ArgumentError(
            f"{base.file.path} has another vocabulary than {engine.file.path}: {fault}. "
            "Compare only files that were made from one model."
        )


def score(
    engine: Engine,
    chunks: NDArray[np.int32],
    base: Engine | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Score:
    """Both models run side by side, so only a few numbers are kept for each token."""
    count, size = chunks.shape
    if size < _SMALLEST_CHUNK:
        raise ArgumentError(
            f"A chunk of {size} has too few tokens to score. Use -c {_SMALLEST_CHUNK} or more."
        )
    engines = [engine, base] if base else [engine]
    # The base loads at its first use, and so is placed in what the model leaves once it is at work.
    engine.load()
    _LOG.info("Scoring %s chunk(s) of %s tokens.", f"{count:,}", f"{size:,}")
    parts = []
    for done, chunk in enumerate(chunks):
        if progress:
            progress(done, count)
        parts.append(np.array(list(_measure(engines, chunk.tolist()))))
    losses, *compared = np.concatenate(parts).T
    own = count, size, len(losses), *_perplexity(engine, losses)
    if not base:
        return Score(*own)
    base_losses, divergences, agreements = compared
    return Score(
        *own,
        *_perplexity(base, base_losses),
        *mean_and_error(divergences),
        float(np.quantile(divergences, 0.99)),
        *mean_and_error(agreements),
    )


def _measure(engines: Sequence[Engine], chunk: list[int]) -> Iterator[tuple[float, ...]]:
    """For each scored token its loss; with a base, also the base's, the divergence and the agreement."""
    streams = [predictions(engine, chunk) for engine in engines]
    for token, own, *others in zip(chunk[len(chunk) // 2 + 1 :], *streams, strict=True):
        if others:
            base = others[0]
            yield own.loss(token), base.loss(token), base.divergence_of(own), base.top == own.top
        else:
            yield (own.loss(token),)


class Prediction:
    """One row of logits at a time, which stays in cache through the passes over it."""

    def __init__(self, logits: Floats) -> None:
        self.top = int(logits.argmax())
        self.shifted = logits - logits[self.top]
        self._odds = np.exp(self.shifted)
        self._total = float(self._odds.sum(dtype=np.float64))

    def loss(self, token: int) -> float:
        return math.log(self._total) - float(self.shifted[token])

    def divergence_of(self, other: "Prediction") -> float:
        gap = float((self._odds * (self.shifted - other.shifted)).sum(dtype=np.float64)) / self._total
        return max(0.0, gap + math.log(other._total / self._total))


def predictions(engine: Engine, chunk: list[int]) -> Iterator[Prediction]:
    """Those that are scored."""
    for piece in engine.logits_in_pieces(chunk[:-1], len(chunk) // 2):
        yield from map(Prediction, piece)
        del piece  # before the next is made


def mean_and_error(samples: NDArray[np.float64]) -> tuple[float, float]:
    return float(samples.mean()), float(samples.std(ddof=1)) / math.sqrt(len(samples))


def _perplexity(engine: Engine, losses: NDArray[np.float64]) -> tuple[float, float]:
    mean, error = mean_and_error(losses)
    if not mean < _LARGEST_LOSS:
        raise NumericError(
            f"{engine.file.path} loses {mean:.3g} nats a token, so its perplexity is beyond any number. "
            "Its weights are probably damaged: scan them with `quantkit inspect --check`."
        )
    return math.exp(mean), math.exp(mean) * error
