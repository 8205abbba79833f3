"""Encoders for the types whose codes pick points of a grid: how each is searched, and how it is packed."""

from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import loop
from quantkit.kernels.cpu.compiler.values import Value
from quantkit.kernels.cpu.encode.feedback import RUN, FedBlocks
from quantkit.kernels.cpu.encode.lanes import LARGEST_HALF, Blocks, Encoder
from quantkit.kernels.cpu.encode.lattice_feedback import FedSearch
from quantkit.kernels.cpu.encode.lattice_nearest import INDEX_SHIFT
from quantkit.kernels.cpu.encode.lattice_search import SHIFT_BIT, Codes, Lattice, Search, Trials

_HIGH_SHIFT = INDEX_SHIFT + 8


def _joined(fields: Iterable[Value], bits: int) -> Value:
    """The low `bits` bits of each field, from bit 0 up."""
    return reduce(Value.__or__, ((field & (1 << bits) - 1) << bits * i for i, field in enumerate(fields)))


def _signs_and_scale(codes: Codes, group: Value) -> Value:
    return _joined((codes.signs[4 * group + i] for i in range(4)), 7) | codes.scales[group] << 28


def _pack_iq1_s(blocks: Blocks, codes: Codes) -> None:
    def half_word(group: Value) -> Value:
        entries = codes.entries + 4 * group
        high = _joined((entries[i] >> _HIGH_SHIFT for i in range(4)), 3)
        return high | codes.scales[group] << 12 | entries[0] >> SHIFT_BIT << 15

    blocks.write_half("d", codes.d)
    blocks.write_bits("qs", codes.entries, 8, shift=INDEX_SHIFT)
    for word in loop(0, 4):
        blocks.write("qh", [_joined((half_word(2 * word + i) for i in range(2)), 16)], word)


def _pack_iq1_m(blocks: Blocks, codes: Codes) -> None:
    blocks.write_bits("qs", codes.entries, 8, shift=INDEX_SHIFT)
    for word in loop(0, 4):
        entries = [codes.entries[8 * word + i] for i in range(8)]
        blocks.write("qh", [_joined((e >> _HIGH_SHIFT & 7 | e >> SHIFT_BIT << 3 for e in entries), 4)], word)
    d = simd.to_half(codes.d).astype(np.int32)
    halves = [_joined((codes.scales[4 * i + j] for j in range(4)), 3) | d >> 4 * i << 12 for i in range(4)]
    blocks.write("scales", [_joined(halves[:2], 16), _joined(halves[2:], 16)])


def _pack_iq2_xxs(blocks: Blocks, codes: Codes) -> None:
    blocks.write_half("d", codes.d)
    for group in loop(0, 8):
        indices = _joined((codes.entries[4 * group + i] >> INDEX_SHIFT for i in range(4)), 8)
        blocks.write("qs", [indices, _signs_and_scale(codes, group)], 2 * group)


def _pack_iq2_xs(blocks: Blocks, codes: Codes) -> None:
    blocks.write_half("d", codes.d)
    for word in loop(0, 16):
        halves = (codes.entries[i] >> INDEX_SHIFT | codes.signs[i] << 9 for i in (2 * word, 2 * word + 1))
        blocks.write("qs", [_joined(halves, 16)], word)
    blocks.write_bits("scales", codes.scales, 4)


def _pack_iq3_xxs(blocks: Blocks, codes: Codes) -> None:
    blocks.write_half("d", codes.d)
    blocks.write_bits("qs", codes.entries, 8, shift=INDEX_SHIFT)
    for group in loop(0, 8):
        blocks.write("scales_and_signs", [_signs_and_scale(codes, group)], group)


def _pack_with_all_signs(blocks: Blocks, codes: Codes) -> None:
    blocks.write_half("d", codes.d)
    blocks.write_bits("qs", codes.entries, 8, shift=INDEX_SHIFT)
    blocks.write_bits("qh", codes.entries, 2 if blocks.ggml_type.name == "IQ2_S" else 1, shift=_HIGH_SHIFT)
    blocks.write_bits("signs", codes.signs, 8)
    blocks.write_bits("scales", codes.scales, 4)


def _encoder(pack: Callable[[Blocks, Codes], None], top_level: float, lattice: Lattice) -> Encoder:
    largest = LARGEST_HALF * lattice.unit * (2 * lattice.top_scale + 1) * top_level

    def encode(blocks: Blocks) -> None:
        search = FedSearch(blocks, lattice) if isinstance(blocks, FedBlocks) else Search(blocks, lattice)
        pack(blocks, search.run())

    return Encoder(encode, largest, lattice.group, RUN)


# The trials and the stretch come from measurements on real weights. The other numbers are the formats'.
ENCODERS = {
    "IQ1_S": _encoder(_pack_iq1_s, 1.125, Lattice(32, 7, 1, Trials(1.03, 2, 1.15), 0.1, shift_span=32)),
    "IQ1_M": _encoder(_pack_iq1_m, 1.125, Lattice(16, 7, 1, Trials(1.03, 2, 1.15), 0.1, shift_span=8)),
    "IQ2_XXS": _encoder(_pack_iq2_xxs, 43, Lattice(32, 15, 1 / 8, Trials(29.5, 4, 1.22), 0.07, parity=True)),
    "IQ2_XS": _encoder(_pack_iq2_xs, 43, Lattice(16, 15, 1 / 8, Trials(29.5, 4, 1.25), 0.06, parity=True)),
    "IQ2_S": _encoder(_pack_with_all_signs, 43, Lattice(16, 15, 1 / 8, Trials(29.5, 3, 1.2), 0.06)),
    "IQ3_XXS": _encoder(_pack_iq3_xxs, 62, Lattice(32, 15, 1 / 4, Trials(35, 6, 1.25), 0.025, parity=True)),
    "IQ3_S": _encoder(_pack_with_all_signs, 15, Lattice(32, 15, 1, Trials(8.3, 4, 1.18), 0.02)),
}
