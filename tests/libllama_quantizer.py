"""libllama's quantizer in a lasting process: each llama-quantize takes seconds to build the IQ tables."""

import ctypes
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader
from numpy.typing import NDArray

from tests.libllama import _structure
from tests.llama_cpp import LlamaCpp


@contextmanager
def lasting_quantizer(llama_cpp: LlamaCpp) -> Iterator[Callable[[Path, Path, str], Path]]:
    """A function that writes the tensors that `LlamaCpp.quantize` does, from (source, target, recipe)."""
    header = (llama_cpp.prefix / "include" / "llama.h").read_text("utf-8")
    with ProcessPoolExecutor(1, get_context("spawn")) as process:

        def quantize(source: Path, target: Path, recipe: str) -> Path:
            if "IQ" not in recipe or "llama_model_imatrix_data" not in header:
                return llama_cpp.quantize(source, target, recipe)
            library, file_type = llama_cpp.library("llama"), llama_cpp.recipes[recipe]
            with llama_cpp.importance_for(source, recipe) as matrix:
                process.submit(_quantize, library, header, source, target, file_type, matrix).result()
            return target

        yield quantize


def _quantize(
    library: Path, header: str, source: Path, target: Path, file_type: int, matrix: Path | None
) -> None:
    llama = ctypes.CDLL(str(library))
    llama.llama_backend_init()
    llama.llama_model_quantize_default_params.restype = _structure(header, "llama_model_quantize_params")
    params = llama.llama_model_quantize_default_params()
    params.ftype, params.nthread = file_type, 1
    if matrix:
        means, entry = _mean_squares(matrix), _structure(header, "llama_model_imatrix_data")
        names = [ctypes.create_string_buffer(name.encode()) for name in means]
        entries = (entry * (len(means) + 1))()  # an empty one ends the list
        for index, values in enumerate(means.values()):
            entries[index] = entry(ctypes.addressof(names[index]), values.ctypes.data, values.size)
        params.imatrix = ctypes.addressof(entries)
    if status := llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        raise RuntimeError(f"llama_model_quantize failed with {status} on {source}")


def _mean_squares(matrix: Path) -> dict[str, NDArray[Any]]:
    """Of each weight's inputs. An expert that no token reached has ones."""
    tensors, means = {tensor.name: tensor.data for tensor in GGUFReader(matrix).tensors}, {}
    for name in (name.removesuffix(".counts") for name in tensors if name.endswith(".counts")):
        counts = tensors[f"{name}.counts"].reshape(-1, 1)
        sums = tensors[f"{name}.in_sum2"].reshape(len(counts), -1)
        means[name] = np.where(counts > 0, sums / np.maximum(counts, 1), np.float32(1))
    return means
