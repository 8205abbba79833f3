"""GGUF bytes packed from the specification, valid or not, owing nothing to quantkit's writer."""

import struct
from dataclasses import dataclass

import numpy as np
import pytest

import quantkit
from quantkit.format import open_gguf
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import type_named

U8, U16, U32, I32, F32, STRING, ARRAY, U64, F64 = 0, 2, 4, 5, 6, 8, 9, 10, 12
_FORMATS = {U8: "<B", U16: "<H", U32: "<I", I32: "<i", F32: "<f", U64: "<Q", F64: "<d"}


@dataclass
class Raw:
    name: str | bytes
    dims: list[int]
    """In GGUF order: the row length first."""
    type_id: int
    data: bytes
    offset: int | None = None


def floats(name, values):
    values = np.asarray(values, "<f4")
    return Raw(name, list(values.shape[::-1]), 0, values.tobytes())


def counting(name, *shape):
    return floats(name, np.arange(np.prod(shape)).reshape(shape))


def blocks(name, type_name, rows, columns):
    ggml_type = type_named(type_name)
    data = random_blocks(ggml_type, rows, columns, np.random.default_rng(0))
    return Raw(name, [columns, rows], ggml_type.id, data.tobytes())


def string(text):
    raw = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(raw)) + raw


def value(kind, item):
    """An array is given as (item kind, items)."""
    if kind == ARRAY:
        item_kind, items = item
        return struct.pack("<IQ", item_kind, len(items)) + b"".join(value(item_kind, one) for one in items)
    return string(item) if kind == STRING else struct.pack(_FORMATS[kind], item)


def key(name, kind, item):
    return string(name) + struct.pack("<I", kind) + value(kind, item)


def opening(tensors, keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def pack(tensors=(), keys=(), *, version=3, alignment=None):
    if alignment:
        keys = [*keys, key("general.alignment", U32, alignment)]
    step = alignment or 32
    header, data = opening(len(tensors), len(keys), version) + b"".join(keys), b""
    for tensor in tensors:
        rank, offset = len(tensor.dims), len(data) if tensor.offset is None else tensor.offset
        header += string(tensor.name) + struct.pack(
            f"<I{rank}QIQ", rank, *tensor.dims, tensor.type_id, offset
        )
        data += tensor.data + bytes(-len(tensor.data) % step)
    return header + bytes(-len(header) % step) + data


def split_keys(number, count, tensors):
    return [
        key("split.no", U16, number),
        key("split.count", U16, count),
        key("split.tensors.count", I32, tensors),
    ]


def varied():
    """A small file with every kind of field, which ends in tensor data and not in padding."""
    keys = [
        key("general.architecture", STRING, "llama"),
        key("scale", F32, 0.5),
        key("tokens", ARRAY, (STRING, ["a", "", "猫"])),
        key("counts", ARRAY, (I32, [1, -2, 3])),
        key("nested", ARRAY, (ARRAY, [(U8, [1, 2]), (STRING, ["x"])])),
    ]
    return pack(
        [blocks("q", "Q4_0", 2, 32), blocks("two", "Q2_0", 1, 64), counting("f", 2, 4)], keys, alignment=16
    )


def refusal(path):
    """The message with which opening fails, checked to be one line that names the file."""
    with pytest.raises(quantkit.Error) as caught:
        open_gguf(path)
    message = str(caught.value)
    assert "\n" not in message
    assert str(path.parent) in message
    return message.replace(str(path.parent), "")  # pytest names the folder after the test
