"""Notices that an open file has been written to, so that nothing computed from two versions is used.

The system moves a file's modification time before it changes a byte. So whoever reads first and checks
afterwards has read the version that was opened. The open file is watched and not its name: one that is
renamed, deleted or replaced by a rename stays what it was.
"""

import os
import sys
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from quantkit.errors import FileChangedError

_SAMPLES, _SAMPLE_BYTES = 16, 4096


class WatchedFile:
    """For any thread. Opening and reading raise OSError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.close.atexit = False
        _keep_descriptors_spare(self.descriptor)
        self._status = os.fstat(self.descriptor)
        self.size = self._status.st_size
        self._sample = self._sampled()
        self.has_failed = False
        """Whether a mapped page could not be read."""
        self._has_changed = False

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Gives the number of bytes, which is less than the buffer's only at the file's end."""
        count = self._read_into(buffer.cast("B"), offset) if buffer.nbytes else 0
        self.check_unchanged()
        return count

    def read(self, offset: int, size: int) -> bytes:
        buffer = memoryview(bytearray(size))
        return bytes(buffer[: self.read_into(buffer, offset)])

    def check_unchanged(self) -> None:
        if self._has_changed or self._differs():
            self._has_changed = True
            raise FileChangedError(
                f"{self.path} changed while it was in use. Start again once it is complete. To replace a "
                "file that is in use, write the new one under another name and rename it."
            )
        if self.has_failed:
            raise FileChangedError(f"{self.path} could no longer be read. Check its disk, and start again.")

    def _differs(self) -> bool:
        try:
            before, now = self._status, os.fstat(self.descriptor)
            if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                return True
            # chmod, links and renames move only this time, but so does a copy that sets the other one back.
            if now.st_ctime_ns != before.st_ctime_ns:
                if self._sampled() != self._sample:
                    return True
                self._status = now
        except OSError:
            self.has_failed = True
        return False

    def _sampled(self) -> int:
        buffer, checksum = memoryview(bytearray(_SAMPLE_BYTES)), 0
        last = max(self.size - _SAMPLE_BYTES, 0)
        for offset in sorted({last * index // (_SAMPLES - 1) for index in range(_SAMPLES)}):
            checksum = zlib.crc32(buffer[: self._read_into(buffer, offset)], checksum)
        return checksum

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if sys.platform == "win32":  # which has no pread, but keeps an open file under its name
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.readinto(buffer)
        done = 0
        while done < len(buffer) and (count := os.preadv(self.descriptor, [buffer[done:]], offset + done)):
            done += count
        return done


class _Checkable(Protocol):
    def check_unchanged(self) -> None: ...


class Reading:
    """Checks files as a block ends. Another version's bytes cause any kind of failure, so also after one."""

    def __init__(self, files: Sequence[_Checkable]) -> None:
        self._files = files

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None or (issubclass(kind, Exception) and kind is not FileChangedError):
            for file in self._files:
                file.check_unchanged()


def _keep_descriptors_spare(newest: int) -> None:
    """A model may have hundreds of shards, and macOS starts a process with room for 256 open files."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < 2 * newest:
            with suppress(OSError, ValueError):
                wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
