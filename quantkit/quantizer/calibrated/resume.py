"""What a long run keeps on disk so as to go on after an interruption.

Each record is a zip of arrays that appears whole or not at all. Its name has a digest of all that it depends
on, and its checksums are verified whenever it is read.
"""

import hashlib
import re
import time
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from quantkit import quantizer
from quantkit.errors import StorageError
from quantkit.files import atomic_path
from quantkit.kernels.cpu import encode
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.quantizer.calibrated.layers import Trial
from quantkit.quantizer.source import Source

Arrays = Mapping[str, NDArray[Any]]

SECONDS_BETWEEN_SNAPSHOTS = 30.0
_SNAPSHOT = "snapshot"
_RECORD = re.compile(r"([0-9a-f]{24})-[\w-]+\.npz")
_DAMAGE = (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile)


def _states(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    return [(str(path.resolve()), (status := path.stat()).st_size, status.st_mtime_ns) for path in paths]


def key_of(source: Source, trial: Trial, *more: object) -> str:
    kernels = (trial.settings.device, trial.settings.backend, str(current_target()), np.__version__)
    inputs = (_states([*source.files, *trial.file.shards]), trial.chunks.shape, kernels, more)
    digest = hashlib.sha256(ascii(inputs).encode() + trial.chunks.tobytes())
    for package in (quantizer, encode):
        for path in sorted(Path(package.__file__ or "").parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:24]


class Records:
    def __init__(self, folder: Path, key: str) -> None:
        self.folder, self._key = folder, key
        self._last_snapshot = time.monotonic()

    def _path(self, name: str) -> Path:
        return self.folder / f"{self._key}-{name}.npz"

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob(f"{self._key}-*.npz"))

    def make_folder(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(
                f"Cannot make the folder {self.folder}: {error.strerror or error}. Move what is in its way."
            ) from error

    def save(self, name: str, arrays: Arrays) -> None:
        self.make_folder()
        with atomic_path(self._path(name)) as partial, partial.open("wb") as file:
            np.savez(file, **cast(Any, arrays))

    def load(self, name: str, only: str | None = None) -> Arrays | None:
        """None if it is missing or damaged."""
        with suppress(*_DAMAGE), self._path(name).open("rb") as file, np.load(file) as record:
            return {key: record[key] for key in ([only] if only else record.files)}
        return None

    def require(self, name: str, only: str) -> NDArray[Any]:
        """An array that this run has saved or checked."""
        if (record := self.load(name, only)) is None:
            raise StorageError(f"{self.folder} was changed during the run. Run the command again.")
        return record[only]

    def offer_snapshot(self, layer: int, arrays: Arrays) -> None:
        """All that is needed to start at `layer`. It is large, so it is saved only now and then."""
        if time.monotonic() - self._last_snapshot >= SECONDS_BETWEEN_SNAPSHOTS:
            self.save(_SNAPSHOT, {**arrays, "layer": np.array(layer)})
            self._last_snapshot = time.monotonic()

    def snapshot(self) -> tuple[int, dict[str, NDArray[Any]]] | None:
        arrays = dict(self.load(_SNAPSHOT) or {})
        return (int(arrays.pop("layer")), arrays) if "layer" in arrays else None

    def drop_snapshot(self) -> None:
        with suppress(OSError):
            self._path(_SNAPSHOT).unlink()

    def clear(self, *, keep_own: bool = False) -> None:
        """Remove the folder's records, of any key, and the folder if that empties it."""
        with suppress(OSError):
            for path in list(self.folder.iterdir()):
                match = _RECORD.fullmatch(path.name)
                is_partial = re.fullmatch(r"\.[0-9a-f]{24}-.*\.(partial|lock)", path.name)
                if is_partial or (match and not (keep_own and match[1] == self._key)):
                    path.unlink()
            self.folder.rmdir()
