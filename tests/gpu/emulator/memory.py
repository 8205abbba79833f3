"""One device's memory: a sparse file in RAM, which Python and the device process both map."""

import bisect
import gc
import mmap
import os

import numpy as np
from numpy.typing import NDArray

SPAN = 1 << 42
"""Of one device's addresses. None is used twice, so a stale pointer always faults."""

_FIRST_BASE = 1 << 45
_GAP = 4 << 20


class AddressError(Exception):
    """An address is in no live allocation."""


class Memory:
    def __init__(self, ordinal: int) -> None:
        self.base = _FIRST_BASE + ordinal * SPAN
        self.file = os.memfd_create("emulated-gpu")
        os.ftruncate(self.file, SPAN)
        try:
            self._mapping = mmap.mmap(self.file, SPAN)
        except OSError:  # a few dozen closed devices that await collection fill the address space
            gc.collect()
            self._mapping = mmap.mmap(self.file, SPAN)
        self._next = self.base + _GAP
        self._starts: list[int] = []
        self.sizes: dict[int, int] = {}
        """Of live allocations, by address."""
        self.used = self.peak = 0

    def allocate(self, size: int, *, fill: bool) -> int:
        address = self._next
        self._next += size + -size % mmap.PAGESIZE + _GAP
        self._starts.append(address)
        self.sizes[address] = size
        self.used += size
        self.peak = max(self.peak, self.used)
        if fill:
            self.view(address, size)[:] = 0xFF  # NaN in every float type
        return address

    def free(self, address: int) -> None:
        size = self.sizes.pop(address)
        self._starts.remove(address)
        self.used -= size
        self._mapping.madvise(mmap.MADV_REMOVE, address - self.base, size)

    def allocation(self, address: int) -> tuple[int, NDArray[np.uint8]]:
        """The start and the bytes of the allocation that holds `address`, or ends at it."""
        start = self._start_before(address)
        if start is None or address > start + self.sizes[start]:
            raise AddressError(self.describe(address))
        return start, np.frombuffer(self._mapping, np.uint8, self.sizes[start], start - self.base)

    def view(self, address: int, size: int) -> NDArray[np.uint8]:
        start, content = self.allocation(address)
        if address + size > start + content.size:
            raise AddressError(f"{size:,} bytes do not fit: {self.describe(address)}")
        return content[address - start :][:size]

    def describe(self, address: int) -> str:
        start = self._start_before(address + _GAP // 2)
        if start is None or address > start + self.sizes[start] + _GAP // 2:
            return f"{address:#x} is in no live allocation of this GPU"
        return (
            f"{address:#x} is at offset {address - start:,} of an allocation of {self.sizes[start]:,} bytes"
        )

    def _start_before(self, address: int) -> int | None:
        position = bisect.bisect_right(self._starts, address)
        return self._starts[position - 1] if position else None

    def close(self) -> None:
        """The mapping stays for as long as arrays refer to it, but holds no pages."""
        self._mapping.madvise(mmap.MADV_REMOVE)
        os.close(self.file)
