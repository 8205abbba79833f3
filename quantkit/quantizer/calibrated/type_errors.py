"""How well each type holds a matrix, judged from a sample of its rows."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from quantkit.quantizer.calibrated.budget import Costs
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


class Sample:
    """Evenly spaced rows of an expert or head, or of the only matrix, and what each type changes in them."""

    def __init__(
        self, source: Source, name: str, member: int, types: Sequence[GGMLType], encoder: Encoder
    ) -> None:
        """`encoder` serves the quantized types."""
        tensor, bands = source.header.tensors[name], bands_of(source, name)[member]
        stride = sum(len(band.rows) for band in bands) // _ROWS | 1
        values = np.concatenate([band.read(stride) for band in bands])
        self.values, self.types, self.energy = values, types, _energy(values) or 1.0
        with bands[0].pieces[0].blamed():
            self.misses = [
                np.zeros_like(values)
                if own == tensor.ggml_type
                else floats_of((encoder if own.is_quantized else encode)(values, own), own) - values
                for own in types
            ]

    def errors(self) -> Costs:
        """Of the weights, relative to them."""
        return np.array([_energy(misses) / self.energy for misses in self.misses])


def _energy(values: Floats) -> float:
    return float(np.square(values, dtype=np.float64).sum())
