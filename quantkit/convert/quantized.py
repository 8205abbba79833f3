"""A quantized checkpoint's weights, decoded as their rows are read: each is (code - zero point) * scale."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.convert.weights import FP8, FP8_EXPONENT, Weight, damaged
from quantkit.errors import FormatError

Floats = NDArray[np.float32]
Reader = Callable[[int, int], NDArray[Any]]
"""Gives the rows from one number up to another."""
Block = tuple[int, int]
"""The rows and columns that share a scale."""
ALL = 2**31
BY_TENSOR, BY_CHANNEL = (ALL, ALL), (1, ALL)


@dataclass(frozen=True)
class DecodedWeight(Weight):
    """Its parts have been checked against each other."""

    decode: Reader

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], codes: Weight, decode: Reader) -> "DecodedWeight":
        return cls(codes.file, name, "decoded", shape, codes.start, codes.stop, decode)

    def check(self, shape: tuple[int, ...], also: str | None = None) -> None:
        self.check_shape(shape)

    def read(self, start: int, stop: int) -> Floats:
        with np.errstate(all="ignore"):  # the encoder reports what is not finite
            return np.ascontiguousarray(self.decode(start, stop), np.float32)


class Parts:
    """The tensors of one weight, which are taken out of `weights` as they are asked for."""

    def __init__(self, weights: dict[str, Weight], codes: Weight, stem: str) -> None:
        self._weights, self.stem = weights, stem
        self.codes = weights.pop(codes.name)

    def find(self, *suffixes: str) -> Weight | None:
        names = (self.stem + suffix for suffix in suffixes)
        return next((self._weights.pop(name) for name in names if name in self._weights), None)

    def take(self, *suffixes: str) -> Weight:
        if found := self.find(*suffixes):
            return found
        raise FormatError(
            f"{self.codes.path}: the quantized tensor {self.codes.name[:100]!r} has no {suffixes[0]} tensor. "
            "Check that all of the model's files are there and come from one source."
        )


class Grid:
    """Which scale and zero point each value of a weight has."""

    def __init__(self, shape: tuple[int, ...], scales: Weight, blocks: Sequence[Block]) -> None:
        """The scales' shape tells which of the `blocks` the weight has."""
        *stack, rows, columns = shape
        shapes = {
            (min(height, rows), min(width, columns)): (*stack, -(-rows // height), -(-columns // width))
            for height, width in blocks
        }
        fitting = [block for block, own in shapes.items() if _squeezed(own) == _squeezed(scales.shape)]
        if len(fitting) > 1:  # only the axes of size 1 tell these apart
            fitting = [block for block in fitting if shapes[block] == scales.shape]
        if len(fitting) > 1:
            raise damaged(scales.path, f"tensor {scales.name[:100]!r} fits several sizes of group")
        self._block = fitting[0] if fitting else next(iter(shapes))
        self.shape, self.scale_type, self._rows = shapes[self._block], scales.dtype, rows
        self._scales = replace(scales, shape=self.shape) if fitting else scales
        self._scales.check(self.shape, also=FP8 if scales.dtype == FP8 else FP8_EXPONENT)
        self.groups = np.arange(columns) // self._block[1]
        """Of each column."""

    def reader(self, codes: Reader, zeros: Reader | None = None) -> Reader:
        def read(start: int, stop: int) -> NDArray[Any]:
            values = codes(start, stop).astype(np.float32, copy=False)
            if zeros:
                values = values - self._spread(zeros, start, stop)
            return np.asarray(values * self._spread(self._scales.read, start, stop))

        return read

    def _spread(self, factors: Reader, start: int, stop: int) -> NDArray[Any]:
        matrices, rows = np.divmod(np.arange(start, stop), self._rows)
        own = matrices * self.shape[-2] + rows // self._block[0]
        first = int(own[0])
        return np.asarray(factors(first, int(own[-1]) + 1)[:, self.groups][own - first])


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def matrix_shape(tensor: Weight) -> tuple[int, int]:
    if len(tensor.shape) != 2 or min(tensor.shape) < 1:
        raise damaged(tensor.path, f"tensor {tensor.name[:100]!r} has shape {list(tensor.shape)}")
    return tensor.shape[0], tensor.shape[1]


def column_groups(indices: Weight, columns: int, count: int) -> NDArray[np.intp]:
    """Of a matrix that was quantized in the order of its activations' sizes."""
    groups = indices.integers((columns,)).astype(np.intp)
    if groups.min() < 0 or groups.max() >= count:
        raise damaged(indices.path, f"tensor {indices.name[:100]!r} names groups that have no scale")
    return groups


def word_count(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def unpacked(words: NDArray[Any], bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` fields of each row, which is one stream of bits from its first word's lowest on."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = np.stack([data >> shift for shift in range(0, 8, bits)], axis=-1)
        return fields.reshape(len(data), -1)[:, :count] & np.uint8((1 << bits) - 1)
    places, shifts = np.divmod(np.arange(count) * bits, 8)
    pairs = data[:, places] | np.take(data, places + 1, axis=1, mode="clip").astype(np.uint16) << 8
    return np.asarray(pairs >> shifts.astype(np.uint16) & (1 << bits) - 1, np.uint8)
