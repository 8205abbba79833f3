"""The GGUF header parser. Every length is checked against a limit and the file's size before it is used."""

import math
import struct
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.errors import FormatError, UnsupportedError
from quantkit.format.mapping import MappedFile
from quantkit.format.values import SCALARS, U32, U64, Array, Field, ValueType

MAGIC = b"GGUF"
ALIGNMENT_KEY = "general.alignment"
DEFAULT_ALIGNMENT = 32

# docs/files.md states these limits.
MAX_HEADER_BYTES = 256 << 20
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_NAME_BYTES = (1 << 16) - 1
MAX_ARRAY_ITEMS = 1 << 24
MAX_ARRAY_STRINGS = 1 << 22
MAX_INNER_ARRAYS = 1 << 18
MAX_NESTING = 8
MAX_DIMENSIONS = 8
MAX_TENSOR_VALUES = 1 << 48
MAX_ALIGNMENT = 1 << 30

_OTHER_FORMATS = {
    **dict.fromkeys(
        (b"lmgg", b"fmgg", b"tjgg", b"algg"),
        "is in the GGML format that came before GGUF. Get a GGUF version of the model.",
    ),
    b"PK\x03\x04": "is a zip archive or a PyTorch checkpoint, not GGUF. Get a GGUF or safetensors version.",
}


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int
    """From the start of the data section."""


@dataclass(frozen=True)
class Header:
    file: MappedFile
    fields: dict[str, Field]
    entries: list[TensorEntry]
    alignment: int
    data_start: int


def aligned(size: int, alignment: int) -> int:
    return size + -size % alignment


def is_valid_alignment(value: object) -> bool:
    """The specification asks for a multiple of 8 and ggml for a power of two; either will do."""
    return type(value) is int and 0 < value <= MAX_ALIGNMENT and (value % 8 == 0 or value in (1, 2, 4))


def damaged(file: MappedFile, finding: str) -> FormatError:
    return FormatError(f"{file.path} is damaged: {finding}. Download or convert it again.")


def read_header(file: MappedFile) -> Header:
    return _Parser(file).header()


class _Parser:
    def __init__(self, file: MappedFile) -> None:
        self.file = file
        self.buffer = file.buffer
        self.position = 0
        self.place = "the opening fields"
        self.array_items = dict.fromkeys(ValueType, 0)

    def header(self) -> Header:
        self.check_signature()
        tensor_count = self.limited(self.scalar(U64), MAX_TENSORS, "tensors")
        key_count = self.limited(self.scalar(U64), MAX_KEYS, "metadata keys")

        fields: dict[str, Field] = {}
        for index in range(key_count):
            self.place = f"metadata entry {index + 1}"
            key = self.string(MAX_NAME_BYTES)
            self.place = f"key {key[:100]!r}"
            if key in fields:
                raise damaged(self.file, f"{self.place} appears twice")
            fields[key] = self.field()

        alignment: Any = fields[ALIGNMENT_KEY].value if ALIGNMENT_KEY in fields else DEFAULT_ALIGNMENT
        if not is_valid_alignment(alignment):
            found = alignment if type(alignment) is int else f"of type {fields[ALIGNMENT_KEY].type.name}"
            raise damaged(
                self.file, f"{ALIGNMENT_KEY} is {found}, not a power of two or multiple of 8 up to 1 GiB"
            )
        entries = [self.tensor_entry(index, alignment) for index in range(tensor_count)]
        return Header(self.file, fields, entries, alignment, aligned(self.position, alignment))

    def check_signature(self) -> None:
        path, magic = self.file.path, self.buffer[:4]
        if magic in _OTHER_FORMATS:
            raise FormatError(f"{path} {_OTHER_FORMATS[magic]}")
        if self.buffer[8:10] == b'{"' and magic != MAGIC:
            raise FormatError(f"{path} is a safetensors file, not GGUF. Give its checkpoint's folder.")
        if not MAGIC.startswith(magic):
            raise FormatError(
                f"{path} is not a GGUF file: it starts with {self.buffer[:16]!r}. "
                "Check the path, or download it again."
            )
        self.skip(4)
        version = self.scalar(U32)
        if version == 0:
            raise damaged(self.file, "its version is 0")
        if version & 0xFFFF == 0:
            raise UnsupportedError(
                f"{path} is a big-endian GGUF file. Get the little-endian one, or convert a copy with "
                "`gguf-convert-endian FILE little`."
            )
        if version not in (2, 3):
            remedy = "Get a newer copy of the model" if version < 2 else "Check for a newer quantkit"
            raise UnsupportedError(f"{path} is GGUF version {version}; quantkit reads 2 and 3. {remedy}.")

    def field(self) -> Field:
        value_type = self.value_type()
        if value_type is ValueType.ARRAY:
            return Field(value_type, self.array(depth=1))
        if value_type is ValueType.STRING:
            return Field(value_type, self.string(MAX_HEADER_BYTES))
        return Field(value_type, self.scalar(SCALARS[value_type]))

    def value_type(self) -> ValueType:
        type_id = self.scalar(U32)
        try:
            return ValueType(type_id)
        except ValueError:
            raise damaged(self.file, f"{self.place} has the unknown value type {type_id}") from None

    def array(self, depth: int) -> Array:
        self.limited(depth, MAX_NESTING, "levels of nested arrays")
        item_type, length = self.value_type(), self.scalar(U64)
        # The limits cover the whole header, or many arrays just under them would add up.
        self.array_items[item_type] += length
        self.limited(sum(self.array_items.values()), MAX_ARRAY_ITEMS, "array items")
        self.limited(self.array_items[ValueType.STRING], MAX_ARRAY_STRINGS, "strings in arrays")
        self.limited(self.array_items[ValueType.ARRAY], MAX_INNER_ARRAYS, "arrays within arrays")
        if item_type is ValueType.ARRAY:
            return Array(item_type, length, [self.array(depth + 1) for _ in range(length)])
        if item_type is ValueType.STRING:
            return self.strings(length)
        start = self.skip(length * SCALARS[item_type].size)
        return Array(item_type, length, self.buffer[start : self.position])

    def strings(self, count: int) -> Array:
        """Most of the time to open a model goes here, so the bounds are left to `unpack_from`."""
        buffer, length_at, end = self.buffer, U64.unpack_from, self.position
        starts = array("I")
        try:
            for _ in range(count):
                starts.append(end)
                end += 8 + length_at(buffer, end)[0]
        except (struct.error, OverflowError):
            end += 8  # past the end of the file, which `skip` reports
        start = self.skip(end - self.position)
        places = np.frombuffer(starts, np.uintc)
        places -= start
        return Array(ValueType.STRING, count, self.buffer[start:end], starts)

    def tensor_entry(self, index: int, alignment: int) -> TensorEntry:
        self.place = f"tensor entry {index + 1}"
        name = self.string(MAX_NAME_BYTES)
        self.place = f"tensor {name[:100]!r}"
        rank = self.limited(self.scalar(U32), MAX_DIMENSIONS, "dimensions")
        *sizes, type_id, offset = struct.unpack_from(f"<{rank}QIQ", self.buffer, self.skip(8 * rank + 12))
        self.limited(math.prod(size or 1 for size in sizes), MAX_TENSOR_VALUES, "values")
        if offset % alignment:
            raise damaged(self.file, f"{self.place} is at offset {offset:,}, not aligned to {alignment}")
        return TensorEntry(name, tuple(reversed(sizes)), type_id, offset)

    def string(self, limit: int) -> str:
        start = self.skip(self.limited(self.scalar(U64), limit, "bytes of text"))
        return self.buffer[start : self.position].decode("utf-8", "surrogateescape")

    def scalar(self, layout: struct.Struct) -> Any:
        return layout.unpack_from(self.buffer, self.skip(layout.size))[0]

    def skip(self, size: int) -> int:
        """Step over `size` bytes and return where they start."""
        start = self.position
        self.position = self.limited(start + size, MAX_HEADER_BYTES, "bytes of header")
        if self.position > self.file.size:
            raise FormatError(
                f"{self.file.path} is incomplete: it ends after {self.file.size:,} bytes, inside its header "
                f"(in {self.place}). It was probably truncated; download it again."
            )
        return start

    def limited(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise damaged(self.file, f"it claims {count:,} {what} (in {self.place}); the limit is {limit:,}")
        return count
