"""Keeps what a model has written in the cache, chunk by chunk."""

import hashlib
import logging
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from quantkit.errors import StorageError
from quantkit.files import atomic_path, cache_folder
from quantkit.format import GGUFFile
from quantkit.quantizer.texts.prompts import FILES
from quantkit.runtime.options.settings import Settings

_EDITION = 1
"""Raise it when the same prompts would give other chunks."""
_SAMPLES, _SAMPLE_BYTES = 4, 1024
_DAMAGE = (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile)
_SCRATCH = ".scratch"


def key_of(file: GGUFFile, settings: Settings, size: int, held_out: bool) -> str:
    """A model is known by its metadata and by samples of each tensor, wherever it lies."""
    rope = (settings.rope_scaling, settings.rope_scale, settings.yarn_orig_ctx, settings.rope_freq_base)
    digest = hashlib.sha256(ascii((_EDITION, size, held_out, rope, dict(file.metadata))).encode())
    for prompts in FILES:
        digest.update(prompts.read_bytes())
    with file.reading():
        for tensor in file.tensors.values():
            digest.update(ascii(tensor).encode())
            data = tensor.data.reshape(-1)
            for part in range(_SAMPLES):
                digest.update(data[len(data) * part // _SAMPLES :][:_SAMPLE_BYTES].tobytes())
            tensor.release()
    return digest.hexdigest()[:24]


class Store:
    def __init__(self, key: str) -> None:
        self._path = cache_folder() / "texts" / f"{key}.npz"

    def load(self) -> dict[int, list[int]]:
        """By their numbers. Empty if the entry is missing, or fails its checksums."""
        with suppress(*_DAMAGE), self._path.open("rb") as file, np.load(file) as entry:
            return dict(zip(entry["numbers"].tolist(), entry["chunks"].tolist(), strict=True))
        return {}

    def save(self, chunks: dict[int, list[int]]) -> None:
        with atomic_path(self._path) as partial, partial.open("wb") as file:
            np.savez(file, numbers=np.array(list(chunks)), chunks=np.array(list(chunks.values()), np.int32))

    @contextmanager
    def filling(self) -> Iterator[Path]:
        """Keeps other writers of the entry waiting, and gives a folder that lasts as long as the block."""
        folder, scratch = self._path.parent, self._path.with_suffix(_SCRATCH)
        with ExitStack() as held:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                for other in folder.glob(f"*{_SCRATCH}"):  # what killed writers left
                    with suppress(OSError), _lock(other).acquire(blocking=False):
                        shutil.rmtree(other)
                lock = _lock(scratch)
                try:
                    held.enter_context(lock.acquire(blocking=False))
                except TimeoutError:
                    logging.getLogger("quantkit").info("Waiting for another process that writes the text.")
                    held.enter_context(lock.acquire())
                scratch.mkdir(exist_ok=True)
            except OSError as error:
                raise StorageError(
                    f"Cannot write to the cache in {folder}: {error.strerror or error}. "
                    "Make room there, or set QUANTKIT_CACHE to a folder that you can write to."
                ) from error
            held.callback(shutil.rmtree, scratch, ignore_errors=True)
            yield scratch


def _lock(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"))
