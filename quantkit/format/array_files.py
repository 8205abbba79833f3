"""Writes safetensors and npy a chunk at a time; their own libraries want whole arrays in memory."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from quantkit.errors import ArgumentError
from quantkit.files import atomic_path
from quantkit.format.values import U64, spell_stray_bytes
from quantkit.format.writer import TensorSource, write_data

Progress = Callable[[int, int], None]


def write_safetensors(
    path: Path,
    tensors: Sequence[TensorSource],
    progress: Progress | None = None,
    metadata: dict[str, str] | None = None,
) -> None:
    """For plain types, which safetensors names as ggml does."""
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for tensor in tensors:
        if tensor.name == "__metadata__" or spell_stray_bytes(tensor.name) != tensor.name:
            raise ArgumentError(
                f"Cannot write {path}: safetensors does not allow the tensor name {tensor.name!r}. "
                "Write .gguf or .npy instead."
            )
        entries[tensor.name] = {
            "dtype": tensor.ggml_type.name,
            "shape": tensor.shape,
            "data_offsets": (offset, offset + tensor.nbytes),
        }
        offset += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # so that readers can map the data aligned
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(U64.pack(len(header)) + header)
        write_data(file, tensors, progress=progress)


def write_npy(path: Path, tensor: TensorSource, progress: Progress | None = None) -> None:
    """For the plain types that NumPy has."""
    header = {"descr": tensor.ggml_type.layout.str, "fortran_order": False, "shape": tensor.shape}
    with atomic_path(path) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        write_data(file, [tensor], progress=progress)
