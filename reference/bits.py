"""Array helpers that the decoders share. The first axis always counts blocks."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Blocks: TypeAlias = NDArray[Any]
"""A one-dimensional array whose dtype is a type's layout."""
Codes: TypeAlias = NDArray[Any]
"""Integers of any width."""
Floats: TypeAlias = NDArray[np.float32]


def floats(values: NDArray[Any]) -> Floats:
    """Convert to float32 [blocks, values in a block]."""
    return values.astype(np.float32).reshape(len(values), -1)


def bit_fields(words: Codes, bits: int, *, run: int = 1, count: int | None = None) -> Codes:
    """Split each word into its `count` lowest fields of `bits` bits (by default, all that fit).

    ggml packs for vector loads: a `run` of adjacent words gives the lowest field of each word, then the
    next field of each, and so on. With a run of 1, the fields of one word are neighbours.
    """
    shifts = bits * np.arange(count or 8 * words.itemsize // bits, dtype=words.dtype)
    fields: Codes = words.reshape(len(words), -1, 1, run) >> shifts[:, None] & (1 << bits) - 1
    return fields.reshape(len(words), -1)


def spread(per_group: Floats, values: Floats) -> Floats:
    """Repeat each group's number for every value in the group. Groups are equal and consecutive."""
    return np.repeat(per_group, values.shape[1] // per_group.shape[1], axis=1)


def scaled(scales: NDArray[Any], codes: NDArray[Any]) -> Floats:
    """Multiply each group of codes by its scale, in float32."""
    values = floats(codes)
    return spread(floats(scales), values) * values
