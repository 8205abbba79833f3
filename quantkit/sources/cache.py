"""Where converted and downloaded models are kept. docs/models.md describes the layout.

An entry is a folder that counts only once its entry.json is there, which is written last. Whoever fills
or removes an entry holds its lock, which the system releases however the process ends.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from quantkit.convert.folder import PROCESSOR_FILES, file_names, is_checkpoint_file
from quantkit.errors import FormatError, StorageError, UnsupportedError
from quantkit.files import atomic_path, cache_folder
from quantkit.sources.checksums import checksums_of, crc32, header_size, starts_as_gguf

# A change that older releases would misread needs a new folder; new keys in entry.json do not.
_LAYOUT = "v1"
_RECORD = "entry.json"
_DAMAGE = (OSError, ValueError, LookupError, TypeError, FormatError, UnsupportedError)
_LOG = logging.getLogger("quantkit")
DOWNLOADS = "download"
PROJECTOR = "+mmproj"
"""Stands for the QUANT of a model's projector, which has one entry for all of its types."""
_DOWNLOADS_KEPT_SECONDS = 7 * 24 * 3600


def hub_entry(repo: str, quant: str) -> Path:
    return _root() / "hub" / repo.lower().replace("/", "--") / quant.lower()


def local_entry(folder: Path, quant: str) -> Path:
    """The entry for the folder's files as they are now."""
    states = _states(folder, filter(is_checkpoint_file, file_names(folder)))
    real = folder.resolve()
    label = re.sub(r"[^a-z0-9_-]+", "_", real.name.lower())[:40]
    return (
        _root()
        / "local"
        / f"{label}-{_digest(os.path.normcase(real))}"
        / f"{quant.lower()}-{_digest(states)}"
    )


def local_projector_entry(folder: Path) -> Path:
    return local_entry(folder, f"{PROJECTOR}.{_digest(_states(folder, PROCESSOR_FILES))}")


def _states(folder: Path, names: Iterable[str]) -> list[object]:
    states: list[object] = []
    for name in names:
        with suppress(OSError):  # conversion reports a broken link
            status = (folder / name).stat()
            states.append((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return states


def model_files(entry: Path, count: int) -> list[Path]:
    if count == 1:
        return [entry / "model.gguf"]
    return [entry / f"model-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def cached_model(entry: Path, *, repairs: bool = True) -> Path | None:
    """None if the entry has to be made. Only with `repairs` does a change to its weights count for that."""
    try:
        record, files = _read_record(entry)
        if [file.stat().st_size for file in files] != record["sizes"]:
            return None
        checked_at = (entry / _RECORD).stat().st_mtime_ns
        written = [file for file in files if file.stat().st_mtime_ns > checked_at]
        if "checksums" not in record:
            for file in written:  # parsing every header twice would slow each start
                header_size(file)
            return files[0] if all(map(starts_as_gguf, files)) else None
        recorded = dict(zip(files, record["checksums"], strict=True))
        if any(crc32(file, sums["header_bytes"]) != sums["header"] for file, sums in recorded.items()):
            return None
        if repairs and written:
            newest = max(file.stat().st_mtime_ns for file in written)
            if any(crc32(file, file.stat().st_size) != recorded[file]["whole"] for file in written):
                return None
            with suppress(OSError):  # so that they are read only once
                os.utime(entry / _RECORD, ns=(newest, newest))
        return files[0]
    except _DAMAGE:
        return None


def check_cached(model: Path, progress: Callable[[int, int], None]) -> None:
    """If the model is one of the cache's, compare all of its bytes with what was stored."""
    entry = model.resolve().parent
    try:
        record, files = _read_record(entry)
        if not entry.is_relative_to(_root().resolve()) or model.resolve() not in files:
            return
        sizes, sums = record["sizes"], [sums["whole"] for sums in record.get("checksums", ())]
    except _DAMAGE:
        return
    if not sums:
        _LOG.info(f"{model} was cached without checksums. To get them, delete its folder and use it again.")

    def advance(before: int, done: int) -> None:
        progress(before + done, sum(sizes))

    for index, (file, expected) in enumerate(zip(files, sums, strict=False)):
        if crc32(file, file.stat().st_size, partial(advance, sum(sizes[:index]))) != expected:
            with suppress(OSError):  # a record older than its files has them compared at the next use
                os.utime(entry / _RECORD, ns=(0, 0))
            raise FormatError(
                f"{file} is damaged: its bytes have changed since it was cached. "
                "Use the model by its folder or hub name, and it is made again."
            )


def _read_record(entry: Path) -> tuple[dict[str, Any], list[Path]]:
    record = json.loads((entry / _RECORD).read_bytes())
    return record, model_files(entry, len(record["sizes"]))


def fill(entry: Path, source: str, write: Callable[[], list[Path]]) -> Path:
    """Have `write` make the entry's `model_files`, unless another process gets there first."""
    from filelock import FileLock

    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(_lock_path(entry))
        try:
            lock.acquire(blocking=False)
        except TimeoutError:
            _LOG.info(f"Waiting for another process that is preparing {source}")
            lock.acquire()
        try:
            return cached_model(entry) or _fill_locked(entry, source, write)
        finally:
            lock.release()
    except OSError as error:
        raise StorageError(
            f"Cannot write to the cache in {_root()}: {error.strerror or error}. "
            "Make room there, or set QUANTKIT_CACHE to a folder that you can write to."
        ) from error


def _fill_locked(entry: Path, source: str, write: Callable[[], list[Path]]) -> Path:
    from importlib.metadata import version

    if _is_finished(entry):
        _LOG.warning(f"The cached copy of {source} is damaged, so it is made again.")
    _sweep(entry)
    _clear(entry)
    entry.mkdir(exist_ok=True)
    try:
        files = write()
        record = {
            "source": source,
            "sizes": [file.stat().st_size for file in files],
            "checksums": [checksums_of(file) for file in files],
            "quantkit": version("quantkit"),
        }
        with atomic_path(entry / _RECORD) as temporary:
            temporary.write_text(json.dumps(record), encoding="utf-8")
    except BaseException:
        _clear(entry)
        raise
    return files[0]


def _sweep(current: Path) -> None:
    """Remove what killed processes left, and conversions of the same folder's earlier contents."""
    from filelock import FileLock

    def is_outdated(entry: Path) -> bool:
        same_folder = entry.parent == current.parent and entry.parent.parent.name == "local"
        return same_folder and entry.name.rpartition("-")[2] != current.name.rpartition("-")[2]

    for entry in [*_root().glob("hub/*/*"), *_root().glob("local/*/*")]:
        if entry != current and entry.is_dir() and (is_outdated(entry) or not _is_finished(entry)):
            with suppress(OSError), FileLock(_lock_path(entry), blocking=False):  # a held lock is an OSError
                if is_outdated(entry) or not _is_finished(entry):
                    _clear(entry)


def _is_finished(entry: Path) -> bool:
    return os.path.exists(entry / _RECORD)


def _clear(entry: Path) -> None:
    """Remove the entry, but for shards that were downloaded whole and lately: the next try reuses them."""
    with suppress(OSError):
        (entry / _RECORD).unlink(missing_ok=True)
        recent = time.time() - _DOWNLOADS_KEPT_SECONDS
        whole = [path for path in (entry / DOWNLOADS).rglob("*") if path.suffix.lower() == ".gguf"]
        if not any(path.stat().st_mtime > recent for path in whole):
            shutil.rmtree(entry)
            return
        for path in [*entry.iterdir(), *entry.rglob("*.incomplete")]:
            if path.name != DOWNLOADS:
                path.unlink()


def _root() -> Path:
    return cache_folder() / "models" / _LAYOUT


def _lock_path(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.lock")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
