"""Encoders from float32 to tensor types. Without importance they give the bytes of ggml's reference ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError, NumericError, UnsupportedError
from quantkit.quantizer.scale_search import search_scales
from quantkit.reference.types import GGMLType

Floats = NDArray[np.float32]

# Rows are encoded in batches of about this many values, so that temporaries stay in the CPU's cache.
_BATCH_VALUES = 1 << 16
# Adding 0.5 itself would carry 0.49999997 up to 1.
_ALMOST_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def encode(
    values: Floats, ggml_type: GGMLType, importance: Floats | None = None, *, threads: int = 1
) -> NDArray[np.uint8]:
    """Encode float32 [..., columns] as uint8 [..., row_bytes].

    `importance`, non-negative [columns], weighs each column's squared error in the choice of scales.
    """
    require_encoder(ggml_type)
    if importance is not None and not ggml_type.is_quantized:
        raise ArgumentError(
            f"{ggml_type.name} rounds each value on its own, so importance cannot change it. "
            f"Leave importance out, or use one of: {', '.join(_BLOCK_ENCODERS)}."
        )
    columns = values.shape[-1]
    encoded = np.empty((*values.shape[:-1], ggml_type.row_bytes(columns)), np.uint8)
    if values.size == 0:
        return encoded
    if ggml_type.is_quantized and ggml_type.name not in _BLOCK_ENCODERS:
        from quantkit.kernels.cpu.encode import ENCODERS
        from quantkit.kernels.cpu.encode.launch import encode_blocks

        if ggml_type.name not in ENCODERS:
            raise UnsupportedError(f"quantkit cannot write {ggml_type.name}. Use F32, F16, BF16, Q8_0, Q4_0.")
        flat = np.ascontiguousarray(values, np.float32).reshape(-1)
        data, peak = encode_blocks(flat, ggml_type, importance, threads)
        if not np.isfinite(peak):
            raise NumericError("The values include NaN or infinity. Check where they came from.")
        return data.reshape(encoded.shape)
    rows = values.reshape(-1, columns)
    stored = encoded.reshape(len(rows), -1).view(ggml_type.layout)
    step = max(1, _BATCH_VALUES // columns)
    for start in range(0, len(rows), step):
        batch = np.asarray(rows[start : start + step], np.float32)
        out = stored[start : start + step]
        if not np.isfinite(batch).all():
            raise NumericError(
                f"The values include NaN or infinity, which have no useful {ggml_type.name} form. "
                "Check where they came from."
            )
        if ggml_type.is_quantized:
            weights = None if importance is None else importance.reshape(-1, ggml_type.block_size)
            _BLOCK_ENCODERS[ggml_type.name](batch.reshape(*out.shape, -1), weights, out)
        else:
            out[...] = _PLAIN_ENCODERS[ggml_type.name](batch)
    return encoded


def require_encoder(ggml_type: GGMLType) -> None:
    if ggml_type.name not in ENCODABLE_TYPES and not ggml_type.is_quantized:
        raise UnsupportedError(
            f"quantkit can read {ggml_type.name} but cannot write it. "
            f"Use one of: {', '.join(ENCODABLE_TYPES)}."
        )


def _to_half(values: Floats, what: str = "A value") -> NDArray[np.float16]:
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    if ((halves.view(np.uint16) & 0x7FFF) == 0x7C00).any():  # several times faster than isinf on float16
        raise NumericError(
            f"{what} of {np.abs(values).max():.6g} is beyond float16's largest, 65504. Use BF16 or F32."
        )
    return halves


def _to_bfloat(values: Floats) -> NDArray[np.uint16]:
    bits = values.view(np.uint32)
    rounded = ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)  # ties go to even
    if ((rounded & 0x7FFF) == 0x7F80).any():
        raise NumericError(f"A value of {np.abs(values).max():.6g} rounds to infinity in BF16. Use F32.")
    return rounded


def _divide(blocks: Floats, scales: Floats) -> Floats:
    """Multiply by the reciprocal, as ggml does; a scale too small to have one stores as zero anyway."""
    with np.errstate(divide="ignore", over="ignore"):
        inverse = np.float32(1) / scales
    inverse[np.isinf(inverse)] = 0
    return blocks * inverse[..., None]


def _encode_q8_0(blocks: Floats, importance: Floats | None, out: NDArray[Any]) -> None:
    exact_scales = np.abs(blocks).max(axis=-1) / np.float32(127)
    scales = _to_half(exact_scales, "A block scale")
    steps = _divide(blocks, exact_scales)
    codes = (steps + np.copysign(_ALMOST_HALF, steps)).astype(np.int8)  # ties go away from zero
    if importance is not None:
        # -128 stays unused: integer dot products negate codes.
        search_scales(blocks, importance, scales, codes, -127, 127)
    out["d"], out["qs"] = scales, codes


def _encode_q4_0(blocks: Floats, importance: Floats | None, out: NDArray[Any]) -> None:
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=-1)[..., None], axis=-1)[..., 0]
    exact_scales = (peaks + np.float32(0)) / np.float32(-8)  # ggml's peak of an empty block is +0, never -0
    scales = _to_half(exact_scales, "A block scale")
    codes = np.minimum((_divide(blocks, exact_scales) + np.float32(8.5)).astype(np.int8), 15) - 8
    if importance is not None:
        search_scales(blocks, importance, scales, codes, -8, 7)
    nibbles = (codes + 8).view(np.uint8)
    out["d"], out["qs"] = scales, nibbles[..., :16] | (nibbles[..., 16:] << 4)


_PLAIN_ENCODERS: dict[str, Callable[[Floats], NDArray[Any]]] = {
    "F32": np.asarray,
    "F16": _to_half,
    "BF16": _to_bfloat,
}
_BLOCK_ENCODERS = {"Q8_0": _encode_q8_0, "Q4_0": _encode_q4_0}
ENCODABLE_TYPES = (*_PLAIN_ENCODERS, *_BLOCK_ENCODERS)
