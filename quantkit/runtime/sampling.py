"""Chooses the next token, in llama.cpp's order: repeat penalty, top-k, top-p, min-p, temperature."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile
from quantkit.runtime.checks import check_number
from quantkit.runtime.device import Floats

_COLUMNS = 2048
OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n", "seed")
"""The fields of `Sampling` that a user can set."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8
    """0 always takes the likeliest token."""
    top_k: int = 40
    """0 sets no limit."""
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    """How many of the latest tokens the penalty covers; -1 for all."""
    seed: int | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Sampling":
        return cls().but(options)

    @classmethod
    def of_file(cls, file: GGUFFile) -> "Sampling":
        keys = {"temperature": "temp", "repeat_penalty": "penalty_repeat", "repeat_last_n": "penalty_last_n"}
        return cls.of(
            {name: file.metadata.get(f"general.sampling.{keys.get(name, name)}") for name in OPTIONS}
        )

    def but(self, options: Mapping[str, Any]) -> "Sampling":
        """With the user's options. None leaves one as it is."""
        if strays := options.keys() - OPTIONS:
            known = ", ".join(["max_tokens", *OPTIONS, "draft_max"])
            raise ArgumentError(f"There is no option {min(strays)}. Use {known}.")
        return replace(self, **{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        check_number("The temperature", self.temperature, 0)
        check_number("top-k", self.top_k, 0, whole=True)
        check_number("top-p", self.top_p, 0, 1)
        check_number("min-p", self.min_p, 0, 1)
        check_number("The repeat penalty", self.repeat_penalty, 0.001, 1000)
        check_number("repeat-last-n", self.repeat_last_n, -1, whole=True)
        if self.seed is not None:
            check_number("The seed", self.seed, 0, whole=True)


def _best(logits: Floats, count: int) -> NDArray[np.intp]:
    """The ids of the `count` largest and of their ties, in order."""
    # Partitioning a whole vocabulary is slow. Each column's maximum is a logit, so `count` reach the floor.
    columns = min(len(logits), max(_COLUMNS, 4 * count))
    maxima = logits[: len(logits) // columns * columns].reshape(-1, columns).max(axis=0)
    ids = np.flatnonzero(logits >= np.partition(maxima, -count)[-count])
    values = logits[ids]
    best: NDArray[np.intp] = ids[values >= np.partition(values, -count)[-count]]
    return best


class Sampler:
    def __init__(self, sampling: Sampling) -> None:
        self._options = sampling
        self._random = np.random.default_rng(sampling.seed)

    def choose(self, logits: Floats, history: Sequence[int]) -> int:
        options = self._options
        logits = self._penalized(logits, history)
        if options.temperature == 0:
            return int(logits.argmax())
        if 0 < options.top_k < len(logits):
            candidates = _best(logits, options.top_k)
        else:
            candidates = np.arange(len(logits))
        gaps = logits[candidates].astype(np.float64)
        gaps -= gaps.max()
        mass = np.exp(gaps).sum()
        # min-p drops only a tail, so applying it early changes nothing and leaves less to sort.
        likely = np.flatnonzero(gaps >= (math.log(options.min_p) if options.min_p else -math.inf))
        order = likely[np.argsort(-gaps[likely], kind="stable")][: options.top_k or None]
        if options.top_p < 1:
            order = order[: np.searchsorted(np.cumsum(np.exp(gaps[order])), options.top_p * mass) + 1]
        with np.errstate(over="ignore"):
            cumulative = np.cumsum(np.exp(gaps[order] / options.temperature))
        return int(candidates[order[np.searchsorted(cumulative, self._random.random() * cumulative[-1])]])

    def _penalized(self, logits: Floats, history: Sequence[int]) -> Floats:
        penalty, window = self._options.repeat_penalty, self._options.repeat_last_n
        if penalty == 1 or window == 0:
            return logits
        seen = np.array(history if window < 0 else history[-window:], np.int64)
        changed = logits.copy()
        changed[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        return changed
