"""float32 to tensor types: the checks around the compiled encoders of `kernels/cpu/encode`."""

import logging
import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError, NumericError, UnsupportedError
from quantkit.reference.decode import decode
from quantkit.reference.types import QUANTIZED_TYPES, GGMLType

Floats = NDArray[np.float32]

ENCODABLE_TYPES = ("F32", "F16", "BF16", *(ggml_type.name for ggml_type in QUANTIZED_TYPES), "F8_E4M3")

# These give the bytes of ggml's reference encoders, and refuse a value for which those would store infinity.
# Each divides the largest magnitude by this number to get its float16.
_HALF_DIVISORS = {"F16": 1, "Q8_0": 127, "Q4_0": 8}
_BEYOND_HALF = 65520.0
_BEYOND_E4M3 = 464.0
_BEYOND_BFLOAT = 2.0**128 - 2.0**119
# Fewer values than this are not worth loading the compiler for: a model's norms, say.
_FEW_VALUES = 1 << 15


def encode(
    values: Floats, ggml_type: GGMLType, importance: Floats | None = None, *, threads: int = 1
) -> NDArray[np.uint8]:
    """Encode float32 [..., columns] as uint8 [..., row_bytes], with the same bytes for any `threads`.

    `importance`, non-negative [columns], weighs each column's squared error in the choice of scales.
    """
    # Imported here, so that planning a conversion loads no compiler.
    from quantkit.kernels.cpu.encode import launch

    require_encoder(ggml_type)
    if importance is not None and not ggml_type.is_quantized:
        raise ArgumentError(
            f"{ggml_type.name} rounds each value on its own, so importance cannot change it. "
            "Leave importance out, or use a quantized type such as Q8_0."
        )
    shape = (*values.shape[:-1], ggml_type.row_bytes(values.shape[-1]))
    if values.size == 0:
        return np.empty(shape, np.uint8)
    flat = np.ascontiguousarray(values, np.float32).reshape(-1)
    if ggml_type.is_quantized:
        encoded, peak = launch.encode_blocks(flat, ggml_type, importance, threads)
    else:
        encoded, peak = launch.encode_plain(flat, ggml_type, threads)
    check_range(peak, ggml_type)
    return encoded.reshape(shape)


def floats_of(data: NDArray[np.uint8], stored: GGMLType, room: Floats | None = None) -> Floats:
    """Decode contiguous [rows, row_bytes] on this thread, into `room` if that is of use."""
    if stored.name == "F32":
        return data.view(np.float32)
    shape = (len(data), stored.columns(data.shape[-1]))
    if (size := shape[0] * shape[1]) < _FEW_VALUES:
        return decode(data, stored)
    from quantkit.kernels.cpu.dequantize import VALUES_PER_JOB, dequantize
    from quantkit.kernels.cpu.encode.launch import run_jobs

    values = np.empty(size, np.float32) if room is None or len(room) < size else room[:size]
    call = dequantize(values, data.reshape(-1), size // stored.block_size, ggml_type=stored)
    run_jobs(call, -(-size // VALUES_PER_JOB), threads=1)
    return values.reshape(shape)


def require_encoder(ggml_type: GGMLType) -> None:
    if ggml_type.name not in ENCODABLE_TYPES:
        raise UnsupportedError(
            f"quantkit can read {ggml_type.name} but cannot write it. "
            f"Use one of: {', '.join(ENCODABLE_TYPES)}."
        )


def check_range(peak: float, ggml_type: GGMLType) -> None:
    """Refuse, or warn of, the largest magnitude among some values."""
    from quantkit.kernels.cpu.encode import ENCODERS

    if not math.isfinite(peak):
        raise NumericError(
            f"The values include NaN or infinity, which have no useful {ggml_type.name} form. "
            "Check where they came from."
        )
    if ggml_type.name == "BF16" and peak >= _BEYOND_BFLOAT:
        raise NumericError(f"A value of {peak:.6g} rounds to infinity in BF16. Use F32.")
    if ggml_type.name == "F8_E4M3" and peak > _BEYOND_E4M3:
        raise NumericError(f"A value of {peak:.6g} is beyond F8_E4M3's largest, 448. Scale it, or use BF16.")
    if (divisor := _HALF_DIVISORS.get(ggml_type.name)) and peak / divisor >= _BEYOND_HALF:
        what = "A block scale" if ggml_type.is_quantized else "A value"
        raise NumericError(
            f"{what} of {peak / divisor:.6g} is beyond float16's largest, 65504. Use BF16 or F32."
        )
    if ggml_type.is_quantized and peak > (largest := ENCODERS[ggml_type.name].largest):
        _warn_of_clipping(ggml_type.name, largest)


@cache
def _warn_of_clipping(name: str, largest: float) -> None:
    """Once, since a model is encoded in thousands of pieces."""
    logging.getLogger("quantkit").warning(
        "%s holds values up to %.6g, so larger ones were clipped. Use BF16 or F32 to keep them.",
        name,
        largest,
    )
