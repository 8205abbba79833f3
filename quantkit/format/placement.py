"""Sizes each tensor and checks that it lies within its file, clear of the others."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.errors import FormatError
from quantkit.format.header import Header, TensorEntry, aligned, damaged
from quantkit.format.tensor import Tensor
from quantkit.format.type_ids import CONTESTED_ID, Q2_0, Q2_0_G128, Q2_0_UNDECIDED, StoredType, stored_type


@dataclass(frozen=True)
class _Slot:
    entry: TensorEntry
    room: int
    """Bytes from the tensor's start to the next tensor, or to the end of the file."""
    is_last: bool
    alignment: int


def place_tensors(headers: Sequence[Header]) -> dict[str, Tensor]:
    """The tensors of all shards of a model, in the order that their headers list them."""
    slots = [_slots(header) for header in headers]
    contested = [slot for shard in slots for slot in shard if slot.entry.type_id == CONTESTED_ID]
    agreed = _agreed_layout(contested)
    tensors: dict[str, Tensor] = {}
    for header, shard in zip(headers, slots, strict=True):
        end, is_exact = 0, True
        extents = []
        for slot in shard:
            entry = slot.entry
            if entry.name in tensors:
                raise damaged(header.file, f"the model has two tensors named {entry.name!r}")
            stored = stored_type(entry.type_id)
            if stored is Q2_0:
                stored = agreed or _evident_layout(slot) or _fallback_layout(slot)
            nbytes = _nbytes(header, slot, stored)
            start = header.data_start + entry.offset
            tensors[entry.name] = Tensor(entry.name, entry.shape, stored, header.file, start, nbytes)
            if math.prod(entry.shape):
                # A tensor of unknown size needs one byte at the least.
                extents.append((start, start + max(nbytes, 1), entry.name))
                if extents[-1][1] > end:
                    end, is_exact = extents[-1][1], stored.blocks is not None
        _check_apart(header, extents)
        if end > header.file.size:
            raise FormatError(
                f"{header.file.path} is incomplete: its tensors need {'' if is_exact else 'at least '}"
                f"{end:,} bytes, but it has {header.file.size:,}. It was probably truncated; "
                "download it again."
            )
    return tensors


def _slots(header: Header) -> list[_Slot]:
    starts = sorted(entry.offset for entry in header.entries if math.prod(entry.shape))
    slots = []
    for entry in header.entries:
        following = bisect_right(starts, entry.offset)
        is_last = following == len(starts)
        stop = header.file.size - header.data_start if is_last else starts[following]
        room = max(stop - entry.offset, 0) if math.prod(entry.shape) else 0
        slots.append(_Slot(entry, room, is_last, header.alignment))
    return slots


def _size_as(entry: TensorEntry, stored: StoredType) -> int | None:
    """None if the layout is unknown or its blocks do not divide the rows."""
    *rows, columns = entry.shape or (1,)
    if stored.blocks is None or columns % stored.blocks.block_size:
        return None
    return math.prod(rows) * stored.blocks.row_bytes(columns)


def _nbytes(header: Header, slot: _Slot, stored: StoredType) -> int:
    if stored.blocks is None:
        return slot.room
    if (nbytes := _size_as(slot.entry, stored)) is None:
        raise damaged(
            header.file,
            f"tensor {slot.entry.name!r} has shape {list(slot.entry.shape)}, but a {stored.name} row is a "
            f"multiple of {stored.blocks.block_size} values",
        )
    return nbytes


def _check_apart(header: Header, extents: list[tuple[int, int, str]]) -> None:
    reached, previous = 0, ""
    for start, stop, name in sorted(extents):
        if start < reached:
            raise damaged(header.file, f"the data of tensors {previous!r} and {name!r} overlap")
        reached, previous = stop, name


def _evident_layout(slot: _Slot) -> StoredType | None:
    """The layout of an id 42 tensor, if just one suits its rows or fills its room."""
    if _size_as(slot.entry, Q2_0_G128) is None:
        return Q2_0
    filling = [
        layout
        for layout in (Q2_0, Q2_0_G128)
        if (size := _size_as(slot.entry, layout)) and slot.room in (size, aligned(size, slot.alignment))
    ]
    return filling[0] if len(filling) == 1 else None


def _agreed_layout(slots: list[_Slot]) -> StoredType | None:
    """One program wrote the model, so tensors that show their layout speak for those that do not."""
    # Offsets outrank the file's size, which a cut download can make fit the smaller layout.
    for witnesses in ([slot for slot in slots if not slot.is_last], slots):
        if layouts := {_evident_layout(slot) for slot in witnesses} - {None}:
            return layouts.pop() if len(layouts) == 1 else None
    return None


def _fallback_layout(slot: _Slot) -> StoredType:
    """With room for both it is undecided. With less, Q2_0's size exposes the cut or the overlap."""
    size = _size_as(slot.entry, Q2_0)
    return Q2_0_UNDECIDED if size and slot.room >= size else Q2_0
