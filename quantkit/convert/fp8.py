"""FP8 checkpoints with one scale for each block of a matrix, as DeepSeek and Qwen publish them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.convert.folder import QUANT_CONFIG
from quantkit.convert.weights import FP8, FP8_EXPONENT, Weight
from quantkit.errors import FormatError, UnsupportedError
from quantkit.models.mapping.settings import Settings, read_settings

Block = tuple[int, int]
_SCALES = "_scale_inv"  # the name notwithstanding, values are multiplied by them


def read_block_size(config: Settings) -> Block | None:
    """None for an unquantized checkpoint. Every other scheme is refused."""
    nvidia = read_settings(config.path.with_name(QUANT_CONFIG), optional=True)
    if algorithm := nvidia.section("quantization").get("quant_algo", str, None):
        raise _quantized(nvidia, f"ModelOpt's {algorithm}")
    if isinstance(mlx := config.values.get("quantization"), dict) and "bits" in mlx:
        raise _quantized(config, "MLX")
    scheme = config.section("quantization_config")
    if not scheme.values:
        return None
    method = scheme.get("quant_method", str, "an unnamed method")
    if method.lower() != "fp8":
        raise _quantized(config, method)
    if "weight_block_size" not in scheme.values:
        raise _quantized(config, "fp8 without blocks")
    scheme.require_neutral({"fmt": ("e4m3", "float8_e4m3fn"), "activation_scheme": ("dynamic",)})
    match scheme.get("weight_block_size", list):
        case [int(rows), int(columns)] if min(rows, columns) > 0 and max(rows, columns) < 2**31:
            return rows, columns
    raise scheme.damaged("'weight_block_size' should be two positive whole numbers")


def _quantized(config: Settings, method: str) -> UnsupportedError:
    return UnsupportedError(
        f"{config.path} says that the weights are already quantized, with {method[:60]}. "
        "Use the original checkpoint, in F32, F16, BF16 or block-scaled FP8."
    )


@dataclass(frozen=True)
class ScaledWeight(Weight):
    scales: Weight
    block: Block

    def check(self, shape: tuple[int, ...], also: str | None = None) -> None:
        super().check(shape, also=FP8)
        *stack, rows, columns = shape
        blocks = (math.ceil(rows / self.block[0]), math.ceil(columns / self.block[1]))
        self.scales.check((*stack, *blocks), also=FP8_EXPONENT)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        matrices, rows = np.divmod(np.arange(start, stop), self.shape[-2])
        scale_rows = matrices * self.scales.shape[-2] + rows // self.block[0]
        first = int(scale_rows[0])
        scales = self.scales.read(first, int(scale_rows[-1]) + 1)
        values = super().read(start, stop)
        with np.errstate(over="ignore", invalid="ignore"):  # the encoder reports what is not finite
            values *= scales[:, np.arange(self.shape[-1]) // self.block[1]][scale_rows - first]
        return values


def with_scales(weights: dict[str, Weight], block: Block) -> dict[str, Weight]:
    """Join each FP8 matrix and its scales into one weight."""
    joined = dict(weights)
    for name, weight in weights.items():
        if weight.dtype == FP8 and len(weight.shape) > 1:
            if (scales := joined.pop(name + _SCALES, None)) is None:
                raise FormatError(
                    f"{weight.path}: the FP8 tensor {name[:100]!r} has no {_SCALES} tensor. "
                    "Check that all of the model's files are there and come from one source."
                )
            joined[name] = ScaledWeight(**vars(weight), scales=scales, block=block)
    return joined
