"""One tensor of an open file."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import UnsupportedError
from quantkit.format.mapping import MappedFile
from quantkit.format.type_ids import StoredType, stored_type
from quantkit.reference.types import GGMLType, type_named

# Small enough that a decoder's temporaries stay in cache, and large enough to hide Python's overhead.
PIECE_VALUES = 1 << 19


class Tensor:
    """`shape` is in NumPy order. For a type of unknown layout, `nbytes` is the room the file leaves it."""

    def __init__(
        self, name: str, shape: tuple[int, ...], stored: StoredType, file: MappedFile, start: int, nbytes: int
    ) -> None:
        self.name = name
        self.shape = shape
        self.type = stored.name
        self.nbytes = nbytes
        self._stored = stored
        self._file = file
        self._start = start

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def type_id(self) -> int:
        return self._stored.id

    @property
    def refusal(self) -> str | None:
        """Why the values cannot be read and what to do, to follow "tensor 'name' "; None if they can."""
        return self._stored.refusal

    @property
    def ggml_type(self) -> GGMLType:
        """The type to decode with. Raises UnsupportedError if quantkit cannot read the values."""
        if self._stored.refusal or self._stored.blocks is None:
            raise UnsupportedError(f"{self._file.path}: tensor {self.name!r} {self._stored.refusal}")
        return self._stored.blocks

    @property
    def data(self) -> NDArray[np.uint8]:
        """The stored bytes, mapped read-only, as [..., row_bytes]; flat if the layout is unknown."""
        self._file.check_unchanged()
        offset = self._start if self.nbytes else 0
        flat = np.frombuffer(self._file.buffer, np.uint8, self.nbytes, offset)
        if self._stored.blocks is None:
            return flat
        *rows, columns = self.shape or (1,)
        return flat.reshape(*rows, self._stored.blocks.row_bytes(columns))

    def release(self, start_byte: int = 0, stop_byte: int | None = None) -> None:
        """Call when done with those bytes: it raises FileChangedError if they may not have been the model's.

        Their pages leave the resident set, where the system can. `data` stays readable.
        """
        self._file.check_unchanged()
        start, stop, _ = slice(start_byte, stop_byte).indices(self.nbytes)
        self._file.release(self._start + start, self._start + stop)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {self.type} {list(self.shape)}>"


class MadeTensor(Tensor):
    """One that the model's files do not hold. `make` gives its values or bytes anew at each use of `data`."""

    def __init__(
        self, name: str, shape: tuple[int, ...], make: Callable[[], NDArray[Any]], type_name: str = "F32"
    ) -> None:
        ggml_type = type_named(type_name)
        self.name, self.shape, self.type, self._make = name, shape, ggml_type.name, make
        self.nbytes, self._stored = ggml_type.row_bytes(self.size), stored_type(ggml_type.id)

    @property
    def data(self) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self._make()).view(np.uint8).reshape(*self.shape[:-1], -1)

    def release(self, start_byte: int = 0, stop_byte: int | None = None) -> None:
        """Nothing of it is mapped."""


def pieces(tensor: Tensor) -> Iterator[NDArray[np.uint8]]:
    """Yield the data as flat runs of whole blocks, releasing each, so that no shape costs more memory."""
    step = tensor.ggml_type.row_bytes(PIECE_VALUES)
    flat = tensor.data.reshape(-1)
    for start in range(0, tensor.nbytes, step):
        yield flat[start : start + step]
        tensor.release(start, start + step)
