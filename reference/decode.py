"""Decode any GGML type to float32, with the same bits as ggml."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError
from quantkit.reference import k_quants, lattices, levels, plain, uniform
from quantkit.reference.bits import Blocks, Floats
from quantkit.reference.types import GGMLType

# Each takes one or more blocks and gives float32 [blocks, block size].
DECODERS: dict[str, Callable[[Blocks], Floats]] = {
    "F32": plain.decode_number,
    "F16": plain.decode_number,
    "BF16": plain.decode_bf16,
    "F8_E4M3": plain.decode_f8_e4m3,
    "F64": plain.decode_number,
    "I8": plain.decode_number,
    "I16": plain.decode_number,
    "I32": plain.decode_number,
    "I64": plain.decode_number,
    "Q1_0": uniform.decode_q1_0,
    "Q2_0": uniform.decode_q2_0,
    "Q4_0": uniform.decode_q4_0,
    "Q4_1": uniform.decode_q4_1,
    "Q5_0": uniform.decode_q5_0,
    "Q5_1": uniform.decode_q5_1,
    "Q8_0": uniform.decode_q8,
    "Q8_1": uniform.decode_q8,
    "Q8_K": uniform.decode_q8,
    "TQ1_0": uniform.decode_tq1_0,
    "TQ2_0": uniform.decode_tq2_0,
    "Q2_K": k_quants.decode_q2_k,
    "Q3_K": k_quants.decode_q3_k,
    "Q4_K": k_quants.decode_q4_k,
    "Q5_K": k_quants.decode_q5_k,
    "Q6_K": k_quants.decode_q6_k,
    "IQ1_S": lattices.decode_iq1_s,
    "IQ1_M": lattices.decode_iq1_m,
    "IQ2_XXS": lattices.decode_iq2_xxs,
    "IQ2_XS": lattices.decode_iq2_xs,
    "IQ2_S": lattices.decode_iq2_s,
    "IQ3_XXS": lattices.decode_iq3_xxs,
    "IQ3_S": lattices.decode_iq3_s,
    "IQ4_NL": levels.decode_iq4_nl,
    "IQ4_XS": levels.decode_iq4_xs,
    "MXFP4": levels.decode_mxfp4,
    "NVFP4": levels.decode_nvfp4,
}

_VALUES_PER_PASS = 1 << 16  # keeps the temporaries in cache, whatever the size of the tensor


def decode(data: NDArray[np.uint8], ggml_type: GGMLType) -> Floats:
    """Decode uint8 [..., row_bytes] to a new float32 [..., columns]."""
    if data.dtype != np.uint8 or data.ndim == 0:
        raise ArgumentError(
            f"Packed {ggml_type.name} data must be uint8 [..., row_bytes], but this is {data.dtype} "
            f"{list(data.shape)}. Pass the raw bytes, for example with .view(numpy.uint8)."
        )
    columns = ggml_type.columns(data.shape[-1])
    blocks = np.ascontiguousarray(data).reshape(-1).view(ggml_type.layout)
    values = np.empty((len(blocks), ggml_type.block_size), np.float32)
    decoder, step = DECODERS[ggml_type.name], _VALUES_PER_PASS // ggml_type.block_size
    with np.errstate(all="ignore"):  # NaN and infinity in a file are data to report, not faults of ours
        for start in range(0, len(blocks), step):
            values[start : start + step] = decoder(blocks[start : start + step])
    return values.reshape(*data.shape[:-1], columns)
