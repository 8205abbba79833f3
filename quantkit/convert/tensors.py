"""Gives each matched tensor its type, and encodes it piece by piece."""

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np
from gguf import MODEL_TENSOR, TENSOR_NAMES
from numpy.typing import NDArray

from quantkit.convert.architecture import Layout
from quantkit.convert.matching import Match, Run
from quantkit.errors import NumericError
from quantkit.format import TensorSource
from quantkit.quantizer.encoders import encode
from quantkit.quantizer.recipes import Recipe, fitting_type
from quantkit.reference.types import GGMLType, type_named

_PIECE_VALUES = 1 << 20
_EMBEDDING = f"{TENSOR_NAMES[MODEL_TENSOR.TOKEN_EMBD]}.weight"
_OUTPUT = f"{TENSOR_NAMES[MODEL_TENSOR.OUTPUT]}.weight"


def tensor_sources(matches: dict[str, Match], layout: Layout, recipe: Recipe) -> list[TensorSource]:
    sources = [
        TensorSource(f"{TENSOR_NAMES[kind]}.weight", type_named("F32"), values.shape, [values].copy)
        for kind, values in layout.computed.items()
    ]
    output = _OUTPUT if _OUTPUT in matches else _EMBEDDING
    fallbacks: dict[tuple[str, int, str], list[str]] = {}
    for name, match in matches.items():
        shape = match.slot.shape
        wanted = type_named("F32") if match.slot.keeps_f32 else recipe.wanted_type(shape, name == output)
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
    head_size, adjust = match.slot.rotary_head_size, match.slot.adjust
    for run in match.runs:
        for rows in _pieces(run, head_size or 1):
            if head_size:
                halves = rows.reshape(-1, 2, head_size // 2, *rows.shape[1:])
                rows = halves.swapaxes(1, 2).reshape(rows.shape)
            try:
                yield encode(adjust(rows) if adjust else rows, ggml_type)
            except NumericError as error:
                raise NumericError(f"{run.weight.path}, tensor {run.weight.name!r}: {error}") from error


def _pieces(run: Run, unit: int) -> Iterator[NDArray[np.float32]]:
    """Each is a whole number of `unit` rows."""
    weight, rows = run.weight, run.rows
    if run.transposed:
        yield np.ascontiguousarray(weight.read(rows.start, rows.stop).T)
        return
    step = unit * max(1, _PIECE_VALUES // (unit * weight.row_size))
    for start in rows[::step]:
        yield weight.read(start, min(start + step, rows.stop))
