"""Rounds the first blocks' attention outputs so that a sequence's first token changes least.

That token attends to itself alone, so these matrices meet its values at full size, and their errors are most
of what can keep it from becoming an attention sink. Its values need no text to foresee: they are V times the
hidden state, the same for all heads of a KV group. That gives the Hessian for error feedback.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.quantizer.encoders import floats_of
from quantkit.quantizer.estimation import SINK_BLOCKS, Estimate
from quantkit.quantizer.roles import ValueRows, block_of, value_rows
from quantkit.quantizer.rounding import Rounder, nesting_of
from quantkit.quantizer.source import Source
from quantkit.quantizer.weight_statistics import Floats
from quantkit.reference.types import GGMLType

_SPAN = 1024
"""Errors are fed on within so many columns, which bounds time and memory at any width."""
_ROWS = 128
"""At a time. BLAS rounds a row by its place among them, which must not depend on how the source is cut."""
_AGREEMENT = 0.85
"""Of two heads' inputs, relative to a first token's. Later tokens' heads attend to different positions."""
_DAMPING = 0.1
_MEASURED = 0.5
"""How much a text's importance counts beside the first token."""


@dataclass(frozen=True)
class FirstTokenRounding:
    rounders: list[Rounder]
    """For each span of columns."""
    ggml_type: GGMLType

    def encode(self, first_row: int, values: Floats) -> NDArray[np.uint8]:
        before = first_row % _ROWS
        padded = np.pad(values, ((before, -(before + len(values)) % _ROWS), (0, 0)))
        blocks = [
            [
                one.encode(rows[:, index * _SPAN :][:, :_SPAN], self.ggml_type)
                for index, one in enumerate(self.rounders)
            ]
            for rows in padded.reshape(-1, _ROWS, values.shape[1])
        ]
        return np.block(blocks)[before : before + len(values)]


def first_token_rounding(
    source: Source, estimate: Estimate, name: str, ggml_type: GGMLType, importance: Floats | None
) -> FirstTokenRounding | None:
    """None for other matrices. `importance` is [1, columns], if it was measured."""
    block, shape = block_of(name), source.header.tensors[name].shape
    if name != f"blk.{block}.attn_output.weight" or block >= SINK_BLOCKS or len(shape) != 2:
        return None
    values = value_rows(source.header, block)
    if values is None or (inputs := estimate.weights(values.name)) is None:
        return None
    rounders = []
    for first in range(0, shape[1], _SPAN):
        columns = np.arange(first, min(first + _SPAN, shape[1]))
        hessian = _hessian(source, values, columns, inputs[0])
        if hessian is None:
            return None
        if importance is not None:
            later = importance[0, columns] / (importance.mean() or 1)
            hessian[np.diag_indices_from(hessian)] += _MEASURED * later
        rounders.append(Rounder(hessian, nesting_of(ggml_type)))
    return FirstTokenRounding(rounders, ggml_type)


def _hessian(source: Source, values: ValueRows, columns: NDArray[np.int64], inputs: Floats) -> Floats | None:
    """Positive definite. None if V is zero or not finite, which is for its own encoder to say."""
    heads, places = np.divmod(columns, values.head_size)
    rows = values.rows.start + heads // values.group * values.head_size + places
    first, stop = int(rows.min()), int(rows.max()) + 1
    parts = [
        floats_of(*piece.read())[max(first - piece.rows.start, 0) : stop - piece.rows.start]
        for piece in source.pieces(values.name)
        if first < piece.rows.stop and piece.rows.start < stop
    ]
    with np.errstate(all="ignore"):
        scaled = np.concatenate(parts) * np.sqrt(inputs)
        products = scaled @ scaled.T
        products /= np.diagonal(products).mean()
    if not np.isfinite(products).all():
        return None
    hessian: Floats = products[np.ix_(rows - first, rows - first)]
    hessian[heads != heads[:, None]] *= _AGREEMENT
    hessian[np.diag_indices_from(hessian)] += _DAMPING
    return hessian
