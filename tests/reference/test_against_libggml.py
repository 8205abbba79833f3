import ctypes
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int64, c_size_t, c_void_p

import numpy as np
import pytest

from quantkit import quantize
from quantkit.reference.decode import decode
from quantkit.reference.plain import E4M3_VALUES
from quantkit.reference.types import ALL_TYPES, QUANTIZED_TYPES, TYPES_BY_NAME
from tests.reference.blocks import INPUTS, assert_same_bits

RowFunction = CFUNCTYPE(None, c_void_p, c_void_p, c_int64)
# ggml only ever encodes Q8_1, and has nothing to decode for the other plain types.
DECODED_BY_GGML = [t for t in QUANTIZED_TYPES if t.name != "Q8_1"] + [
    TYPES_BY_NAME[n] for n in ("F16", "BF16", "F8_E4M3")
]


class Traits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_size", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", RowFunction),
    )


@pytest.fixture(scope="module")
def ggml(llama_cpp):
    library = ctypes.CDLL(str(llama_cpp.library("ggml-base")))
    library.ggml_get_type_traits.restype = POINTER(Traits)
    return library


def traits_of(ggml, ggml_type):
    # Asking for an id past the end of ggml's table would abort the process.
    is_recent = ggml_type.name in ("NVFP4", "Q1_0", "Q2_0", "F8_E4M3")
    if is_recent and not hasattr(ggml, f"dequantize_row_{ggml_type.name.lower()}"):
        pytest.skip(f"this libggml is older than {ggml_type.name}")
    return ggml.ggml_get_type_traits(ggml_type.id).contents


@pytest.mark.parametrize("ggml_type", ALL_TYPES, ids=lambda t: t.name)
def test_table_row_agrees(ggml, ggml_type):
    traits = traits_of(ggml, ggml_type)
    theirs = (traits.name.decode().upper(), traits.block_size, traits.block_bytes, traits.is_quantized)
    assert (ggml_type.name, ggml_type.block_size, ggml_type.block_bytes, ggml_type.is_quantized) == theirs


@pytest.mark.parametrize("ggml_type", DECODED_BY_GGML, ids=lambda t: t.name)
def test_decoder_gives_the_same_bits(ggml, ggml_type):
    to_float = traits_of(ggml, ggml_type).to_float
    if ggml_type.name == "Q8_K":  # exported, but left out of the table
        to_float = RowFunction(("dequantize_row_q8_K", ggml))
    for make in INPUTS:
        data = make(ggml_type)
        want = np.empty((len(data), ggml_type.columns(data.shape[1])), np.float32)
        to_float(data.ctypes.data, want.ctypes.data, want.size)
        assert_same_bits(decode(data, ggml_type), want)


def test_q8_1_decodes_what_ggml_encodes_as_q8_0_would(ggml):
    """The two encoders choose the same scale and codes, so ggml's Q8_0 decoder is an oracle for both."""
    values = np.random.default_rng(0).standard_normal((64, 32), dtype=np.float32)
    q8_0, q8_1, want = np.empty((64, 34), np.uint8), np.empty((64, 36), np.uint8), np.empty_like(values)
    for function, source, target in [
        ("quantize_row_q8_1_ref", values, q8_1),
        ("quantize_row_q8_0_ref", values, q8_0),
        ("dequantize_row_q8_0", q8_0, want),
    ]:
        RowFunction((function, ggml))(source.ctypes.data, target.ctypes.data, values.size)
    assert_same_bits(decode(q8_1, TYPES_BY_NAME["Q8_1"]), want)


def test_f8_rounds_as_ggml_does_on_and_around_every_tie(ggml):
    traits_of(ggml, TYPES_BY_NAME["F8_E4M3"])
    levels = E4M3_VALUES[:0x7F]
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = np.concatenate([levels, ties, np.nextafter(ties, 0), np.nextafter(ties, 999), [1e-40, 463]])
    values = np.concatenate([sizes, -sizes], dtype=np.float32)
    want = np.empty(len(values), np.uint8)
    RowFunction(("quantize_row_f8_e4m3_ref", ggml))(values.ctypes.data, want.ctypes.data, values.size)
    np.testing.assert_array_equal(quantize(values, "F8_E4M3"), want)
