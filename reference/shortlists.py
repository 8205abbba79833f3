"""The best few of a row's logits, which are all that greedy and top-k sampling need."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_LISTED = 256

EDIT = np.dtype([("id", "<i4"), ("bias", "<f4"), ("loss", "<f4"), ("penalty", "<f4"), ("dry", "<f8")])
"""Changes one logit, field by field: plus, minus, divided (or multiplied, if it is not positive), minus."""


class Draw(NamedTuple):
    """Top-p, min-p and the temperature, in that order, and then a draw."""

    top_p: float
    min_p: float
    temperature: float
    uniform: float


class Request(NamedTuple):
    length: int
    width: int
    """Only so many tokens can be chosen. The head may have rows of padding."""
    edits: NDArray[np.void] | None = None
    """At most one `EDIT` for each token."""
    draw: Draw | None = None


class Shortlist(NamedTuple):
    is_finite: bool
    """Of the whole row, before any edit. If it is not, the rest means nothing."""
    token: int
    """The one drawn, or without a draw the best."""
    is_certain: bool
    """No rounding could have made the draw end otherwise."""
    total: float
    """One over the probability of the best, among all."""
    ids: NDArray[np.int32]
    """In rising order. Ties go to the lower."""
    scores: NDArray[np.float32]


def shortlist_of(logits: NDArray[np.float32], request: Request) -> Shortlist:
    scores = logits[: request.width].copy()
    if (edits := request.edits) is not None:
        shifted = scores[edits["id"]] + edits["bias"] - edits["loss"]
        penalized = np.where(shifted > 0, shifted / edits["penalty"], shifted * edits["penalty"])
        scores[edits["id"]] = penalized - edits["dry"]
    order = np.argsort(-scores, kind="stable")[: request.length].astype(np.int32)
    gaps, place = scores.astype(np.float64) - scores[order[0]], 0
    if draw := request.draw:
        weights = np.exp(gaps[order])
        count = min(weights.cumsum().searchsorted(draw.top_p * weights.sum()) + 1, sum(weights >= draw.min_p))
        cumulative = np.exp(gaps[order[:count]] / draw.temperature).cumsum()
        place = cumulative.searchsorted(draw.uniform * cumulative[-1])
    is_finite, ids = bool(np.isfinite(logits).all()), np.sort(order)
    return Shortlist(is_finite, int(order[place]), bool(draw), float(np.exp(gaps).sum()), ids, scores[ids])
