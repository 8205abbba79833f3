"""Finds each tensor of an architecture's layout among a checkpoint's weights."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from quantkit.convert.mixtures import IntegerTable
from quantkit.convert.weights import NeedlessWeight, Weight
from quantkit.errors import FormatError, UnsupportedError
from quantkit.models.config import MAX_LAYERS
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import EXPERT, SHARD, Part, Presence, Slot, TensorMap

# The modules around the language model, which differ with the class that saved it.
_WRAPPERS = re.compile(r"(?:model\.|language_model\.|text_model\.|backbone\.|bert\.|roberta\.)*")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}  # of BERT's norms
# Older checkpoints saved these, which follow from the configuration.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


@dataclass(frozen=True)
class Run:
    """Evenly spaced rows of a weight, within one matrix: each expert has its own importance."""

    weight: Weight
    rows: range
    transposed: bool = False
    columns: slice | None = None
    """Those to take, before any transposing."""


class Region(NamedTuple):
    """A run's place in its weight."""

    rows: range
    transposed: bool = False
    columns: slice | None = None


@dataclass(frozen=True)
class Match:
    slot: Slot
    runs: list[Run]
    """End to end, they are the tensor."""


def match_weights(weights: dict[str, Weight], layout: TensorMap, config: Settings) -> dict[str, Match]:
    """Every tensor under its GGUF name, in the order of use. None may be missing, misshapen or left over."""
    if layout.block_count > len(weights):
        raise config.damaged(f"it claims {layout.block_count:,} layers for {len(weights):,} tensors")
    named: dict[str, Weight] = {}
    for weight in weights.values():
        name = plain_name(weight.name)
        is_needed = not name.endswith(_DERIVED) and not name.startswith(layout.unused)
        if is_needed and named.setdefault(name, weight) is not weight:
            raise _left_over(weight)

    matches: dict[str, Match] = {}
    placed: set[str] = set()
    for name, prefix, slot in layout.slots():
        source = _source_of(slot, named, prefix)
        # A tied output that has served as the embedding is not stored again.
        is_absent = source is None or named[prefix + _first_name(source)].name in placed
        if is_absent and slot.presence is not Presence.REQUIRED:
            continue
        try:
            runs = list(_runs(named, prefix, source or slot.sources[0], slot))
        except KeyError as error:
            raise FormatError(
                f"{config.path.parent} lacks the tensor for {name} ({error.args[0]}), which its config.json "
                "calls for. Check that all of the model's files are there and come from one source."
            ) from None
        matches[name] = Match(slot, runs)
        placed.update(run.weight.name for run in runs)
    for weight in named.values():
        if weight.name not in placed and not isinstance(weight, NeedlessWeight):
            raise _left_over(weight)
    return matches


def expected_tensors(layout: TensorMap, config: Settings, also: tuple[str, ...] = ()) -> dict[str, Match]:
    """What `match_weights` will find, judged without the weights, and `also`. There are no runs."""
    if layout.block_count > MAX_LAYERS:
        raise config.damaged(f"it claims {layout.block_count:,} layers")
    return {
        name: Match(slot, [])
        for name, _, slot in layout.slots()
        if slot.presence is not Presence.UNLIKELY or name in also
    }


def plain_name(name: str) -> str:
    name = re.sub(r"(?<=LayerNorm\.)(gamma|beta)$", lambda old: _OLD_NAMES[old[0]], name)
    return _WRAPPERS.sub("", name, count=1)


def _source_of(slot: Slot, named: dict[str, Weight], prefix: str) -> str | Part | None:
    """The first that the checkpoint has. Where several have one name, the shape tells."""
    present = [(one, named[name]) for one in slot.sources if (name := prefix + _first_name(one)) in named]
    fitting = (
        one
        for one, weight in present
        if weight is present[0][1] and weight.shape == (one.shape if isinstance(one, Part) else slot.shape)
    )
    return next(fitting, present[0][0]) if present else None


def _first_name(source: str | Part) -> str:
    return source.name if isinstance(source, Part) else source.replace(EXPERT, "0").replace(SHARD, "0")


def _runs(named: dict[str, Weight], prefix: str, source: str | Part, slot: Slot) -> Iterator[Run]:
    shape = slot.source_shape or slot.shape
    if isinstance(source, Part):
        weight = named[prefix + source.name]
        weight.check(source.shape)
        yield from (Run(weight, *region) for region in regions(slot, source, weight.row_count))
        return
    if SHARD in source:
        yield from _shards(named, prefix + source, *shape)
        return
    is_stack = EXPERT in source
    for expert in range(shape[0] if is_stack else 1):
        weight = named[prefix + source.replace(EXPERT, str(expert))]
        weight = IntegerTable(**vars(weight)) if slot.stored == "I32" else weight
        weight.check(shape[1:] if is_stack else shape)
        yield from (Run(weight, *region) for region in regions(slot, source, weight.row_count))


def regions(slot: Slot, source: str | Part, row_count: int) -> Iterator[Region]:
    """What the slot takes, in its order, of one weight with so many rows."""
    if not isinstance(source, Part):
        height = slot.shape[-2] if len(slot.shape) > 2 else row_count
        yield from map(Region, slot.rows or [range(top, top + height) for top in range(0, row_count, height)])
        return
    shape = slot.source_shape or slot.shape
    stride = row_count // math.prod(shape[:-2])
    count = shape[-1] if source.transposed != source.of_columns else shape[-2]
    taken = slice(source.first_row, source.first_row + count * source.step, source.step)
    for start in range(0, row_count, stride):
        matrix = range(start, start + stride)
        rows, columns = (matrix, taken) if source.of_columns else (matrix[taken], None)
        yield Region(rows, source.transposed, columns)


def _shards(named: dict[str, Weight], source: str, rows: int, columns: int) -> Iterator[Run]:
    for number in itertools.count():
        weight = named[source.replace(SHARD, str(number))]
        weight.check((min(max(1, weight.row_count), rows), columns))
        yield Run(weight, range(weight.row_count))
        if not (rows := rows - weight.row_count):
            return


def _left_over(weight: Weight) -> UnsupportedError:
    return UnsupportedError(
        f"{weight.path}: tensor {weight.name[:100]!r} has no place in the model that config.json describes, "
        "and leaving it out could change the results. Use a GGUF file of this model from its publisher."
    )
