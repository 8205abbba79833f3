"""Arrays that grow with the model, and so lie in files: the system can take their pages back."""

import math
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from quantkit.errors import StorageError
from quantkit.format.room import require_room

_SLACK = 256  # kernels may read a group past the end


def mapped_zeros(folder: Path, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """Its file has no name, and goes when the array does."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        folder.mkdir(parents=True, exist_ok=True)
        require_room(folder, size)  # a write to a map has no way to fail but a signal
        with TemporaryFile(dir=folder) as file:
            raw = np.asarray(np.memmap(file, np.uint8, "w+", shape=size + _SLACK))
    except OSError as error:
        raise StorageError(
            f"Cannot keep a temporary file in {folder}: {error.strerror or error}. Use another folder."
        ) from error
    return raw[:size].view(dtype).reshape(shape)
