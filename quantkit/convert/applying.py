"""Puts LoRA adapters to a GGUF model: beside its weights to run it, or into them to write it."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from quantkit.convert.adapter import peft_of
from quantkit.convert.changes import (
    EMBEDDING,
    OUTPUT,
    Floats,
    Update,
    fitted,
    joined_left,
    joined_right,
    needs_merging,
    require_shape,
)
from quantkit.convert.gguf_adapter import read_gguf_adapter
from quantkit.errors import ArgumentError, UnsupportedError
from quantkit.format import GGUFFile, Tensor
from quantkit.format.tensor import MadeTensor
from quantkit.graph.hadamard import is_rotated
from quantkit.graph.low_rank import factor_names
from quantkit.quantizer.encoders import floats_of
from quantkit.quantizer.scales import F8, scale_name, stored_scales
from quantkit.quantizer.source import Piece, Source, Stored, as_stored, gguf_source
from quantkit.runtime.options.adapters import ScaledAdapter

_Updates = dict[str, list[Update]]
_STACKS = re.compile(r"\.attn_(kv_b|output_a)\.|hc_(\w+_)?fn\.")
"""They are stored as one matrix, but multiplied by parts."""


def with_adapters(model: GGUFFile, adapters: Sequence[ScaledAdapter]) -> GGUFFile:
    """With the tensors that `graph/low_rank.py` looks for. Only headers are read until the model loads."""
    if not adapters:
        return model
    updates, whole = _gathered(model, adapters)
    factors: list[Tensor] = []
    for name, own in updates.items():
        if len(own[0].shape) > 2 or _STACKS.search(name):
            feature = f"changes to a stack of experts, heads or streams ({name})"
            raise needs_merging(own[0].origin, feature, checkpoint=False)
        (rows, columns), rank, (a, b) = own[0].shape, sum(one.rank for one in own), factor_names(name)
        left, right = partial(joined_left, own), partial(joined_right, own)
        if name == EMBEDDING:
            factors += [
                MadeTensor(a, (rows, rank), left),
                MadeTensor(b, (columns, rank), partial(_turned, own)),
            ]
        else:
            factors += [MadeTensor(a, (rank, columns), right), MadeTensor(b, (rows, rank), left)]
    return _replacing(model, whole).with_tensors(factors)


def merged_source(source: Source, adapters: Sequence[ScaledAdapter]) -> Source:
    """The sums are made in float32, as the pieces are read."""
    if not adapters:
        return source
    model = source.header
    if is_rotated(model):
        raise UnsupportedError(
            f"{model.path} has rotated weights (prism.hadamard.*), into which quantkit merges no adapter. "
            "Give --lora to `quantkit run` or `serve` instead."
        )
    updates, whole = _gathered(model, adapters)
    base = replace(source, header=_replacing(model, whole))
    is_tied = OUTPUT not in base.header.tensors

    def unchanged(name: str) -> Iterator[Piece]:
        name = EMBEDDING if is_tied and name == OUTPUT else name
        return (gguf_source(base.header) if name in whole else source).pieces(name)

    def pieces(name: str) -> Iterator[Piece]:
        if name not in updates:
            yield from unchanged(name)
            return
        left, right = (join(updates[name]) for join in (joined_left, joined_right))
        left, right = (factor.reshape(-1, *factor.shape[-2:]) for factor in (left, right))
        if scale_name(name) in base.header.tensors:
            left = left / stored_scales(base, name)[:, None, None]
        for piece in unchanged(name):
            matrix, first = divmod(piece.rows.start, left.shape[1])
            yield replace(piece, read=partial(_sum, piece, left[matrix, first:], right[matrix]))

    changed = {name: base.header.tensors[name] for name in updates if name in base.header.tensors}
    if is_tied and updates.keys() & {EMBEDDING, OUTPUT}:
        changed[OUTPUT] = base.header.tensors[EMBEDDING]
    if again := sorted({tensor.type for tensor in changed.values() if tensor.ggml_type.is_quantized}):
        logging.getLogger("quantkit").warning(
            f"Merging into {', '.join(again)} weights rounds them again, which may lose much of the adapter. "
            "The checkpoint or a 16-bit file gives a better model."
        )
    # A sum may pass F8_E4M3's range, so it is no longer of that type.
    stated = [
        MadeTensor(name, one.shape, _no_data, "F16" if one.ggml_type == F8 else one.type)
        for name, one in changed.items()
    ]
    files = [path for adapter in adapters for path in _files_of(adapter.path)]
    return Source(base.header.with_tensors(stated), pieces, (*source.files, *files))


def merged_header(header: GGUFFile, adapters: Sequence[ScaledAdapter]) -> GGUFFile:
    return merged_source(gguf_source(header), adapters).header


def _gathered(model: GGUFFile, adapters: Sequence[ScaledAdapter]) -> tuple[_Updates, dict[str, Tensor]]:
    updates: _Updates = defaultdict(list)
    whole: dict[str, Tensor] = {}
    for adapter in adapters:
        if peft := peft_of(adapter):
            from quantkit.convert.peft_adapter import read_peft_adapter

            changes = read_peft_adapter(peft, model)
        else:
            changes = read_gguf_adapter(adapter, model)
        for update in (one for stated in changes.updates for one in fitted(stated, model)):
            updates[update.name].append(update)
        for tensor, origin in changes.whole:
            require_shape(origin, tensor.name, tensor.shape, model)
            if is_rotated(model) and len(tensor.shape) > 1:
                raise UnsupportedError(
                    f"{origin} replaces {tensor.name}, which a model with rotated weights does not allow. "
                    "Use a file without prism.hadamard.* keys."
                )
            if (other := whole.setdefault(tensor.name, tensor)) is not tensor and not _are_same(
                other, tensor
            ):
                raise ArgumentError(f"{origin} and another adapter both replace {tensor.name}. Drop one.")
    return dict(updates), whole


def _are_same(first: Tensor, second: Tensor) -> bool:
    return first.type == second.type and np.array_equal(first.data, second.data)


def _replacing(model: GGUFFile, whole: dict[str, Tensor]) -> GGUFFile:
    scales = [scale_name(name) for name in whole if name.endswith(".weight")]
    return model.with_tensors(whole.values(), without=scales)


def _turned(updates: Sequence[Update]) -> Floats:
    return joined_right(updates).T


def _sum(piece: Piece, left: Floats, right: Floats) -> Stored:
    return as_stored(floats_of(*piece.read()) + left[: len(piece.rows)] @ right)


def _no_data() -> Floats:
    raise AssertionError("A source's data is in its pieces.")


def _files_of(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
