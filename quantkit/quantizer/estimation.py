"""Estimates importance from the weights alone, so that plain rounding spares massive activations.

A model turns its first token into an attention sink through a chain of a few neurons and channels of the
hidden state, whose values are up to a thousand times the usual. An error in a weight that meets one is
magnified as much, and can break the chain. Training leaves marks on those weights:

- A neuron or channel with large values has a spike in the column that reads it, a "super weight".
- The rest of that column is small in the matrices that carry values (V, up and down), but not in gates.
- The channels that hold massive activations are the rows of earlier down matrices that have such spikes.

Only tensor names and shapes are used, so this serves any architecture. docs/quantizing.md has the fit.
"""

import re
import weakref
from concurrent.futures import Executor
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from quantkit.quantizer.encoders import floats_of
from quantkit.quantizer.roles import block_of, places, value_rows
from quantkit.quantizer.selection import Choice
from quantkit.quantizer.source import Source
from quantkit.quantizer.weight_statistics import Floats, Statistics, is_measurable, measure

Factors = NDArray[np.float64]

# A model that was trained for one of these expects its usual rounding, and 8 bits need no help.
_ROUNDED_AS_USUAL = {"Q8_0", "Q8_1", "Q8_K", "Q4_0", "MXFP4", "NVFP4", "Q2_0", "Q1_0", "TQ2_0", "TQ1_0"}
# Importance makes these three times as slow, so it goes only where the sink needs it.
_QUICK = {"Q4_1", "Q5_0", "Q5_1"}
_FEED_FORWARD = re.compile(r"ffn_(gate_up|gate|up|down)(\w*)")
_VALUE_MATRICES = ("attn_v", "attn_qkv", "attn_qkv_gate", "attn_kv_a_mqa", "ssm_in", "shortconv.in_proj")
_ATTENTION_READERS = (
    *_VALUE_MATRICES,
    *("attn_q", "attn_k", "attn_q_a", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_ba", "ssm_beta_alpha"),
)
_LEAST, _MOST = 0.02, 300
"""Of a mark, relative to the median column's. Dead columns and channels would give any value."""
_FLOOR = 0.25
"""Added to every column, relative to the median one. It bounds the harm of a wrong estimate."""
SINK_BLOCKS = 4
"""The chain is most fragile where it starts, in so many blocks."""
_SHARE = 0.5
"""Of the estimate there, beside a measured importance of the same median."""
_KEPT = 8
"""Statistics: those of a block's matrices."""


def gains_from_estimate(choice: Choice) -> bool:
    if choice.wanted.name in _QUICK and block_of(choice.tensor.name) >= SINK_BLOCKS:
        return False
    return choice.uses_importance and choice.ggml_type.name not in _ROUNDED_AS_USUAL


def _relative(marks: Floats | Factors) -> Factors:
    """To the median along the last axis. NaN gives 1, and is left for the encoder to refuse."""
    with np.errstate(all="ignore"):
        ratios = marks.astype(np.float64) / np.median(marks, axis=-1, keepdims=True)
    bounded: Factors = np.clip(np.nan_to_num(ratios, nan=1.0), _LEAST, _MOST)
    return bounded


def _spikes(statistics: Statistics) -> Factors:
    with np.errstate(all="ignore"):
        return _relative(np.nan_to_num(statistics.column_peaks / statistics.column_squares))


class Estimate:
    """Each matrix is read when it is first needed, and little is kept of it."""

    def __init__(self, source: Source, pool: Executor) -> None:
        self._source, self._pool, self._tensors = source, pool, source.header.tensors
        self._matrices = {
            name
            for name in places(source.header, has_importance=False)
            if block_of(name) >= 0 and name.endswith(".weight") and is_measurable(self._tensors[name].shape)
        }
        self._downs = sorted(name for name in self._matrices if ".ffn_down" in name)
        self._written: dict[str, Factors] = {}
        # A cycle would keep the source open until the next collection.
        self._statistics = lru_cache(_KEPT)(partial(Estimate._measure, weakref.proxy(self)))

    def weights(self, name: str) -> Floats | None:
        """[experts or 1, columns], with a median near 1. None for a matrix outside the blocks."""
        if name not in self._matrices:
            return None
        block, role = re.split(r"(?<=\d\.)", name.removesuffix(".weight"), maxsplit=1)
        feed_forward = _FEED_FORWARD.fullmatch(role)
        if feed_forward and feed_forward[1] == "down":
            factors = self._neurons(name, block, feed_forward[2])
        elif feed_forward:
            factors = self._feed_forward_input(name, block, feed_forward[2])
        elif role in _ATTENTION_READERS:
            factors = self._attention_input(name, block)
        else:
            factors = _spikes(self._statistics(name))
        return (factors / np.median(factors, axis=-1, keepdims=True) + _FLOOR).astype(np.float32)

    def blended(self, name: str, measured: Floats | None) -> Floats | None:
        """A text has few first tokens, so the blocks that make the sink keep some of the estimate."""
        if measured is None:
            return self.weights(name)
        if block_of(name) >= SINK_BLOCKS or (estimated := self.weights(name)) is None:
            return measured
        typical = np.median(measured, axis=-1, keepdims=True)
        mixed = measured + _SHARE * np.where(typical > 0, typical, measured.mean()) * estimated
        return np.asarray(mixed, np.float32)

    def _neurons(self, name: str, block: str, suffix: str) -> Factors:
        down = self._statistics(name)
        self._rows_written(name)  # while its statistics are at hand
        factors: Factors = _spikes(down) ** 1.5 / _relative(down.column_squares)
        _, up = self._gate_and_up(block, suffix)
        if up and up.row_squares.shape == factors.shape:
            factors *= _relative(up.row_squares)
        return factors

    def _feed_forward_input(self, name: str, block: str, suffix: str) -> Factors:
        gate, up = self._gate_and_up(block, suffix)
        shape = self._tensors[name].shape
        if not up or up.column_squares.shape != (int(np.prod(shape[:-2])), shape[-1]):
            return _spikes(self._statistics(name))
        factors = _spikes(up) / _relative(up.column_squares.sum(axis=0))
        if gate and gate.column_squares.shape == up.column_squares.shape:
            factors *= _relative(gate.column_squares.sum(axis=0)) ** 2
            factors /= _relative(up.column_squares.sum(axis=0))
        # Some architectures give the norm before the feed-forward part the name of the one after attention.
        is_renamed = (
            f"{block}ffn_norm.weight" not in self._tensors and f"{block}attn_norm.weight" in self._tensors
        )
        return factors * self._channels(block, "post_attention_norm" if is_renamed else "ffn_norm", shape[-1])

    def _attention_input(self, name: str, block: str) -> Factors:
        columns = self._tensors[name].shape[-1]
        carriers = (f"{block}{role}.weight" for role in _VALUE_MATRICES)
        carrier = next(
            (one for one in carriers if one in self._matrices and self._tensors[one].shape[1:] == (columns,)),
            None,
        )
        if carrier is None:
            return _spikes(self._statistics(name))
        found = value_rows(self._source.header, block_of(block))
        values = self._statistics(carrier, found.rows.start if found and found.name == carrier else 0)
        return (
            _spikes(values) / _relative(values.column_squares) * self._channels(block, "attn_norm", columns)
        )

    def _gate_and_up(self, block: str, suffix: str) -> tuple[Statistics | None, Statistics | None]:
        gate, up, both, down = (
            f"{block}ffn_{role}{suffix}.weight" for role in ("gate", "up", "gate_up", "down")
        )
        if {up, down} <= self._matrices and self._tensors[up].shape[-2] == 2 * self._tensors[down].shape[-1]:
            both = up
        if both in self._matrices and (half := self._tensors[both].shape[-2] // 2):
            return self._statistics(both, 0, half), self._statistics(both, half)
        return (
            self._statistics(gate) if gate in self._matrices else None,
            self._statistics(up) if up in self._matrices else None,
        )

    def _channels(self, block: str, norm: str, width: int) -> Factors:
        """Of the hidden state that enters a block, once it is normed."""
        earlier = (name for name in self._downs if block_of(name) < block_of(block))
        written = [rows for rows in map(self._rows_written, earlier) if len(rows) == width]
        massive = _relative(np.sum(written, axis=0)) if written else 1.0
        factors: Factors = np.sqrt(_relative(self._gains(block + norm, width) ** 2)) * massive**0.75
        return factors

    def _rows_written(self, down: str) -> Factors:
        """Fourth powers, so that spikes decide. They have no upper bound, since they are averaged later."""
        if down not in self._written:
            rows = self._statistics(down).row_fourth_powers.sum(axis=0, dtype=np.float64)
            rows *= self._gains(f"blk.{block_of(down)}.post_ffw_norm", len(rows)) ** 4
            with np.errstate(all="ignore"):
                self._written[down] = np.nan_to_num(rows / np.median(rows), nan=1.0, posinf=1.0)
        return self._written[down]

    def _gains(self, norm: str, width: int) -> Factors:
        tensor = self._tensors.get(f"{norm}.weight")
        if tensor is None or tensor.shape != (width,):
            return np.ones(width)
        (piece,) = self._source.pieces(tensor.name)
        return floats_of(*piece.read()).reshape(width).astype(np.float64)

    def _measure(self, name: str, first_row: int = 0, stop_row: int | None = None) -> Statistics:
        return measure(self._source, name, self._pool, slice(first_row, stop_row))
