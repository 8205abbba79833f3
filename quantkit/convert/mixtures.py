"""What only the large mixtures' checkpoints have: tables of integers, and scales under other names."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from quantkit.convert.mxfp4 import with_mxfp4
from quantkit.convert.quantized import BY_TENSOR, DecodedWeight, Grid, matrix_shape
from quantkit.convert.weights import FP8, FP8_EXPONENT, NeedlessWeight, Weight, damaged
from quantkit.reference.types import GGMLType, type_named

_SHARD = re.compile(r"(.+)\.shard_\d+\.weight")
_MOST_CONSTANTS = 1024


@dataclass(frozen=True)
class IntegerTable(Weight):
    """Of I32 or I64, which GGUF holds as I32."""

    def check(self, shape: tuple[int, ...], also: str | None = None) -> None:
        Weight(**vars(self)).check_integers(shape, "I64")

    def read_stored(self, start: int, stop: int) -> tuple[NDArray[np.uint8], GGMLType]:
        values = self.read_bytes(start, stop).view(type_named(self.dtype).layout)
        if (values != (narrow := values.astype("<i4"))).any():
            raise damaged(self.path, f"tensor {self.name[:100]!r} holds numbers beyond 32 bits")
        return narrow.view(np.uint8), type_named("I32")


def with_usual_scales(weights: dict[str, Weight]) -> dict[str, Weight]:
    """DeepSeek's `.scale` goes with FP8, or with MXFP4. All shards of Qwen's table in FP8 share one scale."""
    joined = dict(weights)
    for name, codes in weights.items():
        scale_name = name.removesuffix(".weight") + ".scale"
        if name.endswith(".weight") and codes.dtype in (FP8, "I8", "U8") and scale_name in weights:
            scales = joined.pop(scale_name)
            if codes.dtype == FP8:
                joined[f"{name}_scale_inv"] = replace(scales, name=f"{name}_scale_inv")
            else:
                joined[name] = _mxfp4(codes, scales)
        elif (shard := _SHARD.fullmatch(name)) and (shared := weights.get(f"{shard[1]}.weight_scale")):
            codes.check(matrix_shape(codes), also=FP8)
            read = Grid(codes.shape, shared, [BY_TENSOR]).reader(codes.read)
            joined[name] = DecodedWeight.of(name, codes.shape, codes, read)
            joined[shared.name] = NeedlessWeight(**vars(shared))
    return joined


def _mxfp4(codes: Weight, scales: Weight) -> Weight:
    rows, blocks = matrix_shape(scales)
    codes.check_shape((rows, 16 * blocks))
    scales = replace(scales, dtype="U8") if scales.dtype == FP8_EXPONENT else scales
    packed = replace(codes, name=f"{codes.name}_blocks", dtype="U8", shape=(rows, blocks, 16))
    (joined,) = with_mxfp4({packed.name: packed, f"{codes.name}_scales": scales}).values()
    return replace(joined, name=codes.name)


def take_constants(weights: dict[str, Weight], endings: Collection[str]) -> dict[str, list[int]]:
    """Removes the short lists of integers whose names end so, and gives them by that last part."""
    found = {}
    for name in [name for name in weights if name.rpartition(".")[2] in endings]:
        tensor = weights.pop(name)
        shape = (min(max(1, tensor.row_count), _MOST_CONSTANTS),)
        found[name.rpartition(".")[2]] = tensor.integers(shape, "I64").tolist()
    return found
