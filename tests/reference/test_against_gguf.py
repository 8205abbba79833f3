import gguf
import numpy as np
import pytest

from quantkit.reference.decode import decode
from quantkit.reference.types import ALL_TYPES, TYPES_BY_ID
from tests.reference.blocks import INPUTS, assert_same_bits

NOT_IN_GGUF = {"Q8_1", "Q8_K", "Q1_0", "Q2_0", "F8_E4M3", "F64", "I8", "I16", "I32", "I64"}


@pytest.mark.parametrize("make", INPUTS)
@pytest.mark.parametrize(
    "ggml_type", [t for t in ALL_TYPES if t.name not in NOT_IN_GGUF], ids=lambda t: t.name
)
def test_decoder_gives_the_same_bits(ggml_type, make):
    data = make(ggml_type)
    with np.errstate(all="ignore"):
        want = gguf.dequantize(data, gguf.GGMLQuantizationType[ggml_type.name])
    assert_same_bits(decode(data, ggml_type), want)


def test_ids_names_and_sizes_agree():
    theirs = {kind.value: (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    theirs[9] = ("Q8_1", 32, 36)  # gguf still counts two float32 where ggml has two float16
    shared = theirs.keys() & TYPES_BY_ID.keys()
    assert len(shared) >= 34
    for ours in map(TYPES_BY_ID.get, shared):
        assert (ours.name, ours.block_size, ours.block_bytes) == theirs[ours.id]
