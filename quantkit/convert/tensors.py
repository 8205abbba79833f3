"""Matches a checkpoint's weights to an architecture's layout, and encodes them piece by piece."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from gguf import MODEL_ARCH, MODEL_TENSOR, TENSOR_NAMES, get_tensor_name_map
from numpy.typing import NDArray

from quantkit.convert.architecture import Layout, Slot
from quantkit.convert.settings import Settings
from quantkit.convert.weights import Weight
from quantkit.errors import FormatError, NumericError, UnsupportedError
from quantkit.format import TensorSource
from quantkit.quantizer.encoders import encode
from quantkit.quantizer.recipes import Recipe, fitting_type
from quantkit.reference.types import GGMLType, type_named

_PIECE_VALUES = 1 << 20
_EMBEDDING = f"{TENSOR_NAMES[MODEL_TENSOR.TOKEN_EMBD]}.weight"
_OUTPUT = f"{TENSOR_NAMES[MODEL_TENSOR.OUTPUT]}.weight"
# Older checkpoints saved these, which follow from the configuration.
_DERIVED = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached")


@dataclass(frozen=True)
class Match:
    weight: Weight
    slot: Slot


def match_weights(
    weights: dict[str, Weight], architecture: MODEL_ARCH, layout: Layout, config: Settings
) -> dict[str, Match]:
    """Every weight under its GGUF name, in the order of use. None may be missing, misshapen or left over."""
    folder = config.path.parent
    if layout.block_count > len(weights):
        raise config.damaged(f"it claims {layout.block_count:,} layers for {len(weights):,} tensors")
    name_map = get_tensor_name_map(architecture, layout.block_count)
    unplaced: dict[str, Weight] = {}
    for source, weight in weights.items():
        if not source.endswith(_DERIVED):
            name = name_map.get_name(source, try_suffixes=(".weight", ".bias"))
            if name is None or unplaced.setdefault(name, weight) is not weight:
                raise _left_over(weight)
    may_be_tied = config.get("tie_word_embeddings", bool, True)
    if config.get("tie_word_embeddings", bool, False) and _OUTPUT in unplaced and _EMBEDDING not in unplaced:
        unplaced[_EMBEDDING] = unplaced.pop(_OUTPUT)  # a tied pair is saved under either name

    matches = {}
    for stem, slot in _slots(layout):
        name = f"{stem}.weight"
        if name in unplaced:
            matches[name] = Match(unplaced.pop(name), slot)
            matches[name].weight.check(slot.shape)
        elif name != _OUTPUT or not may_be_tied:
            raise FormatError(
                f"{folder} lacks the tensor for {name}, which its config.json calls for. "
                "Check that all of the model's files are there and come from one source."
            )
        if slot.may_have_bias and (name := f"{stem}.bias") in unplaced:
            matches[name] = Match(unplaced.pop(name), slot)
            matches[name].weight.check(slot.shape[:1])
    if unplaced:
        raise _left_over(next(iter(unplaced.values())))
    return matches


def _slots(layout: Layout) -> Iterator[tuple[str, Slot]]:
    for kind, slot in layout.outer.items():
        yield TENSOR_NAMES[kind], slot
    for block in range(layout.block_count):
        for kind, slot in layout.block.items():
            yield TENSOR_NAMES[kind].format(bid=block), slot


def _left_over(weight: Weight) -> UnsupportedError:
    return UnsupportedError(
        f"{weight.path}: tensor {weight.name[:100]!r} has no place in the model that config.json describes, "
        "and leaving it out could change the results. Use a GGUF file of this model from its publisher."
    )


def tensor_sources(matches: dict[str, Match], layout: Layout, recipe: Recipe) -> list[TensorSource]:
    sources = [
        TensorSource(f"{TENSOR_NAMES[kind]}.weight", type_named("F32"), values.shape, [values].copy)
        for kind, values in layout.computed.items()
    ]
    output = _OUTPUT if _OUTPUT in matches else _EMBEDDING
    fallbacks: dict[tuple[str, int, str], list[str]] = {}
    for name, match in matches.items():
        shape = match.weight.shape
        wanted = recipe.wanted_type(shape, is_output=name == output)
        chosen = fitting_type(wanted, shape[-1])
        if chosen is not wanted:
            fallbacks.setdefault((wanted.name, shape[-1], chosen.name), []).append(name)
        sources.append(TensorSource(name, chosen, shape, partial(_encoded_pieces, match, chosen)))
    for (wanted_name, columns, chosen_name), names in fallbacks.items():
        logging.getLogger("quantkit").warning(
            f"{wanted_name} blocks do not divide rows of {columns}, so these fall back to {chosen_name}: "
            + ", ".join(names[:3])
            + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        )
    return sources


def _encoded_pieces(match: Match, ggml_type: GGMLType) -> Iterator[NDArray[np.uint8]]:
    weight, head_size = match.weight, match.slot.rotary_head_size
    unit = head_size or 1
    for rows in weight.rows(unit * max(1, _PIECE_VALUES // (unit * math.prod(weight.shape[1:])))):
        if head_size:
            rows = rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
        try:
            yield encode(rows, ggml_type)
        except NumericError as error:
            raise NumericError(f"{weight.path}, tensor {weight.name!r}: {error}") from error
