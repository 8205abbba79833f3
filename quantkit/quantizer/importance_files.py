"""llama.cpp's importance files: GGUF, read and written, and the older .dat, read. Their data stays mapped.

GGUF has F32 tensors NAME.in_sum2 and NAME.counts. A .dat file is little-endian, with int32 numbers:
    entries, each (length, name, calls, size, float32 [size] of calls x the mean squares)
    and then, optionally, (chunks, length, dataset)
"""

import os
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import FormatError
from quantkit.format import GGUFFile, TensorSource, open_gguf, refuse_impostor, write_gguf
from quantkit.format.header import MAGIC
from quantkit.format.impostors import read_opening
from quantkit.format.mapping import MappedFile
from quantkit.quantizer.importance import Entry, Importance
from quantkit.reference.types import type_named

_SUMS, _COUNTS = ".in_sum2", ".counts"
_DATASETS, _CHUNK_COUNT, _CHUNK_SIZE = "imatrix.datasets", "imatrix.chunk_count", "imatrix.chunk_size"
_REMEDY = "Download it again, or make one with `quantkit imatrix`."
_MAX_NAME = 256
_MAX_ENTRIES = 1 << 17  # the oldest files have one for each expert


def read_importance(path: str | os.PathLike[str]) -> Importance:
    """The contents tell the format, whatever the name says."""
    path = Path(path)
    refuse_impostor(path)
    if read_opening(path).startswith(MAGIC):
        with open_gguf(path) as file:
            importance = _from_gguf(file)
    else:
        importance = _from_dat(_Cursor(path))
    for name, entry in importance.entries.items():
        for values in (entry.sums, entry.counts):
            if not 0 <= values.min() <= values.max() < np.inf:
                raise _damaged(path, f"{name} has a negative, NaN or infinite value")
    return importance


def write_importance(path: str | os.PathLike[str], importance: Importance) -> None:
    from gguf import GGUFValue, GGUFValueType

    metadata = {
        "general.type": GGUFValue("imatrix", GGUFValueType.STRING),
        _DATASETS: GGUFValue(list(importance.datasets), GGUFValueType.ARRAY, GGUFValueType.STRING),
        _CHUNK_COUNT: GGUFValue(importance.chunk_count, GGUFValueType.UINT32),
        _CHUNK_SIZE: GGUFValue(importance.chunk_size, GGUFValueType.UINT32),
    }
    tensors = []
    for name, entry in sorted(importance.entries.items()):
        tensors += [_source(name + _SUMS, entry.sums), _source(name + _COUNTS, entry.counts[:, None])]
    write_gguf(path, metadata, tensors)


def _source(name: str, values: NDArray[np.floating]) -> TensorSource:
    return TensorSource(name, type_named("F32"), values.shape, lambda: [values.astype("<f4", copy=False)])


def _damaged(path: Path, fault: str) -> FormatError:
    return FormatError(f"{path} is a damaged importance file: {fault}. {_REMEDY}")


def _from_gguf(file: GGUFFile) -> Importance:
    def values(name: str) -> NDArray[np.float32]:
        if (tensor := file.tensors.get(name)) is None:
            raise _damaged(file.path, f"it lacks {name}")
        if tensor.type != "F32" or not tensor.size:
            raise _damaged(file.path, f"{name} should hold F32 values, but has {tensor.size} {tensor.type}")
        return tensor.data.reshape(-1).view("<f4")

    entries = {}
    for name in dict.fromkeys(n.rpartition(".")[0] for n in file.tensors if n.endswith((_SUMS, _COUNTS))):
        sums, counts = values(name + _SUMS), values(name + _COUNTS)
        if sums.size % counts.size:
            raise _damaged(file.path, f"{name} has {counts.size:,} counts for {sums.size:,} values")
        entries[name] = Entry(sums.reshape(counts.size, -1), counts.astype(np.float64).round())
    if not entries:
        kind = "a model, not an importance file" if file.architecture else "not an importance file"
        raise FormatError(
            f"{file.path} is {kind}. Give a file that `quantkit imatrix` or llama-imatrix made."
        )
    datasets = file.metadata.get(_DATASETS, [])
    if not isinstance(datasets, list) or not all(isinstance(dataset, str) for dataset in datasets):
        raise _damaged(file.path, f"{_DATASETS} is not a list of names")
    sizes = {key: file.metadata.get(key, 0) for key in (_CHUNK_COUNT, _CHUNK_SIZE)}
    for key, size in sizes.items():
        if type(size) is not int or not 0 <= size < 1 << 32:
            raise _damaged(file.path, f"{key} is not a count")
    return Importance(str(file.path), entries, tuple(datasets), *sizes.values())


class _Cursor:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rest = memoryview(MappedFile(path).buffer)

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.rest):
            raise _damaged(self.path, f"it calls for {size:,} bytes where {len(self.rest):,} are left")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def number(self) -> int:
        return int.from_bytes(self.take(4), "little", signed=True)

    def text(self, size: int) -> str:
        return str(self.take(size), "utf-8", "replace")


def _from_dat(cursor: _Cursor) -> Importance:
    path = cursor.path
    count, first_length = struct.unpack("<ii", bytes(cursor.rest[:8]).ljust(8, b"\xff"))
    if not (0 < count <= _MAX_ENTRIES and 0 < first_length <= _MAX_NAME):  # it has no magic number
        raise FormatError(f"{path} is not an importance file, in GGUF or llama.cpp's older format. {_REMEDY}")
    entries: dict[str, Entry] = {}
    for index in range(1, cursor.number() + 1):
        if not 0 < (length := cursor.number()) <= _MAX_NAME:
            raise _damaged(path, f"entry {index} of {count} has no proper name")
        name, calls, size = cursor.text(length), cursor.number(), cursor.number()
        if name in entries or size < 1:
            raise _damaged(path, f"{name} is {'there twice' if name in entries else 'empty'}")
        entries[name] = Entry(
            np.frombuffer(cursor.take(4 * size), "<f4")[None], np.array([calls or 1], float)
        )
    importance = Importance(str(path), entries)
    if cursor.rest:
        importance = replace(importance, chunk_count=max(0, cursor.number()))
    if cursor.rest and (dataset := cursor.text(cursor.number())):
        importance = replace(importance, datasets=(dataset,))
    if cursor.rest:
        raise _damaged(path, f"{len(cursor.rest):,} bytes follow its {count} entries")
    return importance
