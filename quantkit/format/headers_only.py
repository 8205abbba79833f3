"""GGUF files of which only the headers are at hand. They can be checked and planned, but not run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.format import GGUFFile, Tensor
from quantkit.format.header import Header, read_header
from quantkit.format.mapping import MappedFile
from quantkit.format.output import OutputFile
from quantkit.format.reader import _check_shards_belong_together
from quantkit.format.type_ids import stored_type
from quantkit.reference.types import type_named

_READ_WHEN_CHECKING = "rope_freqs.weight"
_MOST_FREQUENCIES = 1 << 16


class Beginning(MappedFile):
    """The first bytes of a file of `size`."""

    def __init__(self, path: Path, head: bytes, size: int) -> None:
        self.path, self.size, self._head, self._map = path, size, head, None

    @property
    def buffer(self) -> Any:
        return self._head


def file_of(headers: Sequence[Header]) -> GGUFFile:
    if len(headers) > 1:
        _check_shards_belong_together(headers)
    file = GGUFFile(headers)
    # Its values have no bearing on memory, so ones stand in for them.
    if (tensor := file.tensors.get(_READ_WHEN_CHECKING)) and not tensor.refusal:
        ones = np.ones(min(tensor.size, _MOST_FREQUENCIES), "<f4").tobytes()
        stored, data = stored_type(type_named("F32").id), Beginning(file.path, ones, len(ones))
        file.tensors[tensor.name] = Tensor(tensor.name, tensor.shape, stored, data, 0, len(ones))
    return file


def header_of(file: OutputFile) -> GGUFFile:
    return file_of([read_header(Beginning(file.path, file.header, file.size))])
