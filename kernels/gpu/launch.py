"""What both GPU backends produce: launches of kernels on device memory, to run now or capture in a graph."""

import ctypes
import struct
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from quantkit.kernels.gpu.gpu import Gpu

ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class Buffer:
    address: int
    size: int
    owner: object = None
    """Keeps the memory alive."""

    def part(self, start: int, size: int | None = None) -> "Buffer":
        size = self.size - start if size is None else size
        assert 0 <= start <= start + size <= self.size
        return Buffer(self.address + start, size, self)


@dataclass(frozen=True)
class Rows:
    """float32 rows, `stride` values apart. With a stride of 0 they are all the same row."""

    buffer: Buffer
    stride: int

    def from_row(self, first: int) -> "Rows":
        return Rows(self.buffer.part(4 * first * self.stride), self.stride)


@dataclass(frozen=True)
class Binary:
    image: bytes
    """A cubin, or PTX."""
    entry: str
    threads: int
    shared_bytes: int = 0
    """Dynamic shared memory."""
    hidden_parameters: int = 0
    """Null pointers that the entry takes after its own parameters."""
    uses_pdl: bool = False
    """It waits for the kernels before it by itself, as `src/ptx.cuh` describes."""


class Kernel(Hashable, Protocol):
    def build(self, gpu: "Gpu") -> Binary:
        """Compile for `gpu.architecture`, or load from the cache."""


Argument: TypeAlias = Buffer | int | float | None


class Launch:
    """Grids have one dimension, since the other two end at 65,535.

    Each argument fills an 8-byte slot, from which a kernel may read a 32-bit or a 64-bit integer. A float is
    passed as float32, and None as a null pointer. `threads` is for a kernel that can do with fewer than it
    was compiled for.
    """

    def __init__(self, kernel: Kernel, blocks: int, *arguments: Argument, threads: int | None = None) -> None:
        self.kernel = kernel
        self.blocks = blocks
        self.arguments = arguments
        self.threads = threads
        self._parameters: ctypes.Array[ctypes.c_void_p] | None = None

    def parameters(self, hidden: int) -> "ctypes.Array[ctypes.c_void_p]":
        """One array: pointers to the slots, a null to end them, then the slots."""
        if self._parameters is None:
            slots = [_slot(argument) for argument in self.arguments] + [0] * hidden
            array = (ctypes.c_void_p * (2 * len(slots) + 1))()
            first = ctypes.addressof(array) + 8 * (len(slots) + 1)
            array[:] = [*range(first, first + 8 * len(slots), 8), 0, *slots]
            self._parameters = array
        return self._parameters


def _slot(argument: Argument) -> int:
    if isinstance(argument, Buffer):
        return argument.address
    if isinstance(argument, float | np.floating):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return int(argument or 0) % (1 << 64)


def strided(rows: Rows | None) -> tuple[Buffer | None, int]:
    return (rows.buffer, rows.stride) if rows else (None, 0)


def blocks_for(count: int, per_block: int) -> int:
    return -(-count // per_block)
