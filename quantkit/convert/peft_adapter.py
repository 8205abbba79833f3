"""Reads a PEFT adapter for a GGUF model, whose checkpoint is not at hand.

It is merged into stand-ins for the checkpoint's weights, which finds each tensor's place. The factors then go
through the same reorderings as their matrix did in conversion.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray

from quantkit.convert.adapter import Adapter
from quantkit.convert.changes import EMBEDDING, OUTPUT, Changes, Floats, Update, misfit, needs_merging
from quantkit.convert.families import family_of
from quantkit.convert.folder import CONFIG
from quantkit.convert.lora import merged
from quantkit.convert.matching import Match, Run, match_weights
from quantkit.convert.merged_weights import LowRank, MergedWeight
from quantkit.convert.tensors import matched_pieces
from quantkit.convert.weights import Weight
from quantkit.errors import Error, UnsupportedError
from quantkit.format import GGUFFile
from quantkit.format.tensor import MadeTensor
from quantkit.format.watching import WatchedFile
from quantkit.models import architectures, part_of
from quantkit.models.mapping.settings import Settings, read_settings
from quantkit.models.mapping.slots import EXPERT, Part, Presence, TensorMap
from quantkit.notices import no_notices
from quantkit.reference.decode import decode
from quantkit.runtime.engine import Engine
from quantkit.runtime.options import settings


@dataclass(frozen=True)
class _StandIn(Weight):
    """Its values are unknown, so they equal nothing."""

    def check(self, shape: tuple[int, ...], also: str | None = None) -> None:
        pass

    def read(self, start: int, stop: int) -> Floats:
        return np.full((stop - start, self.row_size), np.nan, np.float32)


def read_peft_adapter(adapter: Adapter, model: GGUFFile) -> Changes:
    origin = adapter.path.parent
    if adapter.is_dora:
        raise needs_merging(origin, "DoRA", checkpoint=True)
    config, layout = _layout(adapter, model)
    file = WatchedFile(adapter.weights_file())
    before = {name: _StandIn(file, name, "F32", shape, 0, 0) for name, shape in _sources(layout, model)}
    is_tied = OUTPUT not in model.tensors
    after = merged(dict(before), adapter, is_tied, layout.unused)
    for name in before.keys() & after.keys():
        if (shape := after[name].shape) != before[name].shape:
            raise misfit(origin, model, f"its {name} is {list(shape)}, not {list(before[name].shape)}")
    changes, matches = Changes(), match_weights(after, layout, config)
    for name, match in matches.items():
        if not all(isinstance(run.weight, _StandIn) for run in match.runs):
            _add(changes, name, match, origin)
    replaced = {tensor.name for tensor, _ in changes.whole}
    if is_tied and OUTPUT in matches and EMBEDDING in replaced and OUTPUT not in replaced:
        table = model.tensors[EMBEDDING]  # the head keeps it
        changes.whole.append((MadeTensor(OUTPUT, table.shape, lambda: table.data, table.type), origin))
    return changes


def _add(changes: Changes, name: str, match: Match, origin: Path) -> None:
    slot, weight = match.slot, match.runs[0].weight
    is_recast = bool(slot.adjust or match.runs[0].transposed or match.runs[0].columns)
    if len(slot.shape) > 2:
        raise needs_merging(
            origin, f"changes to a stack of experts, heads or streams ({name})", checkpoint=True
        )
    while isinstance(weight, MergedWeight):
        change = weight.change
        if not (weight.base and isinstance(change, LowRank)) or is_recast:
            raise needs_merging(origin, f"a change to {name} that is no plain LoRA", checkpoint=True)
        changes.updates.append(_update(name, match, change, origin))
        weight = weight.base
    if not isinstance(weight, _StandIn):
        whole = Match(slot, [replace(run, weight=weight) for run in match.runs])
        type_name = "F32" if is_recast else weight.dtype
        changes.whole.append((MadeTensor(name, slot.shape, partial(_stored, whole), type_name), origin))


def _update(name: str, match: Match, change: LowRank, origin: Path) -> Update:
    a, b, rank, slot = change.a, change.b, change.a.shape[0], match.slot
    rows, columns = (1, *slot.shape)[-2:]
    if change.is_table:
        left, right = (lambda: a.read(0, rank).T[:rows]), (lambda: b.read(0, columns).T)
    else:
        of_rows = replace(slot, shape=(rows, rank), columns=())
        of_columns = replace(slot, shape=(rank, columns), rotary_head_size=None)
        left = partial(_floats, Match(of_rows, [replace(run, weight=b) for run in match.runs]))
        right = partial(_floats, Match(of_columns, [Run(a, range(rank))]))
    return Update(name, (rows, columns), rank, left, right, change.scale, origin)


def _stored(match: Match) -> NDArray[np.uint8]:
    return np.concatenate([piece.read()[0] for piece in matched_pieces(match)])


def _floats(match: Match) -> Floats:
    return np.concatenate([decode(*piece.read()) for piece in matched_pieces(match)])


def _sources(layout: TensorMap, model: GGUFFile) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The names and shapes of a checkpoint that would convert to the model."""
    for name, prefix, slot in layout.slots():
        if slot.presence is not Presence.REQUIRED and name not in model.tensors:
            continue
        source = slot.sources[0]
        shape = slot.source_shape or slot.shape
        if isinstance(source, Part):
            yield prefix + source.name, source.shape
        elif EXPERT in source:
            yield from ((prefix + source.replace(EXPERT, str(n)), shape[1:]) for n in range(shape[0]))
        else:
            yield prefix + source, shape


def _layout(adapter: Adapter, model: GGUFFile) -> tuple[Settings, TensorMap]:
    """From the first configuration that describes the file."""
    with no_notices():
        for stated in _configurations(adapter, model):
            with suppress(Error):
                architecture, family, config = family_of(stated)
                layout = family.describe(config, GGUFWriter(None, architecture))
                if architecture == model.architecture and _describes(layout, model):
                    return config, layout
    raise UnsupportedError(
        f"quantkit cannot tell how {model.path} was converted, which it must know to apply the adapter in "
        f"{adapter.path.parent}. Put the {CONFIG} of that model in the adapter's folder."
    )


def _describes(layout: TensorMap, model: GGUFFile) -> bool:
    sizes = {name: math.prod(slot.shape) for name, _, slot in layout.slots()}
    return all(sizes.get(name, tensor.size) == tensor.size for name, tensor in model.tensors.items())


def _configurations(adapter: Adapter, model: GGUFFile) -> Iterator[Settings]:
    folder, architecture = adapter.path.parent, model.architecture or ""
    if os.path.lexists(folder / CONFIG):
        yield read_settings(folder / CONFIG)
    if architecture not in set(architectures("torch_config")) & set(architectures("checkpoint")):
        return
    decoder = Engine(model, settings.Settings(device="cpu")).architecture
    with suppress(Error):
        described = part_of(architecture, "torch_config").describe(model, decoder)
        as_saved = json.loads(json.dumps(dict(described.arguments), default=lambda value: value.tolist()))
        own = (kind for family in part_of(architecture, "checkpoint").FAMILIES for kind in family.model_types)
        for model_type in dict.fromkeys((described.model_type, *own)):
            yield Settings(model.path, {**as_saved, "model_type": model_type})
