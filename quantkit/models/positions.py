"""RoPE beyond one table for all blocks: that of windowed blocks, and pairs that follow an image's axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.graph.rope import Rope, Scaling
from quantkit.models.config import Config

WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
SECTIONS = "rope.dimension_sections"
_UNSCALED = Scaling("none", 1.0, 1)


@dataclass(frozen=True)
class Windows:
    """Local blocks see only the last `size` positions, and have their own RoPE. With 0, none is local."""

    size: int
    is_local: Sequence[bool]
    rope: Rope


def unscaled_rope(config: Config, usual: Rope, head_size: int, base: float | None = None) -> Rope:
    """For local blocks that neither the file's scaling nor any option changes."""
    base = config.stored_base("rope.freq_base_swa", base or config.stored_base("rope.freq_base"))
    return _local_rope(config, usual, head_size, base, _UNSCALED)


def scaled_rope(config: Config, usual: Rope, head_size: int) -> Rope:
    """For local blocks that are scaled with the others."""
    if not config.has("rope.freq_base_swa") and not config.has("rope.dimension_count_swa"):
        return usual
    base = config.stored_base("rope.freq_base_swa", config.base)
    return _local_rope(config, usual, head_size, base, config.scaling)


def _local_rope(config: Config, usual: Rope, head_size: int, base: float, scaling: Scaling) -> Rope:
    pairs = config.rotated_pairs("rope.dimension_count_swa", 2 * len(usual.frequencies), head_size)
    magnitude = config.number("rope.scaling.attn_factor", 1.0)
    return replace(Rope.scaled(base, np.ones(pairs, np.float32), scaling, magnitude), neox=usual.neox)


def sections_of(config: Config) -> list[int]:
    """How many pairs turn by time, row and column; or nothing, for a model of text alone."""
    config.alias(SECTIONS, "rope.mrope_section")  # Ollama's name
    match config.file.metadata.get(config.whole_name(SECTIONS), [0, 0, 0]):
        case [int(time), int(rows), int(columns), *rest] if (
            rest in ([], [0]) and min(time, rows, columns) >= 0
        ):
            return [time, rows, columns] if time and rows else []
    raise config.invalid(SECTIONS, "three counts and a zero")


def with_axes(config: Config, rope: Rope, *, interleaved: bool) -> Rope:
    """The axes have a run of pairs each, or take turns. A pair that then finds no place follows time."""
    if not (sections := sections_of(config)):
        return rope
    config.expect("rope.section_order", "tyxz")
    places = [pair % sum(sections) for pair in range(len(rope.frequencies))]
    if interleaved:
        axes = (place % 3 if place // 3 < sections[place % 3] else 0 for place in places)
    else:
        axes = ((place >= sections[0]) + (place >= sum(sections[:2])) for place in places)
    return replace(rope, axes=tuple(axes))
