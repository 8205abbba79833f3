"""Opens a GGUF model, whole or in shards, as metadata and memory-mapped tensors."""

import copy
import os
import reprlib
from collections.abc import Container, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from quantkit.errors import FormatError
from quantkit.format.header import Header, damaged, read_header
from quantkit.format.impostors import refuse_impostor
from quantkit.format.mapping import MappedFile
from quantkit.format.placement import place_tensors
from quantkit.format.shards import SPLIT_COUNT, SPLIT_NUMBER, SPLIT_TENSORS, model_in_folder, shard_paths
from quantkit.format.tensor import Tensor
from quantkit.format.values import Metadata
from quantkit.format.watching import Reading

if TYPE_CHECKING:
    import gguf

_Kind = TypeVar("_Kind")
_Default = TypeVar("_Default")
_REQUIRED: Any = object()
_KIND_NAMES = {int: "an integer", float: "a number", str: "a string", bool: "true or false", list: "an array"}


class GGUFFile:
    """An open model. `shards` lists its files; `path` and `metadata` are those of the first."""

    def __init__(self, headers: Sequence[Header]) -> None:
        self._files = [header.file for header in headers]
        self.shards = tuple(file.path for file in self._files)
        self.path = self.shards[0]
        self.metadata = Metadata(headers[0].fields)
        self.tensors: dict[str, Tensor] = place_tensors(headers)

    @property
    def architecture(self) -> str | None:
        name = self.metadata.get("general.architecture")
        return name if isinstance(name, str) else None

    @overload
    def get(self, key: str, kind: type[_Kind]) -> _Kind: ...
    @overload
    def get(self, key: str, kind: type[_Kind], default: _Default) -> _Kind | _Default: ...
    def get(self, key: str, kind: type[Any], default: Any = _REQUIRED) -> Any:
        """The value of `key`, checked to be an int, float, str, bool or list. An int passes as a float."""
        if key not in self.metadata:
            if default is _REQUIRED:
                raise FormatError(f"{self.path} lacks the metadata key {key}. Download or convert it again.")
            return default
        value = self.metadata[key]
        if kind is float and type(value) is int:
            return float(value)
        if type(value) is not kind:
            raise FormatError(
                f"{self.path}: metadata key {key} should be {_KIND_NAMES[kind]}, but is "
                f"{reprlib.repr(value)}. Download or convert the model again."
            )
        return value

    def typed_metadata(self) -> "dict[str, gguf.GGUFValue]":
        """A copy of the metadata with its stored types, in the form that `write_gguf` takes."""
        return {key: field.to_gguf() for key, field in self.metadata.fields.items()}

    def with_tensors(self, tensors: Iterable[Tensor], without: Container[str] = ()) -> "GGUFFile":
        """The same open model, with those tensors added or in the place of its own."""
        other = copy.copy(self)
        other.tensors = {name: tensor for name, tensor in self.tensors.items() if name not in without}
        other.tensors |= {tensor.name: tensor for tensor in tensors}
        return other

    def check_unchanged(self) -> None:
        """Raises FileChangedError, from then on, once a shard has been written to. It takes microseconds."""
        for file in self._files:
            file.check_unchanged()

    def reading(self) -> AbstractContextManager[None]:
        """A block whose result, or failure, gives way to FileChangedError if the model has changed."""
        return Reading(self._files)

    def close(self) -> None:
        """Unmap the files. The metadata, and arrays already taken from `Tensor.data`, stay valid."""
        for file in self._files:
            file.close()

    def __enter__(self) -> "GGUFFile":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            Reading(self._files).__exit__(kind)
        finally:
            self.close()

    def __repr__(self) -> str:
        return f"<GGUFFile {str(self.path)!r}: {len(self.tensors)} tensors>"


def open_gguf(path: str | os.PathLike[str]) -> GGUFFile:
    """Open a .gguf file, any shard of a model or a folder of shards. Only the headers are read."""
    given = model_in_folder(Path(path)) if os.path.isdir(path) else Path(path)
    with ExitStack() as on_failure:

        def read(shard: Path) -> Header:
            refuse_impostor(shard)
            file = MappedFile(shard)
            on_failure.callback(file.close)
            with Reading([file]):
                header = read_header(file)
            file.release(0, file.size)  # what is needed of the header has been copied
            return header

        headers = [read(given)]
        # llama-gguf-split leaves a count of 0 in a file that it has merged.
        if (count := _split_value(headers[0], SPLIT_COUNT) or 1) > 1:
            headers = [headers[0] if shard == given else read(shard) for shard in shard_paths(given, count)]
            _check_shards_belong_together(headers)
        model = GGUFFile(headers)
        on_failure.pop_all()
    return model


def _split_value(header: Header, key: str) -> int | None:
    if (field := header.fields.get(key)) is None:
        return None
    if type(field.value) is not int or field.value < 0:
        raise damaged(header.file, f"{key} is not a count")
    return field.value


def _check_shards_belong_together(headers: Sequence[Header]) -> None:
    tensor_count = sum(len(header.entries) for header in headers)
    for key in (SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS):
        for index, header in enumerate(headers):
            expected = {SPLIT_NUMBER: index, SPLIT_COUNT: len(headers), SPLIT_TENSORS: tensor_count}[key]
            found = _split_value(header, key)
            if found != expected and (found is not None or key != SPLIT_TENSORS):
                raise FormatError(
                    f"{header.file.path} does not match the shards beside it: its {key} is "
                    f"{'missing' if found is None else found}, but should be {expected}. "
                    "Download all shards again from one source, and keep their names."
                )
