"""Looks up points of an IQ grid. A coordinate is one of a few levels, so the tables hold only its rank.

With VBMI a point takes 16 bits, and permutes fetch 64 points at once. Elsewhere a point takes 32 bits, and a
gather fetches one for each row.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu import permutes, simd
from quantkit.kernels.cpu.unpack.groups import bit_field, nibbles
from quantkit.kernels.cpu.values import Value, table, target

_AT_ONCE = 4


def points(grid: NDArray[Any], indices: Iterable[tuple[Value, Value | None]]) -> Iterator[Value]:
    """The words of the points of [points, 4 or 8] codes. Four indices come as their low and high bytes."""
    levels = np.unique(grid).astype(np.uint8)
    ranks, waiting = np.searchsorted(levels, grid).astype(np.uint8), iter(indices)
    if not target().has_vbmi:
        for lows, highs in waiting:
            yield from _gathered(levels, ranks, lows, highs)
        return
    bits = 16 // ranks.shape[1]
    packed = (ranks.astype(np.uint16) << np.arange(0, 16, bits, dtype=np.uint16)).sum(axis=1)
    while some := list(islice(waiting, _AT_ONCE)):
        for first, second in permutes.from_tables(np.array([packed & 255, packed >> 8], np.uint8), some):
            yield from _widened(levels, bits, first, second)


def _gathered(
    levels: NDArray[np.uint8], ranks: NDArray[np.uint8], lows: Value, highs: Value | None
) -> Iterator[Value]:
    for shift in (0, 8, 16, 24):
        index = bit_field(lows, shift, 8) | (0 if highs is None else bit_field(highs, shift, 8) << 8)
        if ranks.shape[1] == 4:
            yield simd.gather(table(levels[ranks].view(np.uint32)), index)
        else:
            both = simd.gather(table((ranks[:, :4] | ranks[:, 4:] << 4).view(np.uint32)), index)
            yield from (simd.look_up(levels, half) for half in nibbles([both]))


def _widened(levels: NDArray[np.uint8], bits: int, first: Value, second: Value) -> Iterator[Value]:
    """From the first and the second bytes of four points."""
    if bits == 2:
        places = [(half, shift) for shift in (0, 8, 16, 24) for half in (first, second)]
    else:
        even = first & 0x00FF00FF | second << 8 & 0xFF00FF00
        odd = first >> 8 & 0x00FF00FF | second & 0xFF00FF00
        places = [(pair, shift) for shift in (0, 16) for pair in (even, odd)]
    for word, shift in places:
        ranks = permutes.bytes_at(word, range(shift, shift + 4 * bits, bits))
        yield permutes.by_low_bits(np.resize(levels, 1 << bits), ranks)
