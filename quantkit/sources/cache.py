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
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from quantkit.convert.folder import PROCESSOR_FILES, file_names, is_checkpoint_file
from quantkit.errors import FormatError, StorageError, UnsupportedError
from quantkit.files import atomic_path, cache_folder
from quantkit.sources.checksums import checksums_of, crc32, header_size, starts_as_gguf
from quantkit.sources.spec import split_revision

if TYPE_CHECKING:
    from filelock import BaseFileLock

# A change that older releases would misread needs a new folder; new keys in entry.json do not.
_LAYOUT = "v1"
_RECORD = "entry.json"
_DAMAGE = (OSError, ValueError, LookupError, TypeError, FormatError, UnsupportedError)
_LOG = logging.getLogger("quantkit")
DOWNLOADS = "download"
_UPDATE = "update"
_OWN = re.compile(
    rf"\.?(?:model(?:-\d{{5}}-of-\d{{5}})?\.gguf|{_RECORD})(?:\.\w+\.(?:partial|lock))?"
    rf"|{DOWNLOADS}|{_UPDATE}|reviewed|postponed"
)
PROJECTOR = "+mmproj"
"""Stands for the QUANT of a model's projector, which has one entry for all of its types."""
_DOWNLOADS_KEPT_SECONDS = 7 * 24 * 3600


def hub_entry(repo: str, quant: str) -> Path:
    name, revision = split_revision(repo)
    folder = name.lower().replace("/", "--") + (f"@{quote(revision, safe='')}" if revision else "")
    return root() / "hub" / folder / quant.lower().replace("/", "%2f")


def entries() -> list[Path]:
    """Finished or not."""
    return sorted(filter(os.path.isdir, [*root().glob("hub/*/*"), *root().glob("local/*/*")]))


def source_of(entry: Path) -> str:
    """Its owner/repo[@revision] or its checkpoint's folder, as well as an unfinished entry can tell."""
    sources = (record_of(one).get("source") for one in [entry, *entry.parent.glob("*")])
    source = next((source for source in sources if isinstance(source, str)), None)
    if entry.parent.parent.name == "local":
        return source or entry.parent.name
    name, at, revision = entry.parent.name.partition("@")
    return split_revision(source or name.replace("--", "/"))[0] + at + unquote(revision)


def quant_of(entry: Path) -> str:
    return entry.name.rpartition("-")[0] if entry.parent.parent.name == "local" else unquote(entry.name)


def is_own(name: str) -> bool:
    """Whether quantkit gives that name to anything in an entry."""
    return bool(_OWN.fullmatch(name))


def record_of(entry: Path) -> dict[str, Any]:
    """Empty if the entry is unfinished."""
    with suppress(*_DAMAGE):
        record = _read_record(entry)[0]
        names, added = record.get("files", []), record.get("added", 0)
        if all(isinstance(name, str) for name in names) and isinstance(added, int):
            return record
    return {}


def local_entry(folder: Path, quant: str) -> Path:
    """The entry for the folder's files as they are now."""
    states = _states(folder, filter(is_checkpoint_file, file_names(folder)))
    real = folder.resolve()
    label = re.sub(r"[^a-z0-9_-]+", "_", real.name.lower())[:40]
    return (
        root()
        / "local"
        / f"{label}-{digest_of(os.path.normcase(real))}"
        / f"{quant.lower()}-{digest_of(states)}"
    )


def local_projector_entry(folder: Path) -> Path:
    return local_entry(folder, f"{PROJECTOR}.{digest_of(_states(folder, PROCESSOR_FILES))}")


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
        if not entry.is_relative_to(root().resolve()) or model.resolve() not in files:
            return
        sizes, sums = record["sizes"], [sums["whole"] for sums in record.get("checksums", ())]
    except _DAMAGE:
        return
    if not sums:
        _LOG.info(f"{model} was cached without checksums. To get them, remove it and use it again.")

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


def fill(
    entry: Path,
    source: str,
    write: Callable[[Path], list[Path]],
    notes: Mapping[str, object] | None = None,
    *,
    updates: bool = False,
) -> Path:
    """Have `write` make `model_files` in the folder that it is given, unless another process is first.

    `notes` go into the record. With `updates`, an entry whose record has other notes is replaced.
    """
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with acquired(lock_of(entry), source):
            kept, notes = cached_model(entry), notes or {}
            if kept and (not updates or is_current(entry, source, notes)):
                return kept
            record = {"source": source, "added": time.time_ns(), **notes}
            _sweep(entry)
            if kept:
                path = _replace(entry, record, write)
            else:
                if _is_finished(entry):
                    _LOG.warning(f"The cached copy of {source} is damaged, so it is made again.")
                path = _write(entry, record, write)[0]
            _LOG.info(f"Cached as {path}")
            return path
    except OSError as error:
        raise StorageError(
            f"Cannot write to the cache in {root()}: {error.strerror or error}. "
            "Make room there, or set QUANTKIT_CACHE to a folder that you can write to."
        ) from error


def is_current(entry: Path, source: str, notes: Mapping[str, object]) -> bool:
    """An older record has no notes. Its download is told by the commit, and its conversion is made again."""
    record = record_of(entry)
    if "content" not in record:
        return "files" in notes and record.get("source") == source
    return all(record.get(key) == value for key, value in notes.items())


def acquired(lock: "BaseFileLock", source: str) -> AbstractContextManager[object]:
    try:
        return lock.acquire(blocking=False)
    except TimeoutError:
        _LOG.info(f"Waiting for another process that is preparing {source}")
        return lock.acquire()


def _write(folder: Path, record: Mapping[str, object], write: Callable[[Path], list[Path]]) -> list[Path]:
    from importlib.metadata import version

    _clear(folder)
    folder.mkdir(exist_ok=True)
    try:
        files = write(folder)
        measured = {
            "sizes": [file.stat().st_size for file in files],
            "checksums": [checksums_of(file) for file in files],
            "quantkit": version("quantkit"),
        }
        with atomic_path(folder / _RECORD) as temporary:
            temporary.write_text(json.dumps({**record, **measured}), encoding="utf-8")
    except BaseException:
        _clear(folder)
        raise
    return files


def _replace(entry: Path, record: Mapping[str, object], write: Callable[[Path], list[Path]]) -> Path:
    """Only renames touch the old copy, so whoever has it open keeps it. A reader between them waits."""
    old_record, old = _read_record(entry)
    new = _write(entry / _UPDATE, {**record, "added": old_record.get("added", 0)}, write)
    moved = [file.replace(entry / file.name) for file in [*new, entry / _UPDATE / _RECORD]]
    for file in set(old) - set(moved):
        file.unlink()
    shutil.rmtree(entry / _UPDATE)
    return moved[0]


def _sweep(current: Path) -> None:
    """Remove what killed processes left, and conversions of the same folder's earlier contents."""

    def is_outdated(entry: Path) -> bool:
        same_folder = entry.parent == current.parent and entry.parent.parent.name == "local"
        return same_folder and entry.name.rpartition("-")[2] != current.name.rpartition("-")[2]

    def debris(entry: Path) -> Path:
        return entry if is_outdated(entry) or not _is_finished(entry) else entry / _UPDATE

    for entry in entries():
        if entry != current and os.path.isdir(debris(entry)) and not debris(entry).is_symlink():
            with suppress(OSError), lock_of(entry).acquire(blocking=False):  # a held lock is an OSError
                _clear(debris(entry))


def _is_finished(entry: Path) -> bool:
    return os.path.exists(entry / _RECORD)


def _clear(entry: Path) -> None:
    """Remove what we wrote in the entry, but for recent downloads: the next try goes on with them."""
    with suppress(OSError):
        (entry / _RECORD).unlink(missing_ok=True)
        recent = time.time() - _DOWNLOADS_KEPT_SECONDS
        for path in [path for path in entry.iterdir() if is_own(path.name)]:
            if path.is_symlink() or not path.is_dir():
                path.unlink()
            elif path.name != DOWNLOADS or not any(one.stat().st_mtime > recent for one in path.iterdir()):
                shutil.rmtree(path)
        entry.rmdir()


def root() -> Path:
    return cache_folder() / "models" / _LAYOUT


def lock_of(entry: Path) -> "BaseFileLock":
    from filelock import FileLock

    return FileLock(entry.with_name(f"{entry.name}.lock"))


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
