"""What an unfinished command has settled about one of its models, so that a rerun repeats nothing."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantkit.errors import StorageError
from quantkit.files import atomic_path, cache_folder
from quantkit.quantizer.source import Source


def _state(path: Path) -> tuple[str, int, int] | None:
    with suppress(OSError):
        return os.path.realpath(path), (status := path.stat()).st_size, status.st_mtime_ns
    return None


def _digest(paths: Iterable[Path], *more: object) -> str:
    return hashlib.sha256(ascii((list(map(_state, paths)), more)).encode()).hexdigest()


class Ledger:
    """A note in the cache. One that is missing, damaged or for other `options` or inputs says nothing.

    Inputs count as they were when they were read, since they may be changed while the work goes on.
    """

    def __init__(self, output: Path, options: object, inputs: Iterable[Path]) -> None:
        name = hashlib.sha256(os.fsencode(os.path.realpath(output))).hexdigest()[:24]
        self._output, self._path = output, cache_folder() / "unfinished" / f"{name}.json"
        self._basis = {"options": _digest(inputs, options)}

    def add_source(self, source: Source) -> None:
        """Until it has been opened, any source passes. Some of its keys come from a model card."""
        general = [item for item in source.header.metadata.items() if item[0].startswith("general.")]
        self._basis["source"] = _digest(source.files, general)

    def _read(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, LookupError, TypeError):
            note: dict[str, Any] = json.loads(self._path.read_bytes())
            if all(note[key] == digest for key, digest in self._basis.items()):
                return note
        return {}

    def _write(self, **facts: object) -> None:
        with suppress(OSError, StorageError):  # without it, work is only repeated
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(self._path) as partial:
                partial.write_text(json.dumps(self._basis | facts), encoding="utf-8")

    def written(self) -> list[Path]:
        """The model's files, if they are as they were written."""
        with suppress(ValueError, LookupError, TypeError):
            note = self._read()
            paths = [self._output.with_name(name) for name in note["names"]]
            return paths if _digest(paths) == note["files"] else []
        return []

    def note_written(self, files: list[Path]) -> None:
        self._write(names=[path.name for path in files], files=_digest(files))

    def size(self) -> int | None:
        """What `--target-size auto` came to."""
        return size if type(size := self._read().get("size")) is int else None

    def note_size(self, size: int) -> None:
        self._write(size=size)

    def close(self) -> None:
        with suppress(OSError):
            self._path.unlink()
            self._path.parent.rmdir()
