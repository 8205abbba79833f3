"""Qwen's embeddings of a token together with those before it, from a hashed table that stays on disk."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from quantkit.format.mapping import prefetch_rows
from quantkit.graph import CausalConv, Elementwise, Input, Node, Ops, RmsNorm
from quantkit.graph.inputs import StepRows
from quantkit.graph.weights import Weights
from quantkit.models.config import Config
from quantkit.models.mixers import MAX_TAPS
from quantkit.reference.decode import decode
from quantkit.reference.formulas import Formula, Number, Read, maximum, mean, sigmoid, sqrt

TABLE = "per_layer_token_embd"
_MOST_HEADS = 1024


def _gated_value(dot: Formula, value: Formula) -> Formula:
    size = maximum(dot, -dot)
    return sigmoid(dot / maximum(size, 1e-30) * sqrt(maximum(size, 1e-6))) * value


_GATED_VALUE = _gated_value(mean(Read(0) * Read(1)) * Number(2), Read(3, stride=0))


def stream_norm(ops: Ops, x: Node, name: str, streams: int, epsilon: float) -> Node:
    """Each stream is normed alone, and has gains of its own."""
    return RmsNorm(x.width, x, ops.vector(f"{name}.weight", x.width), epsilon, streams)


class NGrams:
    def __init__(self, config: Config, streams: int, epsilon: float) -> None:
        self._streams, self._epsilon = streams, epsilon
        self._length = config.count("ple.ngram_size", low=2, high=MAX_TAPS - 1)
        self._each = config.count("ple.heads_per_ngram", high=_MOST_HEADS)
        self._taps = config.count("ple.conv_kernel", low=2, high=(MAX_TAPS - 1) // self._length + 1)
        self._end = config.count("ple.eos_token_id", low=0)
        config.allow("ple.image_token_id")
        self._size = config.count("embedding_length_per_layer_input")
        heads = (self._length - 1) * self._each
        self._multipliers = _integers(config, "ple.layer_multipliers", self._length, 0)
        self._offsets = _integers(config, "ple.head_offsets", heads, 0)
        self._counts = _integers(config, "ple.head_vocab_sizes", heads, 1)
        table = config.file.tensors.get(f"{TABLE}.weight")
        needed = max(map(sum, zip(self._offsets.tolist(), self._counts.tolist(), strict=True)))
        self._rows = max(needed, math.prod(table.shape[:-1]) if table else 0)  # converters pad it

    def __call__(self, ops: Ops, x: Node, index: int) -> Node:
        """What the streams gain."""
        name, width = f"blk.{index}.ple_", x.width // self._streams

        def normed(rows: Node, role: str) -> Node:
            return stream_norm(ops, rows, f"{name}norm_{role}", self._streams, self._epsilon)

        ops.checked(f"{TABLE}.weight", self._rows, self._size)
        found: Node = Input(len(self._counts) * self._size, self._look_up)
        if ops.has(f"{TABLE}.scale"):
            found *= ops.vector(f"{TABLE}.scale", 1)
        key, value = ops.linear(found, name + "key", x.width), ops.linear(found, name + "value", width)
        operands = normed(key, "key"), normed(x, "query"), math.sqrt(width), value
        gated = Elementwise(x.width, operands, _GATED_VALUE, self._streams)
        kernel = ops.vector(name + "conv1d.weight", x.width, self._taps)
        return gated + CausalConv(x.width, normed(gated, "conv"), kernel, None, True, index, 1, self._length)

    def _look_up(self, step: StepRows, weights: Weights) -> NDArray[np.float32]:
        hashes = np.bitwise_xor.accumulate(self._grams(step) * self._multipliers, axis=1)
        numbers = (np.repeat(hashes[:, 1:], self._each, axis=1) % self._counts + self._offsets).ravel()
        table = weights.read(f"{TABLE}.weight")
        prefetch_rows(table.data, numbers.tolist())
        return decode(table.data[numbers], table.ggml_type).reshape(len(hashes), -1)

    def _grams(self, step: StepRows) -> NDArray[np.uint64]:
        """Each token and those before it, the latest first. Before an end of text, all count as that."""
        grams, back = np.empty((len(step.tokens), self._length), np.uint64), self._length - 1
        for sequence, history in enumerate(step.histories):
            rows = step.sequences == sequence
            before = [*[self._end] * back, *history[max(len(history) - back, 0) :]][-back:]
            grams[rows] = sliding_window_view(np.append(before, step.tokens[rows]), self._length)[:, ::-1]
        earlier = grams[:, 1:]
        earlier[np.logical_or.accumulate(earlier == self._end, axis=1)] = self._end
        return grams


def _integers(config: Config, key: str, count: int, low: int) -> NDArray[np.uint64]:
    config.allow(key)
    values = config.file.metadata.get(config.whole_name(key))
    if (
        not isinstance(values, list)
        or len(values) < count
        or any(type(v) is not int or v < low for v in values)
    ):
        raise config.invalid(key, f"{count} whole numbers of {low} or more")
    return np.array(values[:count], np.uint64)
