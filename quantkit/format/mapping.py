"""A read-only memory map whose pages can be handed back."""

import mmap
from contextlib import suppress
from pathlib import Path

from quantkit.errors import ArgumentError, StorageError

# A page fault also maps its neighbours, up to a huge page away, including ones released just before.
_FAULT_REACH = 2 << 20


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self._map: mmap.mmap | None = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise StorageError(
                f"Cannot map {path} into memory: {getattr(error, 'strerror', None) or error}. Check that it "
                "is on an ordinary disk, and the limits on open files and address space (ulimit -n, -v)."
            ) from error
        self.size = len(self._map)

    @property
    def buffer(self) -> mmap.mmap:
        if self._map is None:
            raise ArgumentError(f"{self.path} has been closed. Open it again to read its tensors.")
        return self._map

    def release(self, start: int, stop: int) -> None:
        if self._map is not None and start < stop and hasattr(mmap, "MADV_DONTNEED"):
            start -= start % _FAULT_REACH
            with suppress(OSError):  # only advice, which locked pages decline
                self._map.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def close(self) -> None:
        if self._map is not None:
            with suppress(BufferError):  # arrays still use it; it is unmapped when the last one goes
                self._map.close()
            self._map = None
