"""Looks up points of an IQ grid. A coordinate is one of a few levels, so the tables hold only its rank.

With VBMI a point takes 16 bits, and permutes fetch 64 points at once. Elsewhere a point takes 32 bits, and
each row's is fetched apart: by a gather with AVX-512, and else by plain loads, which are no slower on Zen 3.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.compiler import permutes, simd
from quantkit.kernels.cpu.compiler.values import Pointer, Value, select, table, target
from quantkit.kernels.cpu.unpack.groups import bit_field, four_bits, nibbles

Indices: TypeAlias = Iterable[tuple[Value, Value | None]]
"""Four at a time, as their low and high bytes."""

_AT_ONCE = 4
# For each of three levels and each of four bits, some place holds the level, and the place that differs from
# it in that bit holds its negative.
_SIGNED_RANKS = np.array([1, -1, -1, 3, -1, 2, 2, -2, -1, 2, 3, -3, 3, -2, -3, 0])


def points(grid: NDArray[Any], indices: Indices) -> Iterator[Value]:
    """The words of the points of [points, 4 or 8] codes."""
    levels = np.unique(grid).astype(np.uint8)
    ranks, waiting = np.searchsorted(levels, grid).astype(np.uint8), iter(indices)
    if not target().has_vbmi:
        yield from _gathered(levels, ranks, waiting)
        return
    bits = 16 // ranks.shape[1]
    packed = (ranks.astype(np.uint16) << np.arange(0, 16, bits, dtype=np.uint16)).sum(axis=1)
    while some := list(islice(waiting, _AT_ONCE)):
        for first, second in permutes.from_tables(np.array([packed & 255, packed >> 8], np.uint8), some):
            yield from _widened(levels, bits, first, second)


def signed_points(
    grid: NDArray[Any], zero: int, indices: Indices, signs: Iterable[Value]
) -> Iterator[list[Value]]:
    """The eight words of codes for each word of 32 signs. `grid` holds magnitudes."""
    if grid.shape[1] == 8 and not target().has_avx512:
        yield from _with_flipped_ranks(grid, zero, indices, signs)
        return
    words = points(grid + zero, indices)
    for bits in signs:
        codes = (word.view(np.uint8) for word in islice(words, 8))
        yield [select(four_bits(bits, i), 2 * zero - c, c).view(np.uint32) for i, c in enumerate(codes)]


def _with_flipped_ranks(
    grid: NDArray[Any], zero: int, indices: Indices, signs: Iterable[Value]
) -> Iterator[list[Value]]:
    """Byte j holds values j and j + 4, so their signs flip bit j of each nibble without being moved."""
    levels, ranks = np.unique(grid).astype(int), _SIGNED_RANKS
    codes = zero + np.sign(ranks) * levels[abs(ranks) - 1]
    pairs = [np.where(ranks[np.arange(16) ^ 1 << bit] == -ranks, ranks, 0).tolist() for bit in range(4)]
    homes = np.array([[own.index(rank) for rank in (1, 2, 3)] for own in pairs], np.uint8)
    places = homes[np.arange(8) % 4, np.searchsorted(levels, grid)]
    entries = _entries(places[:, :4] | places[:, 4:] << 4, indices)
    for bits in signs:
        octets, words = bits.view(np.uint8), []
        for which, both in enumerate(islice(entries, 4)):
            copies = octets.shuffle([at - at % 4 + which for at in range(octets.lanes)]).view(np.uint32)
            words += [simd.look_up(codes, half) for half in nibbles([both ^ copies & 0x88442211])]
        yield words


def _gathered(levels: NDArray[np.uint8], ranks: NDArray[np.uint8], indices: Indices) -> Iterator[Value]:
    if ranks.shape[1] == 4:
        yield from _entries(levels[ranks], indices)
        return
    for both in _entries(ranks[:, :4] | ranks[:, 4:] << 4, indices):
        yield from (simd.look_up(levels, half) for half in nibbles([both]))


def _entries(words: NDArray[Any], indices: Indices) -> Iterator[Value]:
    entries = table(words.view(np.uint32))
    if target().has_avx512:
        for lows, highs in indices:
            for shift in (0, 8, 16, 24):
                high = 0 if highs is None else bit_field(highs, shift, 8) << 8
                yield simd.gather(entries, bit_field(lows, shift, 8) | high)
        return
    # All of a block's indices are stored before any is loaded, or each load would wait for its store.
    for stored, places in [_stored(lows, highs) for lows, highs in indices]:
        for which in range(4):
            own = range(which, len(places), 4)
            yield Value.from_lanes([entries[stored[places.index(at)]] for at in own])


def _stored(lows: Value, highs: Value | None) -> tuple[Pointer, list[int]]:
    """Whole indices on the stack, and which byte of `lows` each is from."""
    indices, places = lows.view(np.uint8), list(range(4 * lows.lanes))
    if highs is not None:
        # x86 interleaves bytes within each 128 bits.
        places.sort(key=lambda at: at // 8 % 2)
        pairs = [at + side for at in places for side in (0, len(places))]
        indices = indices.shuffle(pairs, highs.view(np.uint8)).view(np.uint16)
    return simd.in_memory(indices), places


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
