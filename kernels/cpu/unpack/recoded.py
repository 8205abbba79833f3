"""Writes and reads the types of `recoded_types.py`. They give the same codes and scales as the file.

A weight is stored as the top bits of its code, which differ for all codes of a type.
2 bits   A byte has a weight of each of four words, from its low bits up.
3 bits   Three stored words hold eight. Each has two of the first six, in bits 0-2 and 3-5 of its bytes. The
         last two have their low bits in bits 6-7 of the first and the second, and their top bits in the
         third.
4 bits   A byte has a weight of each of two words.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.common.recoded_types import RECODED_TYPES
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.values import Value
from quantkit.kernels.cpu.unpack.blocks import Block
from quantkit.kernels.cpu.unpack.groups import Coding, bit_field, byte_fields, nibbles
from quantkit.kernels.cpu.unpack.lattices import LATTICES, Lattice, packed_scale

_INDICES = np.arange(16)


def _bits(lattice: Lattice) -> int:
    return RECODED_TYPES[lattice.name].layout["qs"].itemsize * 8 // 256


def _shift(lattice: Lattice) -> int:
    """How many low bits of a code are not stored."""
    return lattice.largest.bit_length() - _bits(lattice)


def _table(lattice: Lattice) -> NDArray[np.uint8]:
    table = np.zeros(16, np.uint8)
    table[lattice.codes >> _shift(lattice)] = lattice.codes
    assert np.count_nonzero(table) == len(lattice.codes)
    return table


def _joined(fields: Iterable[Value], bits: int) -> Value:
    return reduce(Value.__or__, (field << bits * index for index, field in enumerate(fields)))


def _stored(indices: list[Value], bits: int) -> list[Value]:
    """Eight words as `bits` of them."""
    if bits != 3:
        return [_joined(indices[first : first + 8 // bits], bits) for first in range(0, 8, 8 // bits)]
    seventh, eighth = indices[6:]
    tops = byte_fields(seventh, 2, 1) | byte_fields(eighth, 2, 1, to=1)
    spares = byte_fields(seventh, 0, 2), byte_fields(eighth, 0, 2), tops
    return [_joined([*indices[2 * i : 2 * i + 2], spare], 3) for i, spare in enumerate(spares)]


def recoded_units(lattice: Lattice, block: Block) -> Iterator[tuple[str, int, Value]]:
    """From a block of the file, each (field, index, unit) of the recoded one."""
    bits, words = _bits(lattice), lattice.words(lattice, block)
    yield "d", 0, lattice.d(block)
    for part in range(8):
        indices = [byte_fields(word, _shift(lattice), bits) for word in islice(words, 8)]
        yield from (("qs", bits * part + i, word) for i, word in enumerate(_stored(indices, bits)))
    for index in range(block.ggml_type.block_size // lattice.size // 8):
        yield "scales", index, _joined((lattice.scale(block, 8 * index + i) for i in range(8)), 4)
    if lattice.delta_sign:
        runs = block.ggml_type.block_size // lattice.run
        signs = (bit_field(*lattice.delta_sign(block, run), 1) for run in range(runs))
        yield "deltas", 0, _joined(signs, 1).astype(f"u{runs // 8}")


def _two_bit_codes(lattice: Lattice, block: Block) -> Iterator[Value]:
    """A nibble is looked up twice, for its low and for its high bits."""
    table = _table(lattice)
    for index in range(16):
        for both in nibbles([block.unit("qs", index)]):
            yield from (simd.look_up(table[_INDICES >> shift & 3], both) for shift in (0, 2))


def _three_bit_codes(lattice: Lattice, block: Block) -> Iterator[Value]:
    table = _table(lattice)
    for part in range(8):
        words = block.words("qs", 3 * part, 3)
        yield from (simd.look_up(table, byte_fields(word, shift, 3)) for word in words for shift in (0, 3))
        tops = byte_fields(words[2], 6, 2, to=2)  # each table ignores the other's bit
        for which in (0, 1):
            own = table[_INDICES & 3 | _INDICES >> which & 4]
            yield simd.look_up(own, byte_fields(words[which], 6, 2) | tops)


def _four_bit_codes(lattice: Lattice, block: Block) -> Iterator[Value]:
    table = _table(lattice)
    for index in range(32):
        yield from (simd.look_up(table, half) for half in nibbles([block.unit("qs", index)]))


def _delta_sign(block: Block, run: int) -> tuple[Value, int]:
    return block.unit("deltas").astype(np.uint32), run


def _recoded(lattice: Lattice) -> Lattice:
    return replace(
        lattice,
        words={2: _two_bit_codes, 3: _three_bit_codes, 4: _four_bit_codes}[_bits(lattice)],
        scale=packed_scale,
        d=lambda block: block.unit("d"),
        delta_sign=_delta_sign if lattice.delta_sign else None,
    )


LATTICE_CODINGS: dict[str, Coding] = {
    **{name: lattice.coding for name, lattice in LATTICES.items()},
    **{RECODED_TYPES[name].name: _recoded(lattice).coding for name, lattice in LATTICES.items()},
}
