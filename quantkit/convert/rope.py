"""Rotary position settings, from `rope_theta` and `rope_scaling` or from the newer `rope_parameters`."""

import math

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from quantkit.convert.settings import Settings

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL_CONTEXT}
# llama.cpp reads none of these from a llama file, and always computes with these values.
_YARN_NEUTRAL: dict[str, tuple[object, ...]] = {
    "beta_fast": (32,),
    "beta_slow": (1,),
    "extrapolation_factor": (1,),
    "attn_factor": (1,),
    "truncate": (True,),
    "finetuned": (True, False),
}
_KEYS_OF_KIND = {
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor", "attention_factor", *_YARN_NEUTRAL},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
}


def add_rope(config: Settings, writer: GGUFWriter, head_size: int) -> NDArray[np.float32] | None:
    """Add the metadata, and return the divisors of the frequencies if the scaling needs them."""
    shared = {key: config.values.get(key) for key in _COMMON_KEYS - {"type", "rope_type"}}
    newer, older = config.section("rope_parameters").values, config.section("rope_scaling").values
    # As in transformers, rope_scaling wins: it is what model cards tell users to add.
    given = older or newer
    rope = Settings(config.path, shared | {key: newer[key] for key in shared if key in newer} | given)
    kind = rope.get("rope_type", str, rope.get("type", str, "default")).lower()
    if kind not in _KEYS_OF_KIND:
        raise rope.unsupported(f"RoPE scaling of type {kind[:40]!r}")
    unknown = sorted(set(rope.values) - _COMMON_KEYS - _KEYS_OF_KIND[kind])
    rope.require_neutral({"partial_rotary_factor": (1,), **dict.fromkeys(unknown, ())})

    base = rope.get("rope_theta", float, 10000.0)
    writer.add_rope_freq_base(base)
    writer.add_rope_dimension_count(head_size)
    if kind == "default":
        return None
    factor = rope.get("factor", float)
    original_context = rope.get(_ORIGINAL_CONTEXT, int, config.get("max_position_embeddings", int, 2048))
    if kind == "llama3":
        return _llama3_divisors(rope, base, factor, original_context, head_size)
    writer.add_rope_scaling_type(RopeScalingType(kind))
    writer.add_rope_scaling_factor(factor)
    if kind == "yarn":
        rope.require_neutral(_YARN_NEUTRAL)
        usual = 1 + 0.1 * math.log(factor)
        if not math.isclose(rope.get("attention_factor", float, usual), usual, rel_tol=1e-4):
            rope.require_neutral({"attention_factor": ()})
        writer.add_rope_scaling_orig_ctx_len(original_context)
    return None


def _llama3_divisors(
    rope: Settings, base: float, factor: float, original_context: int, head_size: int
) -> NDArray[np.float32]:
    """Pairs that turn often within the original context keep their speed; slow ones get all of `factor`."""
    low, high = rope.get("low_freq_factor", float, 1.0), rope.get("high_freq_factor", float, 4.0)
    if high < low:
        raise rope.damaged("high_freq_factor is below low_freq_factor")
    turns = original_context * base ** (-np.arange(0, head_size, 2) / head_size) / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > high).astype(np.float64)
    divisors: NDArray[np.float32] = (1 / (kept + (1 - kept) / factor)).astype(np.float32)
    return divisors
