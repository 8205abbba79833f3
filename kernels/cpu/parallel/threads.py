"""Persistent threads that replay tables of stages, and sleep when there are none."""

import atexit
import ctypes
import os
import sys
import threading
from contextlib import suppress
from functools import cache

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.compiler.jit import SCRATCH_BYTES, Argument
from quantkit.kernels.cpu.compiler.memory import aligned_zeros
from quantkit.kernels.cpu.parallel import replay
from quantkit.kernels.cpu.parallel.machine import usable_cpus
from quantkit.kernels.cpu.parallel.seating import bind, seating
from quantkit.kernels.cpu.parallel.topology import topology

_KernelType = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)  # releases the GIL

_SPINS_BEFORE_YIELDING = 1000
_SPINS_BEFORE_SLEEPING = 8000  # a few milliseconds, which outlasts the sampling between two steps


class ThreadPool:
    """The caller is one of the threads."""

    _latest: "ThreadPool | None" = None

    def __init__(self, threads: int) -> None:
        self._state = aligned_zeros((replay.state_size(threads),), np.int64)
        self._cpus = seating(threads).cpus
        self._scratch = aligned_zeros((threads, SCRATCH_BYTES), np.uint8)
        self._calls = [role(self._state, *arguments(threads)) for role in (replay.lead, replay.follow)]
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
            self._take_over()
            self._wake()
            if self._cpus[0]:
                self._lead_from_seat()
            else:
                self._lead(*self._lead_arguments)

    def _take_over(self) -> None:
        """Prompts and decoding may have a pool each, and the idle one must not spin on the other's cores."""
        if self._followers and (other := ThreadPool._latest) is not self:
            ThreadPool._latest = self
            if other:
                other._state[replay.DISMISSED] = 1
        if self._state[replay.DISMISSED]:
            self._state[replay.DISMISSED] = 0

    def _lead_from_seat(self) -> None:
        """The thread is the caller's, and whatever it starts later would inherit a binding."""
        before = os.sched_getaffinity(0)
        try:
            bind(self._cpus[0])
            self._lead(*self._lead_arguments)
        finally:
            with suppress(OSError):
                os.sched_setaffinity(0, before)

    def _wake(self) -> None:
        """Not inline: from Python 3.12 on, Ctrl-C in a loop directly inside `with` can skip its exit."""
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()

    def _follow(self, index: int, alarm: threading.Event) -> None:
        call = self._calls[1]
        bind(self._cpus[index])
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


def arguments(threads: int) -> tuple[Argument, ...]:
    """Of `lead` and `follow`, after the state. The more threads share a CPU, the less each may spin."""
    plan, crowding = seating(threads), -(-threads // usable_cpus())
    spins = _SPINS_BEFORE_YIELDING // crowding**2, _SPINS_BEFORE_SLEEPING // crowding + 1
    return plan.seats, plan.victims, threads, plan.teams, plan.fewest_by_node, *spins, _yield_address()


@cache
def thread_pool(threads: int) -> ThreadPool:
    return ThreadPool(threads)


if hasattr(
    os, "register_at_fork"
):  # a child inherits the pools but not their threads, and may get a new mask
    for _cached in (thread_pool, seating, topology):
        os.register_at_fork(after_in_child=_cached.cache_clear)


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
