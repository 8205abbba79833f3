"""One unpack function per type. Every kernel that reads weights is a template over these."""

from quantkit.kernels.cpu.unpack import k_quants, levels, plain, recoded, uniform
from quantkit.kernels.cpu.unpack.groups import Coding, Group
from quantkit.reference.types import PLAIN_TYPES

__all__ = ["CODINGS", "Coding", "Group"]

CODINGS: dict[str, Coding] = {
    **{ggml_type.name: Coding(plain.unpack_plain, largest=None) for ggml_type in PLAIN_TYPES},
    "BF16": Coding(plain.unpack_bf16, largest=None, is_bf16=True),
    "Q1_0": Coding(uniform.unpack_q1_0, largest=2, zero=1),
    "Q2_0": Coding(uniform.unpack_q2_0, largest=3, zero=1),
    "Q4_0": Coding(uniform.unpack_q4_0, largest=15, zero=8),
    "Q4_1": Coding(uniform.unpack_q4_1, largest=15, has_offset=True),
    "Q5_0": Coding(uniform.unpack_q5_0, largest=31, zero=16),
    "Q5_1": Coding(uniform.unpack_q5_1, largest=31, has_offset=True),
    "Q8_0": Coding(uniform.unpack_q8, largest=255, zero=128),
    "Q8_1": Coding(uniform.unpack_q8, largest=255, zero=128),
    "Q8_K": Coding(uniform.unpack_q8_k, largest=255, zero=128),
    "TQ1_0": Coding(uniform.unpack_tq1_0, largest=2, zero=1),
    "TQ2_0": Coding(uniform.unpack_tq2_0, largest=3, zero=1),
    "Q2_K": Coding(
        k_quants.unpack_q2_k, largest=3, size=16, has_offset=True, is_stepped=True, fits_byte=True
    ),
    "Q3_K": Coding(k_quants.unpack_q3_k, largest=7, zero=4, size=16, is_stepped=True, fits_byte=True),
    "Q4_K": Coding(k_quants.unpack_q4_k, largest=15, has_offset=True, is_stepped=True),
    "Q5_K": Coding(k_quants.unpack_q5_k, largest=31, has_offset=True, is_stepped=True),
    "Q6_K": Coding(k_quants.unpack_q6_k, largest=63, zero=32, size=16, is_stepped=True),
    **recoded.LATTICE_CODINGS,
    "IQ4_NL": Coding(levels.unpack_iq4_nl, largest=241, zero=levels.IQ4_ZERO),
    "IQ4_XS": Coding(levels.unpack_iq4_xs, largest=241, zero=levels.IQ4_ZERO, is_stepped=True),
    "MXFP4": Coding(levels.unpack_mxfp4, largest=28, zero=levels.FP4_ZERO),
    "NVFP4": Coding(levels.unpack_nvfp4, largest=28, zero=levels.FP4_ZERO, size=16),
}
