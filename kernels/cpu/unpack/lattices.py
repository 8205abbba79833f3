"""IQ1, IQ2 and IQ3, whose codes pick points of a grid."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.values import Value
from quantkit.kernels.cpu.unpack.blocks import Block
from quantkit.kernels.cpu.unpack.grids import points, signed_points
from quantkit.kernels.cpu.unpack.groups import (
    EACH_BYTE,
    Coding,
    Group,
    bit_field,
    byte_fields,
    spread,
    stepped,
)
from quantkit.reference.codebooks import grid

_WORDS = 64  # of a block


@dataclass(frozen=True)
class Lattice:
    """A weight is `d * (2 * scale + 1) * unit * (code - zero)`."""

    name: str
    largest: int
    zero: int
    unit: float
    size: int
    """The weights that share a scale."""
    words: Callable[["Lattice", Block], Iterator[Value]]
    """The codes of the whole block."""
    scale: Callable[[Block, int], Value]
    """Of a group."""
    d: Callable[[Block], Value] = lambda block: block.unit("d")
    """The bits of a float16."""
    delta_sign: Callable[[Block, int], tuple[Value, int]] | None = None
    """IQ1 adds an eighth to each value of a run, or takes one off. So its codes count eighths, and `words`
    have one off. This gives a word, and its bit that is clear if the run gets one added instead."""
    run: int = 0

    @property
    def codes(self) -> NDArray[np.int64]:
        """All that `words` can give, in rising order."""
        levels = np.unique(grid(self.name)).astype(np.int64)
        return self.zero + (8 * levels - 1 if self.run else np.concatenate([-levels[::-1], levels]))

    @property
    def coding(self) -> Coding:
        return Coding(self.unpack, largest=self.largest, zero=self.zero, size=self.size, is_stepped=True)

    def unpack(self, block: Block) -> Iterator[Group]:
        d, words = simd.from_half(self.d(block)), self._with_deltas(block)
        for group in range(4 * _WORDS // self.size):
            codes = list(islice(words, self.size // 4))
            yield stepped(codes, d * self.unit, 2 * self.scale(block, group) + 1)

    def _with_deltas(self, block: Block) -> Iterator[Value]:
        words = self.words(self, block)
        if self.delta_sign is None:
            yield from words
            return
        for run in range(4 * _WORDS // self.run):
            signs, bit = self.delta_sign(block, run)
            octets = signs.view(np.uint8) ^ 0xFF
            copies = octets.shuffle([at - at % 4 + bit // 8 for at in range(octets.lanes)])
            delta = byte_fields(copies.view(np.uint32), bit % 8, 1, to=1)
            yield from (word + delta for word in islice(words, self.run // 4))


def packed_scale(block: Block, group: int) -> Value:
    return bit_field(block.unit("scales", group // 8), group % 8 * 4, 4)


def _signed(
    lattice: Lattice, indices: Iterable[tuple[Value, Value | None]], signs: Iterable[Value]
) -> Iterator[Value]:
    return chain.from_iterable(signed_points(grid(lattice.name), lattice.zero, indices, signs))


def _eighths(lattice: Lattice, block: Block, highs: Callable[[Value, int], Value]) -> Iterator[Value]:
    indices = ((block.unit("qs", i), highs(block.unit("qh", i // 2), i % 2 * 16)) for i in range(8))
    return points(8 * grid(lattice.name) + lattice.zero - 1, indices)


def _with_parity(sevens: Value) -> Value:
    """Each byte has seven signs; the eighth makes the number of minus signs even."""
    return sevens | byte_fields(simd.count_ones(sevens.view(np.uint8)).view(np.uint32), 0, 1, to=7)


def _iq1_s(lattice: Lattice, block: Block) -> Iterator[Value]:
    return _eighths(lattice, block, lambda word, shift: spread(word, shift, 3))


def _iq1_s_scale(block: Block, group: int) -> Value:
    return bit_field(block.unit("qh", group // 2), group % 2 * 16 + 12, 3)


def _iq1_s_delta(block: Block, run: int) -> tuple[Value, int]:
    return block.unit("qh", run // 2), run % 2 * 16 + 15


def _iq1_m(lattice: Lattice, block: Block) -> Iterator[Value]:
    return _eighths(lattice, block, lambda word, shift: byte_fields(spread(word, shift, 4), 0, 3))


def _iq1_m_scale(block: Block, group: int) -> Value:
    return bit_field(block.unit("scales", group // 8), group // 4 % 2 * 16 + group % 4 * 3, 3)


def _iq1_m_d(block: Block) -> Value:
    a, b, c, e = (bit_field(block.unit("scales", i // 2), i % 2 * 16 + 12, 4) << 4 * i for i in range(4))
    return (a | b | c | e).astype(np.uint16)


def _iq1_m_delta(block: Block, run: int) -> tuple[Value, int]:
    return block.unit("qh", run // 8), run % 8 * 4 + 3


def _iq2_xxs(lattice: Lattice, block: Block) -> Iterator[Value]:
    """Every other word has four sets of seven signs, then a scale."""
    signs = (_with_parity(spread(block.unit("qs", 2 * i + 1), 0, 7)) for i in range(8))
    return _signed(lattice, ((block.unit("qs", 2 * i), None) for i in range(8)), signs)


def _iq2_xs(lattice: Lattice, block: Block) -> Iterator[Value]:
    def octets(pair: int, which: int) -> Value:
        """The first or the second byte of four codes, each an index of nine bits and seven signs."""
        first, second = (word.view(np.uint8) for word in block.words("qs", 2 * pair, 2))
        places = [at - at % 4 + at % 2 * 2 + at % 4 // 2 * first.lanes + which for at in range(first.lanes)]
        return first.shuffle(places, second).view(np.uint32)

    indices = ((octets(i, 0), octets(i, 1) & EACH_BYTE) for i in range(8))
    return _signed(lattice, indices, (_with_parity(byte_fields(octets(i, 1), 1, 7)) for i in range(8)))


def _iq2_s(lattice: Lattice, block: Block) -> Iterator[Value]:
    indices = ((block.unit("qs", i), spread(block.unit("qh", i // 4), i % 4 * 8, 2)) for i in range(8))
    return _signed(lattice, indices, (block.unit("signs", i) for i in range(8)))


def _iq3_xxs(lattice: Lattice, block: Block) -> Iterator[Value]:
    signs = (_with_parity(spread(block.unit("scales_and_signs", i), 0, 7)) for i in range(8))
    return _signed(lattice, ((block.unit("qs", i), None) for i in range(16)), signs)


def _iq3_xxs_scale(block: Block, group: int) -> Value:
    return block.unit("scales_and_signs", group) >> 28


def _iq3_s(lattice: Lattice, block: Block) -> Iterator[Value]:
    indices = ((block.unit("qs", i), spread(block.unit("qh", i // 8), i % 8 * 4, 1)) for i in range(16))
    return _signed(lattice, indices, (block.unit("signs", i) for i in range(8)))


LATTICES = {
    lattice.name: lattice
    for lattice in (
        Lattice("IQ1_S", 25, 16, 1 / 8, 32, _iq1_s, _iq1_s_scale, delta_sign=_iq1_s_delta, run=32),
        Lattice("IQ1_M", 25, 16, 1 / 8, 16, _iq1_m, _iq1_m_scale, _iq1_m_d, delta_sign=_iq1_m_delta, run=8),
        Lattice("IQ2_XXS", 107, 64, 1 / 8, 32, _iq2_xxs, lambda block, i: block.unit("qs", 2 * i + 1) >> 28),
        Lattice("IQ2_XS", 107, 64, 1 / 8, 16, _iq2_xs, packed_scale),
        Lattice("IQ2_S", 107, 64, 1 / 8, 16, _iq2_s, packed_scale),
        Lattice("IQ3_XXS", 126, 64, 1 / 4, 32, _iq3_xxs, _iq3_xxs_scale),
        Lattice("IQ3_S", 31, 16, 1, 32, _iq3_s, packed_scale),
    )
}
