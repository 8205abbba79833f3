"""Chooses the next token with llama.cpp's samplers.

The usual stages call arrays' methods: a step leaves the caches cold, and NumPy's wrappers then take long.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.reference.shortlists import Draw, Request, Shortlist
from quantkit.runtime.cache.handover import Candidates
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.generate.dry import Repeats
from quantkit.runtime.generate.gaps import MOST_CANDIDATES, confident
from quantkit.runtime.generate.requests import BOTH_TAILS, Change, division_of, edits_of
from quantkit.runtime.generate.sampling import Sampling
from quantkit.text.tokenizer import Tokenizer

_Ids: TypeAlias = NDArray[np.intp]
_Scores: TypeAlias = NDArray[np.floating[Any]]

_COLUMNS = 2048
_LEAST_TEMPERATURE = 1e-100  # so that no score overflows
_MOST_PENALTY = 1e30  # the same
_MIROSTAT_SAMPLE = 100  # the likeliest tokens, from which its first version fits Zipf's law


def _best(logits: _Scores, count: int) -> _Ids:
    """The ids of the `count` largest and of their ties, in order."""
    # Partitioning a whole vocabulary is slow. Each column's maximum is a logit, so `count` reach the floor.
    columns = min(len(logits), max(_COLUMNS, 4 * count))
    maxima = logits[: len(logits) // columns * columns].reshape(-1, columns).max(axis=0)
    maxima.partition(-count)
    ids: _Ids = (logits >= maxima[-count]).nonzero()[0]
    if len(ids) == count:
        return ids
    (ranked := logits[ids]).partition(-count)
    best: _Ids = ids[logits[ids] >= ranked[-count]]
    return best


@lru_cache(maxsize=4)
def _all_ids(count: int) -> _Ids:
    return np.arange(count)


def _gaps(scores: _Scores) -> NDArray[np.float64]:
    gaps = scores.astype(np.float64)
    gaps -= gaps[gaps.argmax()]
    return gaps


def _probabilities(scores: _Scores) -> NDArray[np.float64]:
    weights = np.exp(_gaps(scores))
    weights /= weights.sum()
    return weights


def _surprises(scores: _Scores) -> tuple[NDArray[np.float64], float]:
    """Of each candidate, and their mean, which is the entropy."""
    probabilities = _probabilities(scores)
    possible = probabilities > 0
    surprises = -np.log(probabilities, out=np.full(len(scores), -np.inf), where=possible)
    return surprises, float(probabilities[possible] @ surprises[possible])


def _likeliest_first(scores: _Scores, among: _Ids) -> _Ids:
    order: _Ids = among[(-scores[among]).argsort(kind="stable")]
    return order


class Sampler:
    """Each stage narrows the candidates, whose ids stay in rising order, or changes their scores."""

    def __init__(self, sampling: Sampling, tokenizer: Tokenizer | None = None) -> None:
        """Without a tokenizer, DRY knows no sequence breakers."""
        is_on = {
            "penalties": sampling.repeat_penalty != 1 and sampling.repeat_last_n != 0,
            "dry": sampling.dry_multiplier and sampling.dry_base >= 1 and sampling.dry_penalty_last_n,
            "top_n_sigma": sampling.top_n_sigma > 0,
            "typ_p": sampling.typical_p < 1,
        }
        self._options, stages = sampling, " ".join(one for one in sampling.stages if is_on.get(one, True))
        joins_tails = sampling.top_p < 1 and sampling.min_keep <= 1
        self._stages = (stages.replace("top_p min_p", BOTH_TAILS) if joins_tails else stages).split()
        self._tokenizer = tokenizer
        self._is_greedy = not (sampling.temperature or sampling.dynatemp_range or "infill" in self._stages)
        if self._is_greedy:
            self._stages = [stage for stage in self._stages if stage in ("penalties", "dry")]
        self._repeats = Repeats(
            sampling.dry_allowed_length,
            sampling.dry_penalty_last_n,
            sampling.dry_sequence_breakers,
            self._spelled,
        )
        self._random = np.random.default_rng(sampling.seed)
        self._suppressed = np.array(sampling.suppressed, np.intp)
        self._most_surprise = 2.0 * sampling.mirostat_tau  # Mirostat's mu, in bits
        self._division = division_of(self._stages, sampling, is_greedy=self._is_greedy)
        self._promised: float | None = None
        """The next draw's random number, once a card has been told it."""

    def request(
        self, width: int, history: list[int], draft: Sequence[int] = (), earlier: Sequence[Change] = ()
    ) -> Request | None:
        """For the row after the history and the draft, or None if it needs every logit.

        `earlier` is what the caller would do to the logits before `choose`.
        """
        if not (division := self._division) or division.length >= width:
            return None
        changes, edits, draw = list(earlier), None, None
        if self._suppressed.size:
            changes.append(("bias", self._suppressed, -np.inf))
        for stage in division.edits:
            tokens = [*history, *draft] if draft else history
            if stage == "penalties":
                changes.append(("penalty", self._recent(tokens), self._options.repeat_penalty))
            elif repeats := self._repeat_losses(tokens):
                changes.append(("dry", *repeats))
        if changes and len(edits := edits_of(changes, width)) == width:  # none may be left to choose
            return None
        if division.draw and not draft:  # a draft's rows might not all come to draw
            self._promised = self._uniform()
            draw = Draw(*division.draw, self._promised)
        return Request(division.length, width, edits, draw)

    def choose(self, logits: Candidates, history: Sequence[int]) -> int:
        """A shortlist must answer this sampler's `request` for the same history."""
        if isinstance(logits, Shortlist):
            return self._from_shortlist(logits, history)
        ids, scores = self.candidates(logits, history)
        if self._is_greedy:
            return int(scores.argmax())
        if self._options.mirostat:
            return int(ids[self._mirostat(scores, len(logits))])
        return int(ids[self._draw(scores)])

    def candidates(self, logits: Floats, history: Sequence[int]) -> tuple[_Ids, _Scores]:
        return self._narrowed(self._stages, _all_ids(len(logits)), self._allowed(logits), logits, history)

    def _from_shortlist(self, best: Shortlist, history: Sequence[int]) -> int:
        if self._is_greedy or best.is_certain:
            self._promised = None
            return best.token
        assert self._division
        listed = best.ids.astype(np.intp), best.scores
        ids, scores = self._narrowed(self._division.rest, *listed, best.scores, history)
        return int(ids[self._draw(scores)])

    def _narrowed(
        self, stages: Sequence[str], ids: _Ids, scores: _Scores, logits: Floats, history: Sequence[int]
    ) -> tuple[_Ids, _Scores]:
        for stage in stages:
            if stage == "penalties":
                scores = self._penalized(ids, scores, history)
            elif stage == "dry":
                scores = self._without_repeats(ids, scores, history)
            elif stage == "temperature":
                scores = scores.astype(np.float64) / max(self._temperature(scores), _LEAST_TEMPERATURE)
            elif stage == "infill":
                ids, scores = self._confident(ids, scores, logits)
            elif (kept := self._kept(stage, scores)) is not None:
                ids, scores = ids[kept], scores[kept]
        return ids, scores

    def _spelled(self, token: int, special: bool = True) -> bytes:
        """An image's places, whose ids are negative, count as line breaks."""
        if self._tokenizer and 0 <= token < self._tokenizer.vocab_size:
            return self._tokenizer.token_bytes(token, special)
        return b"\n" if token < 0 else b""

    def _confident(self, ids: _Ids, scores: _Scores, logits: Floats) -> tuple[_Ids, _Scores]:
        ends = (
            sorted(token for token in self._tokenizer.stop_ids if token < len(logits))
            if self._tokenizer
            else []
        )
        best = _likeliest_first(scores, _best(scores, min(MOST_CANDIDATES, len(scores))))[:MOST_CANDIDATES]
        shares = dict(zip(ids[best].tolist(), _probabilities(scores)[best].tolist(), strict=True))
        if kept := confident(shares, len(ids), ends, lambda token: self._spelled(token, special=False)):
            places = np.searchsorted(ids, sorted(kept))
            return ids[places], scores[places]
        may_end = ends and logits[ends].max() > -np.inf
        return (np.array(ends), logits[ends]) if may_end else (ids, scores)

    def _temperature(self, scores: _Scores) -> float:
        usual, reach = self._options.temperature, self._options.dynatemp_range
        if not reach or len(scores) < 2:
            return usual
        doubt, least = abs(_surprises(scores)[1]) / math.log(len(scores)), max(usual - reach, 0)
        return least + (usual + reach - least) * math.pow(doubt, self._options.dynatemp_exponent)

    def _allowed(self, logits: Floats) -> _Scores:
        if not self._suppressed.size:
            return logits
        allowed = logits.copy()
        allowed[self._suppressed[self._suppressed < len(logits)]] = -np.inf
        return allowed if allowed.max() > -np.inf else logits  # a grammar may leave nothing else

    def _recent(self, history: Sequence[int]) -> _Ids:
        window = self._options.repeat_last_n
        return np.array(history if window < 0 else history[-window:], np.intp)

    def _penalized(self, ids: _Ids, scores: _Scores, history: Sequence[int]) -> _Scores:
        penalty, tokens = float(self._options.repeat_penalty), self._recent(history)
        places = np.searchsorted(ids, tokens).clip(max=len(ids) - 1)
        seen, changed = places[ids[places] == tokens], scores.copy()
        changed[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        return changed

    def _repeat_losses(self, history: Sequence[int]) -> tuple[_Ids, _Scores] | None:
        if not (excesses := self._repeats.excesses(history)):
            return None
        tokens, powers = np.array(list(excesses.items())).T
        losses = self._options.dry_multiplier * float(self._options.dry_base) ** powers
        return tokens, losses.clip(max=_MOST_PENALTY)

    def _without_repeats(self, ids: _Ids, scores: _Scores, history: Sequence[int]) -> _Scores:
        if not (repeats := self._repeat_losses(history)):
            return scores
        tokens, losses = repeats
        places = np.searchsorted(ids, tokens).clip(max=len(ids) - 1)
        present, changed = ids[places] == tokens, scores.copy()
        changed[places[present]] -= losses[present]
        return changed

    def _kept(self, stage: str, scores: _Scores) -> _Ids | None:
        """The places of the candidates that pass a filter, or None if it is off."""
        options = self._options
        if stage == "top_k" and 0 < options.top_k < len(scores):
            best = _best(scores, options.top_k)
            has_ties = len(best) > options.top_k
            return np.sort(_likeliest_first(scores, best)[: options.top_k]) if has_ties else best
        if stage in ("top_p", BOTH_TAILS) and options.top_p < 1:
            weights = np.exp(_gaps(scores))
            floor = options.min_p if stage == BOTH_TAILS else 0
            order = _likeliest_first(scores, (weights >= floor).nonzero()[0])
            count = weights[order].cumsum().searchsorted(options.top_p * weights.sum()) + 1
            (kept := order[: max(int(count), options.min_keep)]).sort()
            return kept
        if stage == "min_p" and options.min_p:
            kept = np.flatnonzero(_gaps(scores) >= math.log(options.min_p))
            return (
                kept if len(kept) >= options.min_keep else _best(scores, min(options.min_keep, len(scores)))
            )
        if stage == "top_n_sigma":
            spread = scores[np.isfinite(scores)].std(dtype=np.float64)
            return np.flatnonzero(_gaps(scores) >= -options.top_n_sigma * spread)
        if stage == "typ_p":
            surprises, entropy = _surprises(scores)
            order = np.argsort(np.abs(surprises - entropy), kind="stable")
            count = np.searchsorted(np.cumsum(np.exp(-surprises[order])), options.typical_p, "right") + 1
            return np.sort(order[: max(int(count), options.min_keep)])
        if stage == "xtc" and options.xtc_probability and self._random.random() < options.xtc_probability:
            probabilities = _probabilities(scores)
            likely = np.flatnonzero((probabilities >= options.xtc_threshold) & (probabilities > 0))
            kept = np.delete(np.arange(len(scores)), _likeliest_first(scores, likely)[:-1])
            return kept if len(kept) >= options.min_keep else None
        return None

    def _uniform(self) -> float:
        promised, self._promised = self._promised, None
        return self._random.random() if promised is None else promised

    def _draw(self, scores: _Scores) -> int:
        order = (-scores).argsort(kind="stable")
        cumulative = np.exp(_gaps(scores[order])).cumsum()
        return int(order[cumulative.searchsorted(self._uniform() * cumulative[-1])])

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
