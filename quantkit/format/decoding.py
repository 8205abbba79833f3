"""Streams a tensor's values as floats, refusing the ones that would come out wrong."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import NumericError
from quantkit.format.floats import OVERFLOW, ROUNDERS, Floats, finite_peak
from quantkit.format.tensor import Tensor, pieces
from quantkit.reference.decode import decode
from quantkit.reference.types import GGMLType

Dequantize = Callable[[NDArray[np.uint8], str], Floats]
"""Takes uint8 [rows, row_bytes] and a type's name."""

_ROW_VALUES = 4096  # backends share out rows among threads, so a piece is cut into many
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decoding:
    model: Path
    dequantize: Dequantize
    verify: bool

    def chunks(self, tensor: Tensor, output: GGMLType) -> Iterator[NDArray[Any]]:
        stored, has_warned = tensor.ggml_type, False
        for piece in pieces(tensor):
            values = self.values(tensor, piece)
            self.refuse_overflow(tensor, piece.view("<f8") if stored.name == "F64" else values, output)
            rounded = ROUNDERS[output.name](values)
            if is_integer(stored) and not has_warned and _differ(piece.view(stored.layout), rounded, output):
                _log.warning("Tensor %r has integers that %s can only round.", tensor.name, output.name)
                has_warned = True
            yield rounded

    def values(self, tensor: Tensor, piece: NDArray[np.uint8]) -> Floats:
        """Of a flat run of its blocks."""
        stored = tensor.ggml_type
        rows = piece.reshape(-1, stored.row_bytes(math.gcd(stored.columns(piece.size), _ROW_VALUES)))
        values = self.dequantize(rows, stored.name)
        if self.verify:
            self._compare(tensor, values, decode(rows, stored))
        return values.reshape(-1)

    def _compare(self, tensor: Tensor, got: Floats, want: Floats) -> None:
        if (wrong := (got != want) & ~(np.isnan(got) & np.isnan(want))).any():
            raise NumericError(
                f"{self.model}: {tensor.type} tensor {tensor.name!r} failed verification: the backend gave "
                f"{got[wrong][0]!s} where the reference gives {want[wrong][0]!s}. "
                "Use --backend reference, and report this as a bug."
            )

    def refuse_overflow(self, tensor: Tensor, values: NDArray[Any], output: GGMLType) -> None:
        if (peak := finite_peak(values)) >= OVERFLOW[output.name]:
            wider = " or ".join(name.lower() for name, limit in OVERFLOW.items() if peak < limit)
            raise NumericError(
                f"{self.model}: tensor {tensor.name!r} has a value of magnitude {peak:.6g}, which would be "
                f"infinite in {output.name.lower()}. "
                + (f"Use --dtype {wider}." if wider else "Leave it out with --tensor.")
            )


def is_integer(ggml_type: GGMLType) -> bool:
    return ggml_type.layout.kind == "i"


def _differ(integers: NDArray[Any], rounded: NDArray[Any], output: GGMLType) -> bool:
    with np.errstate(invalid="ignore"):  # the largest integers round to a float just out of range
        return bool((decode(rounded.view(np.uint8), output).astype(integers.dtype) != integers).any())
