"""A read-only memory map whose pages can be handed back, and which knows when its file has changed."""

import mmap
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError, FileChangedError, StorageError
from quantkit.format.bus_errors import handle_bus_errors, map_zeros
from quantkit.format.watching import Reading, WatchedFile

# A page fault also maps its neighbours, up to a huge page away, including ones released just before.
_FAULT_REACH = 2 << 20


class _Map(mmap.mmap):
    """Arrays keep it alive after its file is closed, and with it the means to check them."""

    file: WatchedFile
    addresses: range


_MAPS: set["weakref.ref[_Map]"] = set()


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        _survive_truncation()
        try:
            file = WatchedFile(path)
            mapped = _Map(file.descriptor, file.size, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise StorageError(
                f"Cannot map {path} into memory: {getattr(error, 'strerror', None) or error}. Check that it "
                "is on an ordinary disk, and the limits on open files and address space (ulimit -n, -v)."
            ) from error
        self.size, start = len(mapped), np.frombuffer(mapped, np.uint8).ctypes.data
        mapped.file, mapped.addresses = file, range(start, start + self.size)
        _MAPS.add(weakref.ref(mapped, _MAPS.discard))
        self._map: _Map | None = mapped

    @property
    def buffer(self) -> mmap.mmap:
        if self._map is None:
            raise ArgumentError(f"{self.path} has been closed. Open it again to read its tensors.")
        return self._map

    def check_unchanged(self) -> None:
        if self._map is not None:
            self._map.file.check_unchanged()

    def release(self, start: int, stop: int) -> None:
        if self._map is not None and start < stop and hasattr(mmap, "MADV_DONTNEED"):
            start -= start % _FAULT_REACH
            with suppress(OSError):  # only advice, which locked pages decline
                self._map.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def close(self) -> None:
        if self._map is not None:
            with suppress(BufferError):  # arrays still use it; it is unmapped when the last one goes
                self._map.close()
                self._map.file.close()
            self._map = None


def reading_arrays(*arrays: object) -> Reading:
    """Like `GGUFFile.reading`, for the files that any of these arrays or torch tensors are views of."""
    maps = (_map_at(_address_of(array)) for array in arrays)
    return Reading([mapped.file for mapped in maps if mapped is not None])


def prefetch_rows(table: NDArray[np.uint8], rows: Iterable[int]) -> None:
    """Starts reading scattered rows of a mapped array. Faults would take turns, and each read far ahead."""
    if (mapped := _map_at(table.ctypes.data)) is not None and hasattr(mmap, "MADV_WILLNEED"):
        first, size = table.ctypes.data - mapped.addresses.start, table.strides[0]
        with suppress(OSError):  # only advice
            for start in (first + row * size for row in rows):
                mapped.madvise(
                    mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, start % mmap.PAGESIZE + size
                )


def _address_of(array: object) -> int:
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    with suppress(AttributeError, RuntimeError):  # no tensor, or one without storage
        return int(array.data_ptr())  # type: ignore[attr-defined]
    return 0


def _map_at(address: int) -> _Map | None:
    for reference in _MAPS.copy():
        if (mapped := reference()) is not None and address in mapped.addresses and not mapped.closed:
            return mapped
    return None


@cache
def _survive_truncation() -> None:
    handle_bus_errors(_blank)


def _blank(address: int) -> FileChangedError | None:
    """Let the reader go on through zeros. Its next check then fails."""
    if (mapped := _map_at(address)) is not None:
        mapped.file.has_failed = True
        if map_zeros(mapped.addresses.start, len(mapped.addresses)):
            try:
                mapped.file.check_unchanged()
            except FileChangedError as error:
                return error
    return None
