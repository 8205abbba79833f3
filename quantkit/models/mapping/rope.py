"""Rotary position settings, from `rope_theta` and `rope_scaling` or from the newer `rope_parameters`."""

import math

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from quantkit.models.mapping.settings import Settings

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL_CONTEXT}
# llama.cpp reads none of these from these files, and always computes with these values.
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
    "longrope": {"factor", "attention_factor", "long_factor", "short_factor"},
    "proportional": set(),
}
_OLDER_NAMES = {"mrope": "default", "su": "longrope"}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
RAMP = ("beta_fast", "beta_slow", "truncate")
"""The keys of YaRN that quantkit follows. llama.cpp follows some of them in some architectures."""


def add_rope(
    config: Settings,
    writer: GGUFWriter,
    head_size: int,
    *,
    also: tuple[str, ...] = (),
    may_be_partial: bool = False,
    scales_scores: bool = False,
    sections: tuple[int, ...] = (),
    interleaved: bool = True,
    handles: tuple[str, ...] = (),
) -> Settings:
    """Add the metadata, and return the settings in one spelling.

    `also` names kinds of scaling that the caller deals with. `scales_scores` is for DeepSeek's YaRN.
    `sections` is the default of a model that also places images, by M-RoPE. `handles` names further keys that
    the caller deals with, and those of RAMP that may have any value.
    """
    rope = _read_rope(config)
    kind = rope.get("rope_type", str)
    if kind not in ("default", "linear", "yarn", *also):
        raise rope.unsupported(f"RoPE scaling of type {kind[:40]!r}")
    known = _COMMON_KEYS | _KEYS_OF_KIND[kind] | ({"mscale", "mscale_all_dim"} if scales_scores else set())
    known |= {"mrope_section", "mrope_interleaved"} if sections else set()
    rope.require_neutral(dict.fromkeys(sorted(rope.values.keys() - known - {*handles}), ()))
    if not may_be_partial:
        rope.require_neutral({"partial_rotary_factor": (1,)})
    rotated = head_size if kind == "proportional" else _rotated(rope, head_size)

    writer.add_rope_freq_base(rope.get("rope_theta", float))
    writer.add_rope_dimension_count(rotated)
    if sections:
        writer.add_rope_dimension_sections(_sections(rope, sections, rotated // 2 * interleaved))
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope.get("factor", float))
    if kind == "yarn":
        _add_yarn(rope, writer, scales_scores, handles)
    elif scales_scores and kind != "default":  # readers would scale the scores as for YaRN
        raise rope.unsupported(f"RoPE scaling of type {kind!r}")
    return rope


def _sections(rope: Settings, default: tuple[int, ...], pairs: int) -> list[int]:
    """Pairs take turns among time, row and column. llama.cpp does not rotate one that finds no place.

    So only the publisher's own sections may leave one without.
    """
    match sections := rope.get("mrope_section", list, list(default)):
        case [int(time), int(rows), int(columns), *rest] if rest in ([], [0]):
            if min(sections) >= 0 and 0 < sum(sections) < 2**31:
                places = (pair % sum(sections) for pair in range(pairs))
                if (time, rows, columns) == default or all(n // 3 < sections[n % 3] for n in places):
                    return [time, rows, columns, 0]
    raise rope.unsupported(f"mrope_section = {sections!r:.60}")


def _read_rope(config: Settings) -> Settings:
    shared = {key: config.values.get(key) for key in _COMMON_KEYS - {"type", "rope_type"}}
    newer, older = config.section("rope_parameters").values, config.section("rope_scaling").values
    # As in transformers, rope_scaling wins: it is what model cards tell users to add.
    given = older or newer
    rope = Settings(config.path, shared | {key: newer[key] for key in shared if key in newer} | given)
    context = config.get("max_position_embeddings", int, 2048)
    kind = rope.get("rope_type", str, rope.get("type", str, "default")).lower()
    return rope.changed(
        {
            "rope_type": _OLDER_NAMES.get(kind, kind),
            "rope_theta": rope.get("rope_theta", float, 10000.0),
            _ORIGINAL_CONTEXT: rope.get(_ORIGINAL_CONTEXT, int, context),
        }
    )


def _add_yarn(rope: Settings, writer: GGUFWriter, scales_scores: bool, handles: tuple[str, ...]) -> None:
    rope.require_neutral({key: usual for key, usual in _YARN_NEUTRAL.items() if key not in handles})
    if not rope.get("truncate", bool, True):
        writer.add_bool(f"{writer.arch}.rope.scaling.yarn_truncate", False)
    writer.add_rope_scaling_orig_ctx_len(rope.get(_ORIGINAL_CONTEXT, int))
    if "beta_fast" in rope.values:
        writer.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast", float))
    if "beta_slow" in rope.values:
        writer.add_rope_scaling_yarn_beta_slow(rope.get("beta_slow", float))
    magnitude = 1 + 0.1 * math.log(rope.get("factor", float))
    if scales_scores:
        # One key scales the whole score and leaves the rotation's magnitude at 1, as two equal values do.
        if not rope.values.get("mscale") or rope.values["mscale"] != rope.values.get("mscale_all_dim"):
            raise rope.unsupported("YaRN without equal values of mscale and mscale_all_dim")
        writer.add_rope_scaling_yarn_log_mul(0.1 * rope.get("mscale_all_dim", float))
        magnitude = 1
    if not math.isclose(stated := rope.get("attention_factor", float, magnitude), magnitude, rel_tol=1e-4):
        if "attention_factor" not in handles:
            rope.require_neutral({"attention_factor": ()})
        writer.add_rope_scaling_attn_factors(stated / magnitude)


def ropes_by_kind(config: Settings, writer: GGUFWriter, local_size: int) -> Settings:
    """Add the unscaled RoPE of the windowed blocks, and give the settings for `add_rope` of the rest."""
    parameters = config.section("rope_parameters")
    parameters.require_neutral(
        dict.fromkeys(parameters.values.keys() - {LOCAL, GLOBAL, _ORIGINAL_CONTEXT}, ())
    )
    if (local := parameters.section(LOCAL)).values:
        local.require_neutral({"rope_type": ("default",), "type": ("default",)})
        writer.add_rope_freq_base_swa(local.get("rope_theta", float))
        writer.add_rope_dimension_count_swa(_rotated(local, local_size))
    return config.changed({"rope_parameters": parameters.get(GLOBAL, dict)})


def _rotated(rope: Settings, head_size: int) -> int:
    rotated = int(head_size * rope.get("partial_rotary_factor", float, 1.0))
    if rotated % 2 or not 0 < rotated <= head_size <= 1 << 16:
        raise rope.damaged(f"{rotated} values of a head of {head_size} cannot be rotated in pairs")
    return rotated


def llama3_divisors(rope: Settings, head_size: int) -> NDArray[np.float32] | None:
    """Pairs that turn often within the original context keep their speed; slow ones get all of `factor`."""
    if rope.get("rope_type", str) != "llama3":
        return None
    base, factor = rope.get("rope_theta", float), rope.get("factor", float)
    original_context = rope.get(_ORIGINAL_CONTEXT, int)
    low, high = rope.get("low_freq_factor", float, 1.0), rope.get("high_freq_factor", float, 4.0)
    if high < low:
        raise rope.damaged("high_freq_factor is below low_freq_factor")
    turns = original_context * base ** (-np.arange(0, head_size, 2) / head_size) / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > high).astype(np.float64)
    divisors: NDArray[np.float32] = (1 / (kept + (1 - kept) / factor)).astype(np.float32)
    return divisors
