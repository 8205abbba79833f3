"""Records kernel calls once, to be replayed any number of times."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.compiler.jit import Call
from quantkit.kernels.cpu.parallel.replay import STAGE_FIELDS
from quantkit.kernels.cpu.parallel.threads import thread_pool

_Extent: TypeAlias = tuple[int, int]

_ONE = np.ones(1, np.int64)


class Program:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._rows: list[tuple[int, ...]] = []
        self._table = np.empty((0, STAGE_FIELDS), np.int64)
        self._alive: list[object] = []  # the table holds bare addresses
        self._touched: set[_Extent] = set()
        self._written: set[_Extent] = set()

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, call: Call, jobs: int = 1, times: NDArray[np.int64] = _ONE) -> None:
        """Run `jobs * times[0]` jobs, reading `times` at each replay.

        A barrier comes first if the call shares memory with an earlier one, and either writes it.
        """
        touched = {_extent(array) for array in (*call.arrays, times)}
        written = {_extent(array) for array in call.outputs}
        if waits := _overlap(touched, self._written) or _overlap(written, self._touched):
            self._touched, self._written = set(), set()
        self._touched |= touched
        self._written |= written
        self._alive += [call, times]
        self._rows.append((call.address, call.slots.ctypes.data, times.ctypes.data, jobs, waits))

    def run(self, start: int = 0, stop: int | None = None) -> None:
        if len(self._table) != len(self._rows):
            self._table = np.array(self._rows, np.int64)
        thread_pool(self._threads).replay(self._table[start:stop])


def _extent(array: NDArray[Any]) -> _Extent:
    start = array.ctypes.data
    return start, start + (len(array) - 1) * array.strides[0] + array.nbytes // max(len(array), 1)


def _overlap(some: set[_Extent], others: set[_Extent]) -> bool:
    return any(start < other_stop and other < stop for start, stop in some for other, other_stop in others)


def run_once(call: Call, jobs: int, threads: int) -> None:
    program = Program(threads if jobs > 1 else 1)
    program.add(call, jobs)
    program.run()
