"""Finds a checkpoint's tensors and reads them a few rows at a time.

The header is parsed here because the safetensors package gives NumPy no BF16 and tells no offsets.
"""

import json
import math
import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.convert.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX, file_names
from quantkit.errors import Error, FormatError, StorageError, UnsupportedError
from quantkit.format import refuse_impostor
from quantkit.format.watching import WatchedFile
from quantkit.models.mapping.settings import read_settings
from quantkit.reference.decode import decode
from quantkit.reference.types import GGMLType, type_named

_FLOAT_TYPES = ("F32", "F16", "BF16")
FP8, FP8_EXPONENT = "F8_E4M3", "F8_E8M0"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
SINGLE_FILE = "model.safetensors"
_SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{1,5})-of-(?P<count>\d{1,5})\.safetensors", re.I)
_PLAIN_NAME = re.compile(r"[^/\\:\x00]+\.safetensors", re.I)


_BYTE_VALUES = {
    FP8_EXPONENT: np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32),
    "U8": np.arange(256, dtype=np.float32),
}
"""What each byte stands for in the types that GGUF lacks."""


@dataclass(frozen=True)
class Weight:
    """Its rows run along the last axis, counted through all the others. A vector's rows are its values."""

    file: WatchedFile
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def row_size(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def row_count(self) -> int:
        return math.prod(self.shape) // self.row_size

    def _bytes(self, values: int) -> int:
        return values if self.dtype in _BYTE_VALUES else type_named(self.dtype).row_bytes(values)

    def check(self, shape: tuple[int, ...], also: str | None = None) -> None:
        """`also` is another type, which the caller knows how to scale."""
        if self.dtype not in (*_FLOAT_TYPES, also):
            raise UnsupportedError(
                f"{self.path}: tensor {self.name!r} has type {self.dtype[:20]!r}. "
                f"Use the unquantized checkpoint, in one of: {', '.join(_FLOAT_TYPES)}."
            )
        self.check_shape(shape)
        if self.stop - self.start != self._bytes(math.prod(shape)):
            raise damaged(self.path, f"the size of tensor {self.name!r} does not match its shape")

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            raise FormatError(
                f"{self.path}: tensor {self.name!r} has shape {list(self.shape)}, but config.json implies "
                f"{list(shape)}. Check that both come from the same model."
            )

    def check_integers(self, shape: tuple[int, ...], also: str | None = None) -> None:
        if self.dtype not in ("I32", also):
            raise damaged(self.path, f"tensor {self.name!r} has type {self.dtype[:20]!r}, not I32")
        self.check(shape, self.dtype)

    def integers(self, shape: tuple[int, ...], also: str | None = None) -> NDArray[Any]:
        """The whole tensor, once it is checked."""
        self.check_integers(shape, also)
        return self.read_bytes(0, self.row_count).view(type_named(self.dtype).layout).reshape(shape)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        """Those rows."""
        piece, table = self.read_bytes(start, stop), _BYTE_VALUES.get(self.dtype)
        values = decode(piece, type_named(self.dtype)) if table is None else table.take(piece)
        return values.reshape(-1, *self.shape[1:][-1:])

    def read_stored(self, start: int, stop: int) -> tuple[NDArray[np.uint8], GGMLType]:
        """Those rows' bytes and their type: the file's own, if GGUF has it."""
        if self.dtype in _FLOAT_TYPES:
            return self.read_bytes(start, stop), type_named(self.dtype)
        return self.read(start, stop).view(np.uint8), type_named("F32")

    def read_bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        piece = np.empty(self._bytes((stop - start) * self.row_size), np.uint8)
        try:
            if self.file.read_into(piece.data, self.start + self._bytes(start * self.row_size)) != piece.size:
                raise damaged(self.path, "it was cut short while being read")
        except OSError as error:
            raise _unreadable(self.path, error) from error
        return piece


class NeedlessWeight(Weight):
    """It changes nothing, so the model need have no place for it."""


def find_weights(folder: Path) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for name in weight_files(folder, file_names(folder), str(folder)):
        for weight in read_weights(folder / name):
            if (other := weights.setdefault(weight.name, weight)) is not weight:
                raise FormatError(
                    f"{weight.path} and {other.path.name} both hold tensor {weight.name!r}. "
                    "Keep only one model's files in the folder."
                )
    return weights


def listed_names(folder: Path) -> list[str] | None:
    """Of the tensors, as far as the folder tells before it is complete."""
    with suppress(Error):  # `find_weights` will say what is wrong
        if (folder / SINGLE_FILE).exists():
            return [weight.name for weight in read_weights(folder / SINGLE_FILE)]
        return list(read_settings(folder / INDEX).get("weight_map", dict))
    return None


def weight_files(folder: Path, available: list[str], where: str) -> list[str]:
    """Which of the `available` names hold the model. The index, if they include it, is read from `folder`."""
    found = [name for name in available if _PLAIN_NAME.fullmatch(name) and not name.startswith(".")]
    found = [name for name in found if name != ADAPTER_WEIGHTS]
    if SINGLE_FILE in found:  # transformers also prefers it to an index
        return [SINGLE_FILE]
    if INDEX in available:
        wanted = _indexed_files(folder / INDEX)
    elif shard := next(filter(None, map(_SHARD_NAME.fullmatch, found)), None):
        numbers = (f"{n:0{len(shard['number'])}}" for n in range(1, int(shard["count"]) + 1))
        wanted = [f"{shard['stem']}-{number}-of-{shard['count']}.safetensors" for number in numbers]
    else:
        wanted = found
    if not wanted and ADAPTER_CONFIG in available:
        raise only_an_adapter(where)
    if not wanted:
        raise StorageError(
            f"{where} has no .safetensors weights (PyTorch .bin files are not read). "
            "Get the safetensors or GGUF version of the model."
        )
    # A name from the index is only ever matched against the listing, never opened.
    by_name = {name.lower(): name for name in found} | {name: name for name in found}
    chosen = {name: by_name.get(name) or by_name.get(name.lower(), "") for name in wanted}
    if missing := [name for name in wanted if not chosen[name]]:
        names = ", ".join(missing[:3]) + (", ..." if len(missing) > 3 else "")
        raise StorageError(
            f"{where} has {len(missing)} of its {len(wanted)} shards missing: {names}. "
            "Download what is missing into the same folder."
        )
    return sorted(set(chosen.values()))


def adapter_file(available: Container[str], where: str) -> str:
    if ADAPTER_WEIGHTS not in available:
        raise StorageError(
            f"{where} has {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS} (adapter_model.bin is not read). Save "
            f"the adapter as safetensors, or take {ADAPTER_CONFIG} out of the folder for the base model."
        )
    return ADAPTER_WEIGHTS


def only_an_adapter(where: str) -> StorageError:
    return StorageError(
        f"{where} has an adapter, but not the model that it changes. Put that model's config.json, tokenizer "
        "and .safetensors files in one folder with the adapter's."
    )


def _indexed_files(path: Path) -> list[str]:
    index = read_settings(path)
    names = index.get("weight_map", dict).values()
    for name in names:
        if not isinstance(name, str) or not _PLAIN_NAME.fullmatch(name):
            raise index.damaged(f"{name!r:.100} is not the name of a .safetensors file in the same folder")
    return sorted(set(names))


def read_weights(path: Path) -> list[Weight]:
    refuse_impostor(path)
    try:
        file = WatchedFile(path)
        size, length = file.size, int.from_bytes(file.read(0, 8), "little")
        if length > _MAX_HEADER_BYTES:
            raise damaged(path, "it does not start like a safetensors file")
        if 8 + length > size:
            raise _incomplete(path, f"its header needs {8 + length:,}", size)
        entries = json.loads(file.read(8, length))
    except OSError as error:
        raise _unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, "its header is not JSON") from error
    if not isinstance(entries, dict):
        raise damaged(path, "its header lists no tensors")
    entries.pop("__metadata__", None)

    weights = [_weight(file, name, entry, 8 + length) for name, entry in entries.items()]
    weights.sort(key=lambda weight: (weight.start, weight.stop))
    for first, second in pairwise(weights):
        if first.stop > second.start:
            raise damaged(path, f"tensors {first.name!r} and {second.name!r} overlap")
    if weights and weights[-1].stop > size:
        raise _incomplete(path, f"its tensors need {weights[-1].stop:,}", size)
    return weights


def _weight(file: WatchedFile, name: str, entry: object, data_start: int) -> Weight:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(stop)]}:
            if 0 <= start <= stop < 2**63 and all(type(size) is int for size in shape):
                return Weight(file, name, dtype, tuple(shape), data_start + start, data_start + stop)
    raise damaged(file.path, f"the entry of tensor {name[:100]!r} is malformed")


def damaged(path: Path, finding: str) -> FormatError:
    return FormatError(f"{path} is damaged: {finding}. Download it again.")


def _incomplete(path: Path, need: str, size: int) -> FormatError:
    return FormatError(
        f"{path} is incomplete: {need} bytes, but it has {size:,}. It was probably truncated; "
        "download it again."
    )


def _unreadable(path: Path, error: OSError) -> StorageError:
    return StorageError(f"Cannot read {path}: {error.strerror or error}. Check the file and its disk.")
