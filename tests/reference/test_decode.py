import numpy as np
import pytest

from quantkit.errors import ArgumentError, UnsupportedError
from quantkit.reference.decode import DECODERS, decode
from quantkit.reference.types import (
    ALL_TYPES,
    PLAIN_TYPES,
    QUANTIZED_TYPES,
    TYPES_BY_ID,
    TYPES_BY_NAME,
    type_named,
)
from tests.reference.blocks import any_bits, assert_same_bits, edge_halves

every_type = pytest.mark.parametrize("ggml_type", ALL_TYPES, ids=lambda t: t.name)


def test_every_type_has_its_own_id_name_and_decoder():
    assert (len(QUANTIZED_TYPES), len(PLAIN_TYPES), len(TYPES_BY_ID), len(TYPES_BY_NAME)) == (27, 9, 36, 36)
    assert DECODERS.keys() == TYPES_BY_NAME.keys()


@every_type
def test_leading_axes_are_kept(ggml_type):
    data = any_bits(ggml_type)[:12]
    want = decode(data, ggml_type)
    for rows in [(), (1,), (2, 1, 3)]:
        assert_same_bits(decode(data.reshape(*rows, -1), ggml_type), want.reshape(*rows, -1))


@every_type
def test_empty_arrays_decode_to_empty_arrays(ggml_type):
    no_rows, no_columns = np.empty((0, ggml_type.block_bytes), np.uint8), np.empty((3, 0), np.uint8)
    assert decode(no_rows, ggml_type).shape == (0, ggml_type.block_size)
    assert decode(no_columns, ggml_type).shape == (3, 0)


@every_type
def test_strided_misaligned_and_read_only_data_decode_alike(ggml_type):
    data = any_bits(ggml_type)[:8]
    want = decode(data, ggml_type)
    misaligned = np.frombuffer(b"\0" + data.tobytes(), np.uint8, offset=1).reshape(data.shape)
    assert_same_bits(decode(misaligned, ggml_type), want)
    assert_same_bits(decode(np.asfortranarray(data), ggml_type), want)
    assert_same_bits(decode(data[::-2], ggml_type), want[::-2])


@every_type
@pytest.mark.filterwarnings("error")
def test_result_is_a_new_array_and_overflow_is_silent(ggml_type):
    data = edge_halves(ggml_type)
    values = decode(data, ggml_type)
    assert values.flags.writeable
    assert not np.shares_memory(values, data)
    np.testing.assert_array_equal(data, edge_halves(ggml_type))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.zeros(17, np.uint8), "18-byte blocks.*17 bytes"),
        (np.zeros((2, 9), np.uint8), "18-byte blocks.*9 bytes"),
        (np.zeros(18, np.float32), "must be uint8.*float32"),
        (np.zeros((), np.uint8), "must be uint8"),
    ],
)
def test_data_that_is_not_rows_of_blocks_is_refused(data, cause):
    with pytest.raises(ArgumentError, match=cause):
        decode(data, type_named("Q4_0"))


def test_a_row_must_be_whole_blocks():
    assert type_named("Q4_K").row_bytes(512) == 288
    with pytest.raises(ArgumentError, match=r"256 values.*row of 896"):
        type_named("Q4_K").row_bytes(896)


def test_names_ignore_letter_case():
    assert type_named("iq2_Xxs") is TYPES_BY_NAME["IQ2_XXS"]


def test_a_recipe_is_not_a_type():
    with pytest.raises(UnsupportedError, match=r"'Q4_K_M' is not a tensor type.*Q4_K,"):
        type_named("Q4_K_M")
