"""The exact weights of a tensor's matrices, in bands of rows that are worth a job each."""

from dataclasses import dataclass

import numpy as np

from quantkit.quantizer.encoders import floats_of
from quantkit.quantizer.source import Piece, Source, stacked_shape
from quantkit.runtime.devices.device import Floats

_LEAST_ROWS = 256


@dataclass(frozen=True)
class Band:
    rows: range
    """Counted through all of the tensor's matrices."""
    pieces: list[Piece]

    def read(self, stride: int = 1) -> Floats:
        """The rows whose number `stride` divides."""
        parts = []
        for piece in self.pieces:
            data, stored = piece.read()
            parts.append(floats_of(np.ascontiguousarray(data[-piece.rows.start % stride :: stride]), stored))
            piece.release()
        return np.concatenate(parts)


def bands_of(source: Source, name: str) -> list[list[Band]]:
    """For each expert or head, or for the only matrix."""
    height = stacked_shape(source.header, name)[-2]
    matrices: list[list[Band]] = []
    for piece in source.stacked_pieces(name):
        if piece.rows.start % height == 0:
            matrices.append([])
        bands = matrices[-1]
        before = bands.pop() if bands and len(bands[-1].rows) < _LEAST_ROWS else Band(piece.rows, [])
        bands.append(Band(range(before.rows.start, piece.rows.stop), [*before.pieces, piece]))
    return matrices
