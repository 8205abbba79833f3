"""How well each type holds a matrix, judged from a sample of its rows."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from quantkit.quantizer.calibrated.matrices import bands_of
from quantkit.quantizer.encoders import Floats, encode, floats_of
from quantkit.quantizer.source import Source
from quantkit.reference.types import GGMLType

Encoder = Callable[[Floats, GGMLType], NDArray[np.uint8]]

_ROWS = 48
_MEMBERS = 2


def typical_members(uses: NDArray[np.float64]) -> list[int]:
    """Experts like those that most of the tokens meet."""
    ranking = np.argsort(uses, kind="stable")
    places = np.searchsorted(np.cumsum(uses[ranking]), (np.arange(_MEMBERS) + 0.5) / _MEMBERS * uses.sum())
    return sorted(set(ranking[places].tolist()))


def sample_of(source: Source, name: str, member: int) -> Floats:
    """Evenly spaced rows of that expert or head, or of the only matrix."""
    stride = source.header.tensors[name].shape[-2] // _ROWS | 1
    return np.concatenate([band.read(stride) for band in bands_of(source, name)[member]])


def misses_in(values: Floats, stored: GGMLType, types: Sequence[GGMLType], encoder: Encoder) -> list[Floats]:
    """What each type changes. `encoder` serves the quantized ones."""
    return [
        np.zeros_like(values)
        if own == stored
        else floats_of((encoder if own.is_quantized else encode)(values, own), own) - values
        for own in types
    ]
