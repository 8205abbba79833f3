"""How a checkpoint's weights are quantized, from its `quantization_config`."""

import os
from collections.abc import Callable
from functools import partial

from quantkit.convert.folder import HADAMARD_MANIFEST, QUANT_CONFIG
from quantkit.convert.mxfp4 import with_mxfp4
from quantkit.convert.packed import Packing, with_packed
from quantkit.convert.quantized import BY_CHANNEL, BY_TENSOR, Block
from quantkit.convert.scaled import Scaling, with_scales
from quantkit.convert.weights import Weight
from quantkit.errors import UnsupportedError
from quantkit.models.mapping.settings import Settings, read_settings

Scheme = Callable[[dict[str, Weight]], dict[str, Weight]]
"""Joins the tensors of each quantized matrix into one weight, which reads as floats."""

_COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
)


def read_scheme(config: Settings) -> Scheme:
    nvidia = read_settings(config.path.with_name(QUANT_CONFIG), optional=True)
    if algorithm := nvidia.section("quantization").get("quant_algo", str, None):
        raise _quantized(nvidia, f"ModelOpt's {algorithm}")
    if isinstance(mlx := config.values.get("quantization"), dict) and "bits" in mlx:
        raise _quantized(config, "MLX")
    if os.path.lexists(manifest := config.path.with_name(HADAMARD_MANIFEST)):
        raise Settings(manifest, {}).unsupported("rotated weights")
    scheme = config.section(
        "quantization_config" if "quantization_config" in config.values else "compression_config"
    )
    if not scheme.values:
        return dict
    method = scheme.get("quant_method", str, "an unnamed method")
    if method.lower() not in _METHODS:
        raise _quantized(config, method)
    return _METHODS[method.lower()](scheme)


def _quantized(config: Settings, method: str) -> UnsupportedError:
    return UnsupportedError(
        f"{config.path} says that the weights are already quantized, with {method[:60]}. "
        "Use the original checkpoint, or one in FP8, GPTQ, AWQ or compressed-tensors."
    )


def _fp8(scheme: Settings) -> Scheme:
    scheme.require_neutral({"fmt": ("e4m3", "float8_e4m3fn")})
    if "weight_block_size" in scheme.values:
        return partial(with_scales, scaling=Scaling([_block(scheme, "weight_block_size")]))
    return partial(with_scales, scaling=Scaling([BY_TENSOR, BY_CHANNEL]))


def _block(scheme: Settings, key: str) -> Block:
    match scheme.get(key, list):
        case [int(rows), int(columns)] if min(rows, columns) > 0 and max(rows, columns) < 2**31:
            return rows, columns
    raise scheme.damaged(f"{key!r} should be two positive whole numbers")


def _compressed_tensors(scheme: Settings) -> Scheme:
    """Each matrix's tensors show which of the groups of settings it has, so their targets are not read."""
    scheme.require_neutral({"transform_config": ({},), "moe_sparsity_config": ({},)})
    scheme.section("sparsity_config").require_neutral({"format": ("dense",)})
    groups = scheme.section("config_groups")
    blocks, bits, symmetric = [], [], []
    for group in map(groups.section, groups.values):
        if not (weights := group.section("weights")).values:
            continue
        if (form := group.get("format", str, None) or scheme.get("format", str)) not in _COMPRESSED_FORMATS:
            raise scheme.unsupported(f"the format {form[:40]!r}")
        weights.require_neutral({"num_bits": tuple(range(1, 9)), "type": ("int", "float")})
        blocks.append(_strategy(weights))
        bits.append(weights.get("num_bits", int, 8))
        symmetric.append(weights.get("symmetric", bool, True))
    return partial(with_scales, scaling=Scaling(blocks or [BY_TENSOR], bits, not any(symmetric)))


def _strategy(weights: Settings) -> Block:
    size = _group_size(weights)
    usual = "group" if size else "channel" if "group_size" in weights.values else "tensor"
    match strategy := weights.get("strategy", str, usual).lower():
        case "tensor":
            return BY_TENSOR
        case "channel":
            return BY_CHANNEL
        case "group" | "tensor_group":
            return 1, weights.get("group_size", int)
        case "block":
            return _block(weights, "block_structure")
    raise weights.unsupported(f"the strategy {strategy[:40]!r}")


def _group_size(scheme: Settings, usual: int | None = None) -> int | None:
    return None if scheme.values.get("group_size") == -1 else scheme.get("group_size", int, usual)


def _layout(scheme: Settings, keys: tuple[str, ...], known: tuple[str, ...]) -> str:
    """Writers differ in the key that they state it under."""
    names = [scheme.get(key, str).lower() for key in keys if key in scheme.values] or [known[0]]
    if strays := [name for name in names if name not in known]:
        raise scheme.unsupported(f"the layout {strays[0][:40]!r}")
    return names[0]


def _gptq(scheme: Settings) -> Scheme:
    scheme.require_neutral(
        {
            "bits": (2, 3, 4, 8),
            "is_marlin_format": (False,),
            "pack_dtype": ("int32",),
            "rotation": (),
            "adapter": (),
        }
    )
    is_first = _layout(scheme, ("checkpoint_format", "format"), ("gptq", "gptq_v2")) == "gptq"
    return partial(with_packed, packing=Packing(False, _group_size(scheme, 128), zeros_less_one=is_first))


def _awq(scheme: Settings) -> Scheme:
    scheme.require_neutral({"bits": (4,), "zero_point": (True,)})
    _layout(scheme, ("version", "checkpoint_format", "format"), ("gemm",))
    if scheme.values.get("backend") == "llm-awq":
        raise scheme.unsupported("the layout of llm-awq")
    return partial(with_packed, packing=Packing(True, _group_size(scheme, 128)))


_METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": lambda scheme: with_mxfp4,
}
