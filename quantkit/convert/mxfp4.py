"""gpt-oss's experts, whose `_blocks` and `_scales` hold what GGUF's MXFP4 does, in another order."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.convert.quantized import Parts, unpacked
from quantkit.convert.weights import Weight, damaged
from quantkit.reference.decode import decode
from quantkit.reference.types import GGMLType, type_named

_MXFP4 = type_named("MXFP4")
_CODE_BYTES = 16


@dataclass(frozen=True)
class RepackedWeight(Weight):
    codes: Weight
    scales: Weight

    def check(self, shape: tuple[int, ...], also: str | None = None) -> None:
        self.check_shape(shape)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        return decode(*self.read_stored(start, stop))

    def read_stored(self, start: int, stop: int) -> tuple[NDArray[np.uint8], GGMLType]:
        """A checkpoint's byte holds neighbours, and GGUF's holds values half a block apart."""
        blocks = self.scales.shape[-1]
        pairs = self.codes.read_bytes(start * blocks, stop * blocks).reshape(-1, _CODE_BYTES)
        first, second = np.hsplit(unpacked(pairs, 4, 2 * _CODE_BYTES), 2)
        data = np.hstack([self.scales.read_bytes(start, stop).reshape(-1, 1), first | second << 4])
        return data.reshape(stop - start, -1), _MXFP4


def with_mxfp4(weights: dict[str, Weight]) -> dict[str, Weight]:
    """Join each stack's two tensors into one weight, which keeps the name of its blocks."""
    joined = dict(weights)
    for name in [name for name in weights if name.endswith("_blocks")]:
        codes, scales = (
            weights[name],
            Parts(joined, weights[name], name.removesuffix("blocks")).take("scales"),
        )
        if len(scales.shape) < 2 or min(scales.shape) < 1:
            raise damaged(scales.path, f"tensor {scales.name[:100]!r} has shape {list(scales.shape)}")
        scales.check(scales.shape, also="U8")
        codes.check((*scales.shape, _CODE_BYTES), also="U8")
        if (codes.dtype, scales.dtype) != ("U8", "U8"):
            raise damaged(codes.path, f"tensor {name[:100]!r} and its scales should hold bytes")
        shape = (*scales.shape[:-1], scales.shape[-1] * _MXFP4.block_size)
        joined[name] = RepackedWeight(
            codes.file, name, "MXFP4", shape, codes.start, codes.stop, codes, scales
        )
    return joined
