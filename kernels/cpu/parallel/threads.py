"""Persistent threads that replay tables of stages, and sleep when there are none."""

import atexit
import ctypes
import os
import sys
import threading
from functools import cache

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.compiler.jit import SCRATCH_BYTES
from quantkit.kernels.cpu.compiler.memory import aligned_zeros
from quantkit.kernels.cpu.parallel import replay

_KernelType = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)  # releases the GIL


class ThreadPool:
    """The caller is one of the threads."""

    def __init__(self, threads: int) -> None:
        self._state = aligned_zeros((replay.state_size(threads),), np.int64)
        self._scratch = aligned_zeros((threads, SCRATCH_BYTES), np.uint8)
        self._calls = [role(self._state, threads, _yield_address()) for role in (replay.lead, replay.follow)]
        self._lead = _KernelType(self._calls[0].address)
        self._lead_arguments = (self._calls[0].slots.ctypes.data, 0, self._scratch.ctypes.data)
        self._lock = threading.Lock()
        self._stopping = False
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        self._followers = [
            threading.Thread(target=self._follow, args=(index, alarm), name="quantkit", daemon=True)
            for index, alarm in enumerate(self._alarms, start=1)
        ]
        for follower in self._followers:
            follower.start()
        atexit.register(self._stop, os.getpid())  # none may be in native code when Python frees what it uses

    def replay(self, stages: NDArray[np.int64]) -> None:
        with self._lock:
            self._state[replay.TABLE], self._state[replay.STAGE_COUNT] = stages.ctypes.data, len(stages)
            self._wake()
            self._lead(*self._lead_arguments)

    def _wake(self) -> None:
        """Not inline: from Python 3.12 on, Ctrl-C in a loop directly inside `with` can skip its exit."""
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()

    def _follow(self, index: int, alarm: threading.Event) -> None:
        call = self._calls[1]
        while alarm.wait():
            alarm.clear()
            if self._stopping:
                return
            _KernelType(call.address)(call.slots.ctypes.data, index, self._scratch[index].ctypes.data)

    def _stop(self, process: int) -> None:
        if process != os.getpid():  # a forked child, in which an alarm may be locked for good
            return
        self._stopping = True
        self._wake()
        for follower in self._followers:
            follower.join()


@cache
def thread_pool(threads: int) -> ThreadPool:
    return ThreadPool(threads)


if hasattr(os, "register_at_fork"):  # a child inherits the pools but not their threads
    os.register_at_fork(after_in_child=thread_pool.cache_clear)


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
