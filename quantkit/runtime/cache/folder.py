"""A private folder of checked files within a size limit, which several processes may share.

A file is a digest of its name and data, then the data. Its modification time is that of its last use. Readers
take no lock. Writers take turns, and keep the total size in a file, so that they seldom list the folder.
"""

import hashlib
import logging
import os
import re
import stat
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from quantkit.errors import StorageError
from quantkit.runtime.cache.runner import Bytes

_LOG = logging.getLogger("quantkit")
_IS_OURS = re.compile(r"[0-9a-f]{64}\.[a-z_]+").fullmatch
_DIGEST_BYTES = 32
_BLOCK_BYTES = 4096  # what a small file takes
_QUEUE_BYTES = 128 << 20
_LOCK_SECONDS = 30
_FILL_AFTER_EVICTING = 0.9


def private_folder(parent: Path) -> Path:
    """It lies inside the user's, which may hold other things and be open to other people."""
    folder = parent / "quantkit-prefixes"
    try:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or (sys.platform != "win32" and status.st_uid != os.geteuid()):
            raise StorageError(
                f"{folder} is a link, or another user's. Keep prefixes in a folder of your own."
            )
        if status.st_mode & 0o077:
            folder.chmod(0o700)
    except OSError as error:
        cause = f"{error.filename} is a file" if isinstance(error, FileExistsError) else error.strerror
        raise StorageError(
            f"Cannot keep prefixes in {parent}: {cause}. Give a folder that you can write to."
        ) from error
    return folder


class Folder:
    """For one thread. Files are written by another, which the process waits for when it exits."""

    def __init__(self, path: Path, limit: float) -> None:
        self._path, self._limit = path, limit
        self._damaged: set[str] = set()
        self._has_listed = self._has_warned = False
        self._start_writer()

    def _start_writer(self) -> None:
        self._process, self._writer = os.getpid(), ThreadPoolExecutor(1, "quantkit-prefixes")
        self._queue: deque[tuple[Future[None], str, int]] = deque()

    def __contains__(self, name: str) -> bool:
        return name not in self._damaged and os.path.isfile(self._path / name)

    def read(self, name: str) -> Bytes | None:
        with suppress(OSError, MemoryError):
            content = np.fromfile(self._path / name, np.uint8)
            if content[:_DIGEST_BYTES].tobytes() == _digest(name, data := content[_DIGEST_BYTES:]):
                return data
        self._damaged.add(name)
        with suppress(OSError):
            os.unlink(self._path / name)
        return None

    def touch(self, name: str, used: int) -> bool:
        """Gives whether the file is there. `used` is in nanoseconds."""
        with suppress(OSError):
            os.utime(self._path / name, ns=(used, used))
            return name not in self._damaged
        return False

    def keep(self, name: str, used: int, read: Callable[[], Bytes]) -> None:
        if self._process != os.getpid():  # a fork has no threads
            self._start_writer()
        if self.touch(name, used) or any(name == each and not job.done() for job, each, _ in self._queue):
            return
        data = read()
        self._damaged.discard(name)
        self._queue.append((self._writer.submit(self._write, name, used, data), name, data.size))
        while len(self._queue) > 1 and (
            self._queue[0][0].done() or sum(size for *_, size in self._queue) > _QUEUE_BYTES
        ):
            self._queue.popleft()[0].result()

    def remove(self, names: Sequence[str]) -> None:
        self.flush()
        for name in names:
            with suppress(OSError):
                os.unlink(self._path / name)

    def flush(self) -> None:
        while self._queue and self._process == os.getpid():
            self._queue.popleft()[0].result()

    def _write(self, name: str, used: int, data: Bytes) -> None:
        from filelock import FileLock

        digest, partial = _digest(name, data), self._path / "partial"
        try:
            private_folder(self._path.parent)  # it may have been deleted
            with FileLock(self._path / "lock", _LOCK_SECONDS, 0o600):
                if self._reserve(_taken(_DIGEST_BYTES + data.size), used):
                    with open(partial, "wb", opener=_open_privately) as file:
                        file.writelines([digest, data.data])
                    os.utime(partial, ns=(used, used))
                    partial.replace(self._path / name)
        except (OSError, StorageError) as error:
            if not self._has_warned:
                _LOG.warning("Some prefixes are not kept in %s: %s", self._path.parent, error)
            self._has_warned = True

    def _reserve(self, size: int, used: int) -> bool:
        """Makes room, at the expense only of files that were last used earlier."""
        total = None
        with suppress(OSError, ValueError):
            total = int((self._path / "size").read_bytes()) if self._has_listed else None
        if total is None or total + size > self._limit:
            total = self._evict(size, used)
        fits = total + size <= self._limit
        with open(self._path / "size", "wb", opener=_open_privately) as file:
            file.write(b"%d" % (total + size * fits))
        return fits

    def _evict(self, size: int, used: int) -> int:
        """Gives the bytes that are left."""
        files = []
        for name in filter(_IS_OURS, os.listdir(self._path)):
            with suppress(OSError):
                status = os.stat(self._path / name)
                files.append((status.st_mtime_ns, _taken(status.st_size), name))
        total, self._has_listed = sum(taken for _, taken, _ in files), True
        needed = size if size <= self._limit else 0
        for time, taken, name in sorted(files) if total + needed > self._limit else ():
            if total + needed <= _FILL_AFTER_EVICTING * self._limit or (
                time >= used and total <= self._limit
            ):
                break
            with suppress(OSError):
                os.unlink(self._path / name)
                total -= taken
        return total


def _digest(name: str, data: Bytes) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(data.data)
    return digest.digest()


def _taken(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
