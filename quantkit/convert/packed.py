"""GPTQ's and AWQ's weights: `qweight`, `qzeros` and `scales`, whose columns are the matrix's outputs.

GPTQ packs `qweight` down the inputs, and AWQ along the outputs. Both pack `qzeros` along the outputs.
"""

import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.convert.quantized import DecodedWeight, Floats, Parts, column_groups, matrix_shape, unpacked
from quantkit.convert.weights import NeedlessWeight, Weight, damaged

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of a word that each of its eight outputs has."""
_MATRICES_KEPT = 4


@dataclass(frozen=True)
class Packing:
    is_awq: bool
    group_size: int | None
    """None where a row is one group."""
    zeros_less_one: bool = False


@dataclass(frozen=True)
class _Matrix:
    packing: Packing
    bits: int
    columns: int
    codes: Weight
    zeros: Weight
    scales: Weight
    indices: Weight | None

    def load(self) -> tuple[NDArray[Any], NDArray[np.uint8], Floats, NDArray[np.intp]]:
        """The packed codes; the zero points and scales of [groups, outputs]; and each input's group."""
        count, outputs = self.scales.shape
        zeros = self._along_outputs(self.zeros.integers(self.zeros.shape), outputs)
        if self.packing.zeros_less_one:
            zeros = zeros + np.uint8(1) & np.uint8((1 << self.bits) - 1)
        if self.indices:
            groups = column_groups(self.indices, self.columns, count)
        else:
            groups = np.arange(self.columns) // (self.packing.group_size or self.columns)
        return self.codes.integers(self.codes.shape), zeros, self.scales.read(0, count), groups

    def rows(self, words: NDArray[Any], start: int, stop: int) -> NDArray[np.uint8]:
        if not self.packing.is_awq:
            return unpacked(words[:, start:stop].T, self.bits, self.columns)
        words = words[:, start // 8 : -(-stop // 8)]
        return self._along_outputs(words, 8 * words.shape[1]).T[start % 8 :][: stop - start]

    def _along_outputs(self, words: NDArray[Any], count: int) -> NDArray[np.uint8]:
        fields = unpacked(words, self.bits, count)
        return fields.reshape(-1, 8)[:, _AWQ_PLACES].reshape(fields.shape) if self.packing.is_awq else fields


class _Loader:
    """Every row needs a part of all the stored ones, so the last few matrices stay in memory, packed."""

    def __init__(self) -> None:
        self._load, self._lock = lru_cache(_MATRICES_KEPT)(_Matrix.load), threading.Lock()

    def weight(self, name: str, matrix: _Matrix) -> Weight:
        def decode(start: int, stop: int) -> Floats:
            with self._lock:
                words, zeros, scales, groups = self._load(matrix)
            codes = matrix.rows(words, start, stop).astype(np.float32)
            return (codes - zeros.T[start:stop, groups]) * scales.T[start:stop, groups]

        return DecodedWeight.of(name, (matrix.scales.shape[1], matrix.columns), matrix.codes, decode)


def with_packed(weights: dict[str, Weight], packing: Packing) -> dict[str, Weight]:
    joined, loader = dict(weights), _Loader()
    for name, codes in weights.items():
        if not name.endswith(".qweight"):
            continue
        stem = name.removesuffix("qweight")
        joined[stem + "weight"] = loader.weight(
            stem + "weight", _checked(Parts(joined, codes, stem), packing)
        )
        if bias := weights.get(stem + "bias"):  # AutoGPTQ saves zeros where the model has none
            bias.check(bias.shape)
            if not bias.read(0, bias.row_count).any():
                joined[bias.name] = NeedlessWeight(**vars(bias))
    return joined


def _checked(parts: Parts, packing: Packing) -> _Matrix:
    """Shapes tell the bits, which may differ from matrix to matrix."""
    codes, zeros, scales, indices = (
        parts.codes,
        parts.take("qzeros"),
        parts.take("scales"),
        parts.find("g_idx"),
    )
    (count, outputs), (_, words), (height, _) = map(matrix_shape, (scales, zeros, codes))
    bits, rest = divmod(32 * words, outputs)
    if rest or bits not in ((4,) if packing.is_awq else (2, 3, 4, 8)):
        raise damaged(zeros.path, f"the shape of tensor {zeros.name[:100]!r} does not fit that of its scales")
    columns = height if packing.is_awq else 32 * height // bits
    codes.check_integers((height, words if packing.is_awq else outputs))
    zeros.check_integers((count, words))
    scales.check((count if indices else -(-columns // (packing.group_size or columns)), outputs))
    if indices:
        column_groups(indices, columns, count)
    return _Matrix(packing, bits, columns, codes, zeros, scales, indices)
