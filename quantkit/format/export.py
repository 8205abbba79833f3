"""Writes a model's tensors as floats to safetensors, npy or GGUF."""

import difflib
import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from quantkit.errors import ArgumentError, StorageError
from quantkit.files import check_not_in_use
from quantkit.format.array_files import Progress, write_npy, write_safetensors
from quantkit.format.decoding import Decoding, is_integer
from quantkit.format.reader import GGUFFile
from quantkit.format.report import readable_size
from quantkit.format.room import free_bytes
from quantkit.format.shards import SPLIT_KEYS
from quantkit.format.tensor import Tensor, pieces
from quantkit.format.writer import TensorSource, write_gguf
from quantkit.reference.types import TYPES_BY_NAME, GGMLType

if TYPE_CHECKING:
    import gguf

SUFFIXES = (".safetensors", ".npy", ".gguf")
_F32 = TYPES_BY_NAME["F32"]
_FILE_TYPES = {"F32": "ALL_F32", "F16": "MOSTLY_F16", "BF16": "MOSTLY_BF16"}
# Matrices that llama.cpp feeds to operations that it has only in float32.
_NEEDS_F32 = re.compile(
    r"_norm|conv|\.bias$|\.ssm_[ad]$|position_embd|token_types|ffn_gate_inp|time_mix_(first|lerp)"
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportFile:
    """Where to write, and in which type. Checked when made, which needs no model."""

    path: Path
    dtype: GGMLType

    def __post_init__(self) -> None:
        if self.suffix not in SUFFIXES:
            raise ArgumentError(
                f"Cannot tell the format of {self.path} from its name. End it in .safetensors, .npy or "
                ".gguf, or in / for a checkpoint folder."
            )
        if self.suffix == ".npy" and self.dtype.name == "BF16":
            raise ArgumentError(f"Cannot write {self.path}: npy has no bf16. Use f32, f16 or .safetensors.")
        if not os.path.isdir(self.path.parent):
            raise StorageError(f"Cannot write {self.path}: there is no folder {self.path.parent}. Create it.")

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()


def select_tensors(file: GGUFFile, patterns: Sequence[str]) -> list[Tensor]:
    """In file order, those that any glob matches; with no globs, all."""
    if not file.tensors:
        raise ArgumentError(f"{file.path} has no tensors, only metadata. Give a file with weights.")
    chosen = set() if patterns else set(file.tensors)
    for pattern in patterns:
        # A name can itself hold brackets.
        names = [pattern] if pattern in file.tensors else [n for n in file.tensors if fnmatchcase(n, pattern)]
        if not names:
            near = "".join(f" (nearest: {n!r})" for n in difflib.get_close_matches(pattern, file.tensors, 1))
            raise ArgumentError(
                f"No tensor of {file.path} matches {pattern!r}{near}. "
                "`quantkit inspect --tensors` lists them."
            )
        chosen.update(names)
    return [tensor for name, tensor in file.tensors.items() if name in chosen]


def export(
    file: GGUFFile,
    tensors: Sequence[Tensor],
    target: ExportFile,
    decoding: Decoding,
    progress: Progress | None,
) -> None:
    """Write the whole file or nothing. What the header can show to be impossible is refused first."""
    check_not_in_use([target.path], file.shards)
    if target.suffix == ".npy" and len(tensors) > 1:
        raise ArgumentError(
            f"Cannot write {target.path}: npy holds one tensor, but {len(tensors):,} are selected. "
            "Name one with --tensor, or write .safetensors."
        )
    is_mixed = any(
        t.type != "F32" and (t.refusal or not is_integer(t.ggml_type)) for t in file.tensors.values()
    )
    sources = [_source(tensor, _output_type(tensor, target, is_mixed), decoding) for tensor in tensors]
    require_room_for(target.path, sum(source.nbytes for source in sources))

    if target.suffix == ".gguf":
        write_gguf(target.path, _metadata(file, target.dtype), sources, progress)
    elif target.suffix == ".npy":
        write_npy(target.path, sources[0], progress)
    else:
        write_safetensors(target.path, sources, progress)
    if others := [source.ggml_type.name for source in sources if source.ggml_type != target.dtype]:
        kinds = " or ".join(sorted(set(others)))
        _log.info(
            "%s of %s tensors are stored as %s, as llama.cpp expects.", len(others), len(sources), kinds
        )


def _output_type(tensor: Tensor, target: ExportFile, is_mixed: bool) -> GGMLType:
    stored = tensor.ggml_type  # refuses a type that cannot be decoded
    if target.suffix != ".gguf":
        return target.dtype
    if is_integer(stored):  # indices, not weights
        return stored
    is_vector = math.prod(tensor.shape[:-1]) == 1
    # Whoever narrowed the other tensors of a model left these in F32 for a reason.
    is_kept = stored == _F32 and (is_mixed or _NEEDS_F32.search(tensor.name))
    return _F32 if is_vector or is_kept else target.dtype


def _source(tensor: Tensor, output: GGMLType, decoding: Decoding) -> TensorSource:
    chunks = partial(pieces, tensor) if is_integer(output) else partial(decoding.chunks, tensor, output)
    return TensorSource(tensor.name, output, tensor.shape, chunks)


def _metadata(file: GGUFFile, dtype: GGMLType) -> "dict[str, gguf.GGUFValue]":
    from gguf import GGUFValue, GGUFValueType, Keys, LlamaFileType

    metadata = {key: value for key, value in file.typed_metadata().items() if key not in SPLIT_KEYS}
    if Keys.General.FILE_TYPE in metadata:
        file_type = LlamaFileType[_FILE_TYPES[dtype.name]]
        metadata[Keys.General.FILE_TYPE] = GGUFValue(file_type.value, GGUFValueType.UINT32)
    return metadata


def require_room_for(path: Path, nbytes: int) -> None:
    if nbytes > (free := free_bytes(path.parent)):
        raise StorageError(
            f"Cannot write {path}: it needs {readable_size(nbytes)}, and its disk has "
            f"{readable_size(int(free))} free. Make room, or write less with --dtype or --tensor."
        )
