"""Metadata values with their stored types. Arrays stay packed until they are asked for."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import gguf


class ValueType(IntEnum):
    """The same ids as gguf.GGUFValueType, whose import would slow every `inspect`."""

    UINT8 = 0
    INT8 = 1
    UINT16 = 2
    INT16 = 3
    UINT32 = 4
    INT32 = 5
    FLOAT32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    UINT64 = 10
    INT64 = 11
    FLOAT64 = 12


# The types of fixed size. NumPy reads these format strings the same way.
SCALARS: dict[int, struct.Struct] = {
    ValueType.UINT8: struct.Struct("<B"),
    ValueType.INT8: struct.Struct("<b"),
    ValueType.UINT16: struct.Struct("<H"),
    ValueType.INT16: struct.Struct("<h"),
    ValueType.UINT32: struct.Struct("<I"),
    ValueType.INT32: struct.Struct("<i"),
    ValueType.FLOAT32: struct.Struct("<f"),
    ValueType.BOOL: struct.Struct("<?"),
    ValueType.UINT64: struct.Struct("<Q"),
    ValueType.INT64: struct.Struct("<q"),
    ValueType.FLOAT64: struct.Struct("<d"),
}
U32, U64 = SCALARS[ValueType.UINT32], SCALARS[ValueType.UINT64]

# As long as a length. It is ASCII and cannot overlap itself, so decoding and splitting find each one.
_SEPARATOR = b"\0\1\2\3\4\5\6\7"


@dataclass
class Array:
    item_type: ValueType
    length: int
    stored: "bytes | list[Array]"
    """The items as the file has them, already checked; for an array of arrays, the inner arrays."""
    starts: Sequence[int] = field(default=(), compare=False, repr=False)
    """For strings: where each one's length is in `stored`."""

    @cached_property
    def items(self) -> list[Any]:
        return self.first(self.length)

    def first(self, count: int) -> list[Any]:
        count = min(count, self.length)
        if isinstance(self.stored, list):
            return [inner.items for inner in self.stored[:count]]
        if self.item_type is ValueType.STRING:
            if count == self.length:
                pieces = _split_at(self.stored, self.starts)
                if len(pieces) == count:  # or a string holds the separator
                    return pieces
            return list(islice(_strings(self.stored), count))
        return list(struct.unpack_from(f"<{count}{SCALARS[self.item_type].format[1]}", self.stored))


def _split_at(stored: bytes, starts: Sequence[int]) -> list[str]:
    """Decoding a vocabulary in one piece is several times as fast as token by token."""
    text = bytearray(stored)
    word_at_each_byte = np.ndarray(max(len(text) - 7, 0), "<u8", text, strides=(1,))
    word_at_each_byte[np.asarray(starts, np.intp)] = int.from_bytes(_SEPARATOR, "little")
    return text.decode("utf-8", "surrogateescape").split(_SEPARATOR.decode())[1:]


def _strings(stored: bytes) -> Iterator[str]:
    length_at, end, size = U64.unpack_from, 0, len(stored)
    while end < size:
        start = end + 8
        end = start + length_at(stored, end)[0]
        yield stored[start:end].decode("utf-8", "surrogateescape")


def spell_stray_bytes(text: str) -> str:
    """Strings keep bytes that are not UTF-8 as surrogates, which cannot be printed. Show those as \\xNN."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


@dataclass(frozen=True)
class Field:
    type: ValueType
    value: int | float | bool | str | Array

    def to_gguf(self) -> "gguf.GGUFValue":
        """In an array of arrays each item is itself a GGUFValue, since each has its own item type."""
        from gguf import GGUFValue, GGUFValueType

        if not isinstance(array := self.value, Array):
            return GGUFValue(self.value, GGUFValueType(self.type))
        if isinstance(array.stored, list):
            items = [Field(ValueType.ARRAY, inner).to_gguf() for inner in array.stored]
        else:
            items = array.first(array.length)
        return GGUFValue(items, GGUFValueType.ARRAY, GGUFValueType(array.item_type))


class Metadata(Mapping[str, Any]):
    """Keys in file order. Scalars are Python values and arrays are lists."""

    def __init__(self, fields: dict[str, Field]) -> None:
        self.fields = fields

    def __getitem__(self, key: str) -> Any:
        value = self.fields[key].value
        return value.items if isinstance(value, Array) else value

    def __contains__(self, key: object) -> bool:
        return key in self.fields

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)

    def __repr__(self) -> str:
        return f"<Metadata: {', '.join(self.fields)}>"
