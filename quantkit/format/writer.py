"""Writes GGUF version 3, one chunk of tensor data at a time.

The header is packed here because gguf.GGUFWriter cannot write back all that a valid file may hold: empty
arrays, inner arrays' item types, strings that are not UTF-8, or a file with no architecture.
"""

import math
import os
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError
from quantkit.files import atomic_path
from quantkit.format.header import (
    ALIGNMENT_KEY,
    DEFAULT_ALIGNMENT,
    MAGIC,
    MAX_DIMENSIONS,
    aligned,
    is_valid_alignment,
)
from quantkit.format.mapping import reading_arrays
from quantkit.format.values import SCALARS, U32, U64, Array, Field, ValueType
from quantkit.reference.types import GGMLType

if TYPE_CHECKING:
    import gguf

Keys: TypeAlias = "Mapping[str, gguf.GGUFValue | Field]"

_WRITEBACK_BYTES = 16 << 20


@dataclass(frozen=True)
class TensorSource:
    name: str
    ggml_type: GGMLType
    shape: tuple[int, ...]
    """In values, in NumPy order."""
    chunks: Callable[[], Iterable[NDArray[Any]]]
    """Called once, when the tensor's turn comes. The arrays' bytes, end to end, are its data."""
    stated_bytes: int | None = None
    """For a type whose layout is unknown."""

    @property
    def nbytes(self) -> int:
        if self.stated_bytes is not None:
            return self.stated_bytes
        *rows, columns = self.shape or (1,)
        return math.prod(map(int, rows)) * self.ggml_type.row_bytes(int(columns))


def write_gguf(
    path: str | os.PathLike[str],
    metadata: Keys,
    tensors: Iterable[TensorSource],
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Write the whole file or nothing. `progress` is given the tensor bytes written and their total."""
    path, tensors = Path(path), list(tensors)
    header = pack_header(path, metadata, tensors)
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(header)
        write_data(file, tensors, alignment_of(path, metadata), progress)


def pack_header(path: Path, metadata: Keys, tensors: Sequence[TensorSource]) -> bytes:
    """All that comes before the tensors' data, without the padding. `path` is only for messages."""
    return b"".join(
        [
            MAGIC + struct.pack("<IQQ", 3, len(tensors), len(metadata)),
            *(_pack_key_value(path, key, value) for key, value in metadata.items()),
            *_pack_tensor_entries(path, tensors, alignment_of(path, metadata)),
        ]
    )


def alignment_of(path: Path, metadata: Keys) -> int:
    alignment: Any = metadata[ALIGNMENT_KEY].value if ALIGNMENT_KEY in metadata else DEFAULT_ALIGNMENT
    alignment = int(alignment) if isinstance(alignment, np.integer) else alignment
    if not is_valid_alignment(alignment):
        raise ArgumentError(f"Cannot write {path}: {ALIGNMENT_KEY} is {alignment!r}. Use a power of two.")
    return int(alignment)


def write_data(
    file: BinaryIO,
    tensors: Sequence[TensorSource],
    alignment: int = 1,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Append the tensors' bytes, padding before, between and after them to `alignment`."""
    done, total = 0, sum(tensor.nbytes for tensor in tensors)
    file.write(bytes(-file.tell() % alignment))
    sent = 0
    for tensor in tensors:
        start = done
        for chunk in tensor.chunks():
            with reading_arrays(chunk):  # or a truncated source would be the output's "Bad address"
                done += file.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
            if done - sent >= _WRITEBACK_BYTES:
                _start_writeback(file, done - sent)
                sent = done
            if progress:
                progress(done, total)
        if done - start != tensor.nbytes:
            raise ArgumentError(
                f"Tensor {tensor.name!r} was given {done - start:,} bytes, but {tensor.ggml_type.name} "
                f"{list(tensor.shape)} takes {tensor.nbytes:,}. Check its type and shape."
            )
        file.write(bytes(-tensor.nbytes % alignment))


def _start_writeback(file: BinaryIO, size: int) -> None:
    """Have the disk work on the last `size` bytes meanwhile, so that the closing fsync finds little left.

    On Linux this advice starts writing dirty pages without waiting, and they stay cached.
    """
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), file.tell() - size, size, os.POSIX_FADV_DONTNEED)


def _pack_tensor_entries(path: Path, tensors: Sequence[TensorSource], alignment: int) -> Iterable[bytes]:
    offset, names = 0, set()
    for tensor in tensors:
        rank = len(tensor.shape)
        if tensor.name in names:
            raise ArgumentError(f"Cannot write {path}: two tensors are named {tensor.name!r}. Rename one.")
        if rank > MAX_DIMENSIONS or any(size < 0 for size in tensor.shape):
            raise ArgumentError(
                f"Cannot write {path}: tensor {tensor.name!r} has shape {list(tensor.shape)}. "
                f"Use at most {MAX_DIMENSIONS} dimensions, none negative."
            )
        names.add(tensor.name)
        yield _pack_string(tensor.name)
        yield struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), tensor.ggml_type.id, offset)
        offset += aligned(tensor.nbytes, alignment)


def _pack_key_value(path: Path, key: str, value: "gguf.GGUFValue | Field") -> bytes:
    try:
        return _pack_string(key) + U32.pack(value.type) + _pack_value(value)
    except (struct.error, OverflowError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"Cannot write {path}: the value of {key!r} does not fit its type ({error}). Change one of them."
        ) from error


def _pack_value(value: "gguf.GGUFValue | Field") -> bytes:
    value_type = ValueType(value.type)
    if isinstance(value.value, Array):
        return _pack_stored(value.value)
    if value_type is ValueType.ARRAY and not isinstance(value, Field):
        return _pack_array(value.value, value.sub_type)
    return _pack_items([value.value], value_type)


def _pack_stored(array: Array) -> bytes:
    items = b"".join(map(_pack_stored, array.stored)) if isinstance(array.stored, list) else array.stored
    return struct.pack("<IQ", array.item_type, array.length) + items


def _pack_array(items: Any, item_type: int | None) -> bytes:
    if isinstance(items, str):
        raise TypeError("an array needs a list")
    if item_type is None:
        item_type = _infer_item_type(items)
    items = items.tolist() if isinstance(items, np.ndarray) else items
    return struct.pack("<IQ", item_type, len(items)) + _pack_items(items, ValueType(item_type))


def _infer_item_type(items: Any) -> int:
    from gguf import GGUFValue, GGUFValueType

    if isinstance(items, bytes):
        return ValueType.UINT8
    if isinstance(items, np.ndarray):
        for type_id, layout in SCALARS.items():
            if items.dtype == np.dtype(layout.format):
                return type_id
        items = items.tolist()
    if not len(items):
        raise ValueError("an empty array needs a sub_type")
    return ValueType.ARRAY if isinstance(items[0], GGUFValue) else int(GGUFValueType.get_type(items[0]))


def _pack_items(items: Sequence[Any], item_type: ValueType) -> bytes:
    if item_type is ValueType.STRING:
        return b"".join(map(_pack_string, items))
    if item_type is ValueType.ARRAY:
        return b"".join(
            _pack_value(item) if hasattr(item, "sub_type") else _pack_array(item, None) for item in items
        )
    if item_type is ValueType.BOOL and any(item not in (False, True) for item in items):
        raise TypeError("neither true nor false")  # struct would store "false" as true
    return struct.pack(f"<{len(items)}{SCALARS[item_type].format[1]}", *items)


def _pack_string(text: str | bytes) -> bytes:
    raw = text.encode("utf-8", "surrogateescape") if isinstance(text, str) else text
    return U64.pack(len(raw)) + raw
