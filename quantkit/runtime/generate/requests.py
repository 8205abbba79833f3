"""What a sampler asks of logits that are on a GPU, so as to choose as it would from all of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.reference.shortlists import EDIT, MOST_LISTED
from quantkit.runtime.generate.sampling import Sampling

Change: TypeAlias = tuple[str, NDArray[np.intp], Any]
"""A field of `EDIT`, some tokens, and its values for them. A later change replaces an earlier one."""

# min-p drops only a tail, so applying it within top-p changes nothing and leaves less to sort.
BOTH_TAILS = "top_p+min_p"
_EDITS = ("penalties", "dry")
_DRAWN = ("top_p", BOTH_TAILS, "min_p", "temperature")
_FLOAT32_RANGE = 1e30


class Division(NamedTuple):
    """Of a sampler's stages, between a card and the host."""

    edits: Sequence[str]
    length: int
    """Of the shortlist."""
    rest: Sequence[str] = ()
    """Those that act on the shortlist."""
    draw: tuple[float, float, float] | None = None
    """If the card can do the rest too: top-p, min-p and the temperature."""


def division_of(stages: Sequence[str], options: Sampling, *, is_greedy: bool) -> Division | None:
    """None if some stage needs every logit."""
    if is_greedy:
        return Division(stages, 1) if _follows(stages, _EDITS) else None
    if (
        "top_k" not in stages
        or "infill" in stages
        or options.mirostat
        or not 0 < options.top_k <= MOST_LISTED
    ):
        return None
    is_on = {"top_p": options.top_p < 1, "min_p": options.min_p > 0, "xtc": options.xtc_probability > 0}
    active = [stage for stage in stages if is_on.get(stage, True)]
    edits, rest = active[: (place := active.index("top_k"))], active[place + 1 :]
    if not _follows(edits, _EDITS):
        return None
    temperature = options.temperature if "temperature" in rest else 1
    is_plain = _follows(rest, _DRAWN) and options.min_keep <= 1 and not options.dynatemp_range
    if not (is_plain and 1 / _FLOAT32_RANGE < temperature < _FLOAT32_RANGE):
        return Division(edits, options.top_k, rest)
    top_p = options.top_p if {"top_p", BOTH_TAILS}.intersection(rest) else 1
    min_p = options.min_p if {"min_p", BOTH_TAILS}.intersection(rest) else 0
    return Division(edits, options.top_k, rest, (top_p, min_p, temperature))


def _follows(stages: Sequence[str], order: Sequence[str]) -> bool:
    return list(stages) == [stage for stage in order if stage in stages]


def edits_of(changes: Sequence[Change], width: int) -> NDArray[np.void]:
    ids = np.unique(np.concatenate([tokens for _, tokens, _ in changes]))
    edits = np.zeros(len(ids), EDIT)
    edits["id"], edits["penalty"] = ids, 1
    for name, tokens, values in changes:
        edits[name][ids.searchsorted(tokens)] = values
    return edits[slice(*ids.searchsorted((0, width)))]  # an image's tokens are negative
