"""A file's RoPE as the settings of config.json. `config.py` checks that they give its frequencies again."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.format import GGUFFile
from quantkit.graph.rope import Rope, Scaling
from quantkit.models.config import Config
from quantkit.models.mapping.rope import LOCAL
from quantkit.models.mapping.torch_model import TorchModel
from quantkit.reference.decode import decode

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_LLAMA3_CONTEXT = 8192


def rope_settings(config: Config, described: TorchModel) -> dict[str, Any]:
    """`config` is one that the file's architecture has read."""
    by_kind = {}
    for prefix, rope in described.rotations.items():
        kind = prefix.removesuffix("_")
        own = _local(rope) if kind == LOCAL else _global(config, rope, described.rope_arguments)
        if (part := 2 * len(rope.frequencies) / described.arguments["head_dim"]) < 1:
            own = {"partial_rotary_factor": part} | own
        by_kind[kind] = own
    if not (only := by_kind.get("")):
        return {"rope_parameters": by_kind} if by_kind else {}
    # Readers that know only the older names would silently take a base of 10,000.
    older = {"rope_theta": only["rope_theta"]}
    if only["rope_type"] != "default":
        older["rope_scaling"] = only
    if _ORIGINAL_CONTEXT in described.arguments:
        older[_ORIGINAL_CONTEXT] = only.get(_ORIGINAL_CONTEXT, described.arguments[_ORIGINAL_CONTEXT])
    return {"rope_parameters": only} | older


def _local(rope: Rope) -> dict[str, Any]:
    """It is never scaled, so its slowest pair tells its base."""
    pairs = len(rope.frequencies)
    base = rope.frequencies[-1] ** (-pairs / max(pairs - 1, 1))
    return {"rope_type": "default", "rope_theta": float(np.float32(base))}


def _global(config: Config, rope: Rope, own: dict[str, Any]) -> dict[str, Any]:
    scaling, context = config.scaling, config.count("context_length")
    settings: dict[str, Any] = {"rope_type": "default", "rope_theta": config.base}
    long, short, divisors = (
        _table(config.file, f"rope_{name}") for name in ("factors_long", "factors_short", "freqs")
    )
    if long is not None and short is not None:
        settings |= {
            "rope_type": "longrope",
            "long_factor": long.tolist(),
            "short_factor": short.tolist(),
            "factor": context / scaling.original_context,
            "attention_factor": rope.magnitude,
            _ORIGINAL_CONTEXT: scaling.original_context,
        }
    elif divisors is not None and own.get("rope_type") == "proportional":  # the other pairs never turn
        settings["partial_rotary_factor"] = max(int((divisors == 1).sum()), 1) / len(divisors)
    elif divisors is not None and divisors.max() > 1:
        settings |= _llama3(divisors, config.base, context)
    elif scaling.kind == "yarn":
        settings |= _yarn(scaling)
        if "mscale" not in own and not math.isclose(rope.magnitude, scaling.sharpening()):
            settings["attention_factor"] = rope.magnitude
    elif scaling.factor != 1:
        settings |= {"rope_type": "linear", "factor": scaling.factor}
    return settings | own


def _table(file: GGUFFile, name: str) -> NDArray[np.float32] | None:
    tensor = file.tensors.get(f"{name}.weight")
    return decode(tensor.data, tensor.ggml_type).ravel() if tensor else None


def _yarn(scaling: Scaling) -> dict[str, Any]:
    ramp = {key: getattr(scaling, key) for key in ("beta_fast", "beta_slow", "truncate")}
    unusual = {key: value for key, value in ramp.items() if value != getattr(Scaling, key)}
    return {
        "rope_type": "yarn",
        "factor": scaling.factor,
        _ORIGINAL_CONTEXT: scaling.original_context,
    } | unusual


def _llama3(divisors: NDArray[np.float32], base: float, context: int) -> dict[str, Any]:
    """The file has only the resulting table, to which the ramp's ends are fitted.

    They count in turns within the original context, so any such context would give the same table.
    """
    original = _LLAMA3_CONTEXT if context > _LLAMA3_CONTEXT else max(context // 2, 1)
    factor, pairs = float(divisors.max()), np.arange(len(divisors))
    turns = original * base ** (-pairs / len(pairs)) / (2 * math.pi)
    kept = (factor / divisors.astype(np.float64) - 1) / (factor - 1)
    low, width = 1.0, 3.0
    if (on_ramp := (divisors > 1) & (divisors < factor)).sum() > 1 and np.ptp(kept[on_ramp]):
        width, low = np.abs(np.polyfit(kept[on_ramp], turns[on_ramp], 1))  # another table fails the check
    ends = {"low_freq_factor": float(f"{low:.5g}"), "high_freq_factor": float(f"{low + width:.5g}")}
    return {"rope_type": "llama3", "factor": factor, _ORIGINAL_CONTEXT: original} | ends
