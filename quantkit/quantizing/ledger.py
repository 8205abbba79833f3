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


def _states(paths: Iterable[Path]) -> list[list[str | int]]:
    return [[os.path.realpath(path), (status := path.stat()).st_size, status.st_mtime_ns] for path in paths]


class Ledger:
    """A note in the cache. One that is missing, damaged or for other `options` or inputs says nothing."""

    def __init__(self, output: Path, options: object) -> None:
        name = hashlib.sha256(os.fsencode(os.path.realpath(output))).hexdigest()[:24]
        self._output, self._options = output, ascii(options)
        self._path = cache_folder() / "unfinished" / f"{name}.json"

    def _read(self, inputs: Iterable[Path]) -> dict[str, Any]:
        """Before the source is opened, `inputs` are only some of them."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            note: dict[str, Any] = json.loads(self._path.read_bytes())
            if note["options"] == self._options and all(one in note["inputs"] for one in _states(inputs)):
                return note
        return {}

    def _write(self, inputs: Iterable[Path], **facts: object) -> None:
        with suppress(OSError, StorageError):  # without it, work is only repeated
            self._path.parent.mkdir(parents=True, exist_ok=True)
            note = json.dumps({"options": self._options, "inputs": _states(inputs), **facts})
            with atomic_path(self._path) as partial:
                partial.write_text(note, encoding="utf-8")

    def written(self, inputs: Iterable[Path]) -> list[Path]:
        """The model's files, if they are as they were written."""
        with suppress(OSError, LookupError, TypeError):
            note = self._read(inputs)
            paths = [self._output.with_name(name) for name in note["names"]]
            return paths if _states(paths) == note["files"] else []
        return []

    def note_written(self, inputs: Iterable[Path], files: list[Path]) -> None:
        self._write(inputs, names=[path.name for path in files], files=_states(files))

    def size(self, inputs: Iterable[Path]) -> int | None:
        """What `--target-size auto` came to."""
        return size if type(size := self._read(inputs).get("size")) is int else None

    def note_size(self, inputs: Iterable[Path], size: int) -> None:
        self._write(inputs, size=size)

    def close(self) -> None:
        with suppress(OSError):
            self._path.unlink()
            self._path.parent.rmdir()
