"""Records kernel calls once, to be replayed any number of times."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.compiler.jit import Call
from quantkit.kernels.cpu.parallel.replay import STAGE_FIELDS
from quantkit.kernels.cpu.parallel.threads import thread_pool

_Extent: TypeAlias = tuple[int, int]

_ONE = np.ones(1, np.int64)


class _Stage(NamedTuple):
    call: Call
    jobs: int
    times: NDArray[np.int64]
    waits: bool
    weights: NDArray[np.uint8] | None


class Program:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._stages: list[_Stage] = []
        self._table = np.empty((0, STAGE_FIELDS), np.int64)
        self._slots = np.empty(0, np.int64)
        self._touched: set[_Extent] = set()
        self._written: set[_Extent] = set()

    def __len__(self) -> int:
        return len(self._stages)

    def add(
        self,
        call: Call,
        jobs: int = 1,
        times: NDArray[np.int64] = _ONE,
        weights: NDArray[np.uint8] | None = None,
    ) -> None:
        """Run `jobs * times[0]` jobs, reading `times` at each replay.

        `weights` is a stack of matrices, if each time goes through one of them in `jobs` equal parts.
        A barrier comes first if the call shares memory with an earlier one, and either writes it.
        """
        touched = {_extent(array) for array in (*call.arrays, times)}
        written = {_extent(array) for array in call.outputs}
        if waits := _overlap(touched, self._written) or _overlap(written, self._touched):
            self._touched, self._written = set(), set()
        self._touched |= touched
        self._written |= written
        self._stages.append(_Stage(call, jobs, times, waits, weights))

    def run(self, start: int = 0, stop: int | None = None, threads: int | None = None) -> None:
        if len(self._table) != len(self._stages):
            self._tabulate()
        thread_pool(threads or self._threads).replay(self._table[start:stop])

    def _tabulate(self) -> None:
        """Weights push all this out of the cache in every step, so it lies in the order of use."""
        self._slots = np.concatenate([stage.call.slots for stage in self._stages])
        rows, slots, ahead = [], self._slots.ctypes.data + self._slots.nbytes, (0, 0, 0)
        for call, jobs, times, waits, weights in reversed(self._stages):
            slots -= call.slots.nbytes
            rows.append((call.address, slots, times.ctypes.data, jobs, waits, weights is not None, *ahead))
            if weights is not None:  # which matrix of several comes first is not known yet
                ahead = (weights.ctypes.data, jobs, weights.size // jobs) if len(weights) == 1 else (0, 0, 0)
        self._table = np.array(rows[::-1], np.int64)


def _extent(array: NDArray[Any]) -> _Extent:
    start = array.ctypes.data
    return start, start + (len(array) - 1) * array.strides[0] + array.nbytes // max(len(array), 1)


def _overlap(some: set[_Extent], others: set[_Extent]) -> bool:
    return any(start < other_stop and other < stop for start, stop in some for other, other_stop in others)


def run_once(call: Call, jobs: int, threads: int) -> None:
    program = Program(threads if jobs > 1 else 1)
    program.add(call, jobs)
    program.run()
