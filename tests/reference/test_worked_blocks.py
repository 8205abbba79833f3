"""Blocks spelled out byte by byte, for the types that the gguf package cannot decode."""

import struct

import numpy as np
import pytest

from quantkit.reference.decode import decode
from quantkit.reference.types import TYPES_BY_NAME
from tests.reference.blocks import any_bits, assert_same_bits

HALF = [0x00, 0x38]  # 0.5 as a little-endian float16
MINUS_TWO = [0x00, 0xC0]


def check(type_name, raw, want):
    got = decode(np.frombuffer(bytes(raw), np.uint8), TYPES_BY_NAME[type_name])
    assert_same_bits(got, np.array(want, np.float32))


def test_q1_0_bits_choose_the_sign_lowest_bit_first():
    want = [-0.5] * 128
    want[0] = want[2] = want[9] = want[127] = 0.5
    check("Q1_0", [*HALF, 0b101, 0b10, *[0] * 13, 0x80], want)


def test_q2_0_codes_are_minus_one_to_two_and_neighbours_share_a_byte():
    raw = [*HALF, 0b11_10_01_00, *[0b01_01_01_01] * 14, 0b00_01_10_11]
    check("Q2_0", raw, [-0.5, 0, 0.5, 1, *[0] * 56, 1, 0.5, 0, -0.5])


def test_q2_0_blocks_take_18_bytes_and_have_their_own_scales():
    check("Q2_0", [*HALF, *[0xFF] * 16, *MINUS_TWO, *[0b00_01_00_01] * 16], [1] * 64 + [-0.0, 2] * 32)


def test_q8_1_skips_its_sum():
    nan = [0x00, 0x7E]
    check("Q8_1", [*HALF, *nan, 0x80, 0x7F, *[0] * 29, 0xFF], [-64, 63.5, *[0] * 29, -0.5])


def test_q8_k_has_a_float32_scale_and_skips_its_sums():
    two_to_the_twenty = [0x00, 0x00, 0x80, 0x49]  # beyond float16
    raw = [*two_to_the_twenty, 0x80, 3, *[0] * 253, 0xFF, *[0xAB] * 32]
    check("Q8_K", raw, [-(2**27), 3 * 2**20, *[0] * 253, -(2**20)])


def test_wide_numbers_round_once_to_the_nearest_even():
    check("I32", struct.pack("<2i", 2**24 + 1, 2**24 + 3), [2**24, 2**24 + 4])
    # Going through float64 would drop the final 1 and then round the tie down.
    check("I64", struct.pack("<2q", 2**60 + 2**36 + 1, -(2**63)), [2**60 + 2**37, -(2**63)])
    check("F64", struct.pack("<4d", 1e300, -1e300, -1e-300, 1 + 2**-24), [np.inf, -np.inf, -0.0, 1])


@pytest.mark.parametrize(
    ("name", "code"), [("F64", "d"), ("I8", "b"), ("I16", "h"), ("I32", "i"), ("I64", "q")]
)
def test_plain_numbers_agree_with_struct(name, code):
    raw = any_bits(TYPES_BY_NAME[name]).tobytes()
    with np.errstate(over="ignore"):
        check(name, raw, [value for (value,) in struct.iter_unpack(f"<{code}", raw)])
