"""A checkpoint's tensors from a file's: `convert/tensors.py`, run backwards over the same layout."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.convert.export.config import unwritable
from quantkit.convert.export.stored import Stored, stored_tensors
from quantkit.convert.matching import Region, regions
from quantkit.format import GGUFFile, TensorSource
from quantkit.format.decoding import Decoding
from quantkit.format.floats import ROUNDERS, Floats
from quantkit.format.tensor import PIECE_VALUES
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.decoder import OUTPUT
from quantkit.models.mapping.slots import EXPERT, Part, Presence, Slot, TensorMap
from quantkit.models.mapping.torch_model import Fill, TorchModel
from quantkit.reference.types import GGMLType, type_named


@dataclass(frozen=True)
class _Placed:
    """The values of `stored` from `first` on fill the region."""

    region: Region
    stored: Stored
    first: int
    slot: Slot
    fill: Fill


@dataclass
class Target:
    """One tensor of the checkpoint. Where nothing is placed it is zero, like a bias that the file lacks."""

    name: str
    shape: tuple[int, ...]
    placed: list[_Placed] = field(default_factory=list)

    @property
    def row_size(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def row_count(self) -> int:
        return math.prod(self.shape) // self.row_size

    def source(self, dtype: GGMLType, decoding: Decoding) -> TensorSource:
        # Vectors are small, and some lose much in 16 bits: a router's bias, or a norm that is less one.
        dtype = dtype if len(self.shape) > 1 else type_named("F32")
        return TensorSource(self.name, dtype, self.shape, partial(self._chunks, dtype, decoding))

    def _chunks(self, dtype: GGMLType, decoding: Decoding) -> Iterator[NDArray[Any]]:
        step = self._rows_at_once()
        for top in range(0, self.row_count, step):
            out = np.zeros((min(step, self.row_count - top), self.row_size), np.float32)
            for placed in self.placed:
                rows, columns = placed.region.rows, placed.region.columns or slice(None)
                first, stop = (bisect_left(rows, edge) for edge in (top, top + step))
                if first < stop:
                    place = out[rows[first] - top :: rows.step, columns][: stop - first]
                    start = placed.first + first * place.shape[1]
                    values = _returned(placed.stored.read(start, start + place.size, decoding), placed)
                    decoding.refuse_overflow(placed.stored.spans[0][0], values, dtype)
                    place = place.T if placed.region.transposed else place
                    place[:] = values.reshape(place.shape)
            yield ROUNDERS[dtype.name](out)

    def _rows_at_once(self) -> int:
        """Whole heads; and whole matrices, of one expert or one head, where they are transposed."""
        if len(self.shape) == 1:
            return self.row_count
        if turned := sum(placed.region.transposed for placed in self.placed):
            unit = self.shape[-2] if len(self.shape) > 2 else self.row_count // turned
        else:
            unit = max((placed.slot.rotary_head_size or 1 for placed in self.placed), default=1)
        return max(PIECE_VALUES // (self.row_size * unit), 1) * unit


def _returned(values: Floats, placed: _Placed) -> Floats:
    """With the checkpoint's order and meaning."""
    slot = placed.slot
    if head_size := slot.rotary_head_size:
        row_size = math.prod(slot.shape[1:])
        values = values.reshape(-1, head_size // 2, 2, row_size).swapaxes(1, 2)
    if slot.columns:
        values = values.reshape(-1, slot.shape[-1])[:, np.argsort(np.concatenate(slot.columns))]
    return placed.fill.adjust(values) if placed.fill.adjust else values


def targets_of(file: GGUFFile, decoder: Decoder, described: TorchModel, layout: TensorMap) -> list[Target]:
    """Each under the first of its names, which is the one that its publisher uses."""
    stored, targets = stored_tensors(file, decoder), dict[str, Target]()
    for name, prefix, slot in layout.slots():
        source = slot.sources[0]
        path = source.name if isinstance(source, Part) else source
        fill = (described.layer if prefix else described.body).get(path.removesuffix(".weight"), Fill(""))
        if name not in stored and slot.presence is Presence.UNLIKELY:
            continue
        shape = source.shape if isinstance(source, Part) else slot.source_shape or slot.shape
        paths = [path]
        if EXPERT in path:
            paths, shape = [path.replace(EXPERT, str(expert)) for expert in range(shape[0])], shape[1:]
        names = (one if one == OUTPUT else f"model.{prefix}{one}" for one in paths)
        own = [targets.setdefault(one, Target(one, shape)) for one in names]
        # Early files hold some matrices whole, as the checkpoint does, which conversion now takes apart.
        whole = stored.get(f"{'.'.join(name.split('.')[:2])}.{fill.tensors}.weight")
        if name in stored:
            _place(own, stored[name], slot, fill)
        elif whole:
            own[0].placed = [_Placed(Region(range(own[0].row_count)), whole, 0, Slot(shape, path), fill)]
        elif not (fill.zero_if_absent or path.endswith(".bias")):
            raise unwritable(file, f"it lacks {name}, which transformers' {described.model_type} has")
    return list(targets.values())


def _place(targets: list[Target], stored: Stored, slot: Slot, fill: Fill) -> None:
    assert bool(slot.adjust) == bool(fill.adjust), "what conversion adjusts, the torch config must undo"
    first = 0
    for target in targets:
        for region in regions(slot, slot.sources[0], target.row_count):
            target.placed.append(_Placed(region, stored, first, slot, fill))
            first += len(region.rows) * len(range(target.row_size)[region.columns or slice(None)])
    assert first == sum(len(span) for _, span in stored.spans), "the engine has checked every shape"


def tensors_used(targets: list[Target]) -> set[str]:
    wholes = {id(placed.stored): placed.stored for target in targets for placed in target.placed}
    return {tensor.name for stored in wholes.values() for tensor, _ in stored.spans}
