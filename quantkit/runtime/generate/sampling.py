"""Chooses the next token with llama.cpp's samplers. A user's options outrank the defaults in the file."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.checks import check_number
from quantkit.errors import ArgumentError, FormatError
from quantkit.format import GGUFFile
from quantkit.format.unused_keys import unhonoured
from quantkit.runtime.devices.device import Floats
from quantkit.text.vocabulary import KEY_PREFIX, read_array

_LOG = logging.getLogger("quantkit")
_Ids: TypeAlias = NDArray[np.intp]
_Scores: TypeAlias = NDArray[np.floating[Any]]

_COLUMNS = 2048
_LEAST_TEMPERATURE = 1e-100  # so that no score overflows
_MIROSTAT_SAMPLE = 100  # the likeliest tokens, from which its first version fits Zipf's law

_PREFIX = "general.sampling."
_STORED = {
    "temp": "temperature",
    **{name: name for name in ("top_k", "top_p", "min_p")},
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
    **{name: name for name in ("xtc_probability", "xtc_threshold")},
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
}
"""The option that each key gives a default for."""
OPTIONS = (*_STORED.values(), "seed")
"""The fields of `Sampling` that a user can set."""

_STAGES = {
    "penalties": "repeat_penalty",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "xtc": "xtc_probability",
    "temperature": "temperature",
}
"""In the usual order, each with the option that turns it on."""
_SPELLINGS = {stage.replace("_", ""): stage for stage in _STAGES} | {
    "nucleus": "top_p",
    "temp": "temperature",
}
# min-p drops only a tail, so applying it within top-p changes nothing and leaves less to sort.
_BOTH_TAILS = "top_p+min_p"
_IDLE_STAGES = ("", "dry", "topnsigma", "typ", "typp", "adaptivep")  # no key can turn these on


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
    xtc_probability: float = 0.0
    """The chance that, of the tokens at least as likely as the threshold, only the least likely is kept."""
    xtc_threshold: float = 0.1
    mirostat: int = 0
    """Its version, or 0 for none. It takes the place of all stages but the temperature."""
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    sequence: tuple[str, ...] = tuple(_STAGES)
    suppressed: tuple[int, ...] = ()
    """Tokens that are never chosen."""
    given: frozenset[str] = frozenset()
    """The options that a user set. They take effect even if the sequence or Mirostat leaves them out."""

    @classmethod
    def of_file(cls, file: GGUFFile) -> "Sampling":
        sampling = cls()
        if KEY_PREFIX + "suppress_tokens" in file.metadata:
            tokens = read_array(file, "suppress_tokens", {int})
            sampling = cls(suppressed=tuple(token for token in tokens if 0 <= token < 1 << 31))
        for key in file.metadata:
            if key.startswith(_PREFIX):
                sampling = _with_stored(sampling, file, key)
        return sampling

    def but(self, options: Mapping[str, Any]) -> "Sampling":
        """With the user's options. None leaves one as it is."""
        if strays := options.keys() - OPTIONS:
            known = ", ".join(["max_tokens", *OPTIONS, "draft_max"])
            raise ArgumentError(f"There is no option {min(strays)}. Use {known}.")
        given = {name: value for name, value in options.items() if value is not None}
        return replace(self, **given, given=self.given.union(given))

    @property
    def stages(self) -> list[str]:
        stages = ["temperature"] if self.mirostat else list(self.sequence)
        missing = [stage for stage, option in _STAGES.items() if option in self.given and stage not in stages]
        return [*missing[:-1], *stages, "temperature"] if "temperature" in missing else [*missing, *stages]

    def __post_init__(self) -> None:
        check_number("The temperature", self.temperature, 0)
        check_number("top-k", self.top_k, 0, whole=True)
        check_number("top-p", self.top_p, 0, 1)
        check_number("min-p", self.min_p, 0, 1)
        check_number("The repeat penalty", self.repeat_penalty, 0.001, 1000)
        check_number("repeat-last-n", self.repeat_last_n, -1, whole=True)
        check_number("xtc-probability", self.xtc_probability, 0, 1)
        check_number("xtc-threshold", self.xtc_threshold, 0, 1)
        check_number("mirostat", self.mirostat, 0, 2, whole=True)
        check_number("Mirostat's tau", self.mirostat_tau, 0, 1000)
        check_number("Mirostat's eta", self.mirostat_eta, 0, 1000)
        if self.seed is not None:
            check_number("The seed", self.seed, 0, whole=True)


def _with_stored(sampling: Sampling, file: GGUFFile, key: str) -> Sampling:
    name = key.removeprefix(_PREFIX)
    if name == "sequence":
        words = re.split("[;,]", re.sub(r"[\s_-]", "", file.get(key, str).lower()))
        if any(word not in _SPELLINGS and word not in _IDLE_STAGES for word in words):
            raise unhonoured(file, key)
        stages = tuple(_SPELLINGS[word] for word in words if word in _SPELLINGS)
        return replace(sampling, sequence=stages) if any(words) else sampling
    if name not in _STORED:  # a suggestion, which llama.cpp does not take either
        _LOG.warning("%s suggests %s, a sampling setting that quantkit lacks.", file.path, key[:120])
        return sampling
    option, value = _STORED[name], float(f"{file.get(key, float):.7g}")  # as it was before float32
    if math.isfinite(value):  # publishers write "off" as any value out of range, such as a top-k of -1
        if option in ("temperature", "top_k", "min_p", "xtc_probability"):
            value = max(value, 0.0)
        elif option in ("top_p", "xtc_threshold"):
            value = min(value, 1.0)
    is_count = type(getattr(Sampling, option)) is int and value.is_integer()
    changes: dict[str, Any] = {option: int(value) if is_count else value}
    try:
        return replace(sampling, **changes)
    except ArgumentError as error:
        raise FormatError(
            f"{file.path}: metadata key {key} is unusable. {error} Use `quantkit edit`."
        ) from None


def _best(logits: _Scores, count: int) -> _Ids:
    """The ids of the `count` largest and of their ties, in order."""
    # Partitioning a whole vocabulary is slow. Each column's maximum is a logit, so `count` reach the floor.
    columns = min(len(logits), max(_COLUMNS, 4 * count))
    maxima = logits[: len(logits) // columns * columns].reshape(-1, columns).max(axis=0)
    ids = np.flatnonzero(logits >= np.partition(maxima, -count)[-count])
    values = logits[ids]
    best: _Ids = ids[values >= np.partition(values, -count)[-count]]
    return best


@lru_cache(maxsize=4)
def _all_ids(count: int) -> _Ids:
    return np.arange(count)


def _gaps(scores: _Scores) -> NDArray[np.float64]:
    gaps = scores.astype(np.float64)
    gaps -= gaps.max()
    return gaps


def _probabilities(scores: _Scores) -> NDArray[np.float64]:
    weights = np.exp(_gaps(scores))
    weights /= weights.sum()
    return weights


def _likeliest_first(scores: _Scores, among: _Ids) -> _Ids:
    order: _Ids = among[np.argsort(-scores[among], kind="stable")]
    return order


class Sampler:
    """Each stage narrows the candidates, whose ids stay in rising order, or changes their scores."""

    def __init__(self, sampling: Sampling) -> None:
        self._options, stages = sampling, " ".join(sampling.stages)
        self._stages = (stages.replace("top_p min_p", _BOTH_TAILS) if sampling.top_p < 1 else stages).split()
        self._random = np.random.default_rng(sampling.seed)
        self._suppressed = np.array(sampling.suppressed, np.intp)
        self._most_surprise = 2.0 * sampling.mirostat_tau  # Mirostat's mu, in bits

    def choose(self, logits: Floats, history: Sequence[int]) -> int:
        options, ids, scores = self._options, _all_ids(len(logits)), self._allowed(logits)
        if options.temperature == 0:
            return int(
                (self._penalized(ids, scores, history) if "penalties" in self._stages else scores).argmax()
            )
        for stage in self._stages:
            if stage == "penalties":
                scores = self._penalized(ids, scores, history)
            elif stage == "temperature":
                scores = scores.astype(np.float64) / max(options.temperature, _LEAST_TEMPERATURE)
            elif (kept := self._kept(stage, scores)) is not None:
                ids, scores = ids[kept], scores[kept]
        if options.mirostat:
            return int(ids[self._mirostat(scores, len(logits))])
        return int(ids[self._draw(scores)])

    def _allowed(self, logits: Floats) -> _Scores:
        if not self._suppressed.size:
            return logits
        allowed = logits.copy()
        allowed[self._suppressed[self._suppressed < len(logits)]] = -np.inf
        return allowed if allowed.max() > -np.inf else logits  # a grammar may leave nothing else

    def _penalized(self, ids: _Ids, scores: _Scores, history: Sequence[int]) -> _Scores:
        penalty, window = self._options.repeat_penalty, self._options.repeat_last_n
        if penalty == 1 or window == 0:
            return scores
        tokens = np.array(history if window < 0 else history[-window:], np.intp)
        places = np.searchsorted(ids, tokens).clip(max=len(ids) - 1)
        seen, changed = places[ids[places] == tokens], scores.copy()
        changed[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        return changed

    def _kept(self, stage: str, scores: _Scores) -> _Ids | None:
        """The places of the candidates that pass a filter, or None if it is off."""
        options = self._options
        if stage == "top_k" and 0 < options.top_k < len(scores):
            best = _best(scores, options.top_k)
            has_ties = len(best) > options.top_k
            return np.sort(_likeliest_first(scores, best)[: options.top_k]) if has_ties else best
        if stage in ("top_p", _BOTH_TAILS) and options.top_p < 1:
            weights = np.exp(_gaps(scores))
            floor = options.min_p if stage == _BOTH_TAILS else 0
            order = _likeliest_first(scores, np.flatnonzero(weights >= floor))
            count = np.searchsorted(np.cumsum(weights[order]), options.top_p * weights.sum()) + 1
            return np.sort(order[:count])
        if stage == "min_p" and options.min_p:
            return np.flatnonzero(_gaps(scores) >= math.log(options.min_p))
        if stage == "xtc" and options.xtc_probability and self._random.random() < options.xtc_probability:
            probabilities = _probabilities(scores)
            likely = np.flatnonzero((probabilities >= options.xtc_threshold) & (probabilities > 0))
            return np.delete(np.arange(len(scores)), _likeliest_first(scores, likely)[:-1])
        return None

    def _draw(self, scores: _Scores) -> int:
        order = np.argsort(-scores, kind="stable")
        cumulative = np.cumsum(np.exp(_gaps(scores[order])))
        return int(order[np.searchsorted(cumulative, self._random.random() * cumulative[-1])])

    def _mirostat(self, scores: _Scores, vocabulary: int) -> int:
        """Draws from so many of the likeliest that the mean surprise stays near tau (arXiv:2007.14966)."""
        if self._options.mirostat == 1:
            count = _zipf_count(scores, self._most_surprise, vocabulary)
        else:
            count = int((_probabilities(scores) >= 2 ** -max(self._most_surprise, 0)).sum())
        kept = _best(scores, min(max(count, 1), len(scores)))
        place = self._draw(scores[kept])
        surprise = -math.log2(_probabilities(scores[kept])[place])
        self._most_surprise -= self._options.mirostat_eta * (surprise - self._options.mirostat_tau)
        return int(kept[place])


def _zipf_count(scores: _Scores, surprise: float, vocabulary: int) -> int:
    """The top-k that gives this surprise, if the probabilities follow Zipf's law."""
    top = np.sort(scores[_best(scores, min(_MIROSTAT_SAMPLE, len(scores)))])[::-1][:_MIROSTAT_SAMPLE]
    drops = -np.diff(top[np.isfinite(top)].astype(np.float64))
    steps = np.diff(np.log(np.arange(1, len(drops) + 2)))
    with np.errstate(all="ignore"):
        exponent = steps @ drops / (steps @ steps)
        count = ((exponent - 1) * np.exp2(surprise) / (1 - vocabulary ** (1 - exponent))) ** (1 / exponent)
    return int(min(count, vocabulary)) if count >= 1 else 1
