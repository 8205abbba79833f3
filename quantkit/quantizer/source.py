"""A model to be encoded, whether a GGUF file or a checkpoint, as pieces that any thread may read."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import NumericError
from quantkit.format import GGUFFile, Tensor
from quantkit.reference.types import GGMLType, type_named

Stored = tuple[NDArray[np.uint8], GGMLType]

# Enough to hide Python's overhead, and little enough that a thread's floats stay in its caches.
PIECE_VALUES = 1 << 19


@dataclass(frozen=True)
class Piece:
    """Whole rows of one matrix of a tensor."""

    rows: range
    """Counted through all of the tensor's matrices."""
    read: Callable[[], tuple[NDArray[np.uint8], GGMLType]]
    """Gives [rows, row_bytes] and their type."""
    origin: str
    """The file and the tensor, for messages."""
    release: Callable[[], None] = lambda: None
    """Called once its bytes have been written."""

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Names the piece in complaints about its values."""
        try:
            yield
        except NumericError as error:
            raise NumericError(f"{self.origin}: {error}") from error


@dataclass(frozen=True)
class Source:
    header: GGUFFile
    """A checkpoint's has every tensor in F32, and no data."""
    pieces: Callable[[str], Iterator[Piece]]
    """Of the tensor of that name, in order."""
    files: tuple[Path, ...]
    """All that must not be overwritten."""

    def stacked_pieces(self, name: str) -> Iterator[Piece]:
        """Each within one matrix of `stacked_shape`."""
        if (shape := stacked_shape(self.header, name)) == self.header.tensors[name].shape:
            yield from self.pieces(name)
            return
        for piece in self.pieces(name):
            start, stop = piece.rows.start, piece.rows.stop
            cuts = range(start - start % shape[1] + shape[1], stop, shape[1])
            for rows in map(range, [start, *cuts], [*cuts, stop]):
                yield replace(piece, rows=rows, read=partial(_some_rows, piece, rows))


def _some_rows(piece: Piece, rows: range) -> Stored:
    data, stored = piece.read()
    return data[rows.start - piece.rows.start :][: len(rows)], stored


def stacked_shape(file: GGUFFile, name: str) -> tuple[int, ...]:
    """A tensor's shape. But DeepSeek V4 stores as one matrix a stack of them, each with its own input."""
    shape, groups = (
        file.tensors[name].shape,
        file.metadata.get(f"{file.architecture}.attention.output_group_count"),
    )
    if name.endswith(".attn_output_a.weight") and len(shape) == 2 and type(groups) is int:
        return (groups, shape[0] // groups, shape[1]) if groups > 0 and shape[0] % groups == 0 else shape
    return shape


def row_ranges(rows: range, columns: int, unit: int = 1) -> Iterator[range]:
    """Cut `rows` into pieces, each a multiple of `unit` rows."""
    step = unit * max(1, PIECE_VALUES // (unit * columns))
    return (rows[start : start + step] for start in range(0, len(rows), step))


def as_stored(values: NDArray[np.float32]) -> Stored:
    return np.ascontiguousarray(values, np.float32).view(np.uint8), type_named("F32")


def gguf_source(file: GGUFFile) -> Source:
    return Source(file, lambda name: _mapped_pieces(file.path, file.tensors[name]), file.shards)


def _mapped_pieces(path: Path, tensor: Tensor) -> Iterator[Piece]:
    if not tensor.size:
        return
    *stack, height, columns = (1, 1, *tensor.shape)
    stored, origin = tensor.ggml_type, f"{path}, tensor {tensor.name!r}"
    row_bytes = stored.row_bytes(columns)
    data = tensor.data.reshape(-1, row_bytes)

    def read(rows: range) -> tuple[NDArray[np.uint8], GGMLType]:
        return data[rows.start : rows.stop], stored

    for first in range(0, math.prod(stack) * height, height):
        for rows in row_ranges(range(first, first + height), columns):
            release = partial(tensor.release, rows.start * row_bytes, rows.stop * row_bytes)
            yield Piece(rows, partial(read, rows), origin, release)
