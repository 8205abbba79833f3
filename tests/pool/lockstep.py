"""Runs the pool's own compiled loop on threads that take turns, as if each had a core.

It is compiled with a call before every load, store and atomic operation, which notes the address. At each
word of the shared state, the next thread gets its turn.
"""

import ctypes
import threading
from collections import defaultdict
from functools import cache
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from quantkit.kernels.cpu.compiler import jit
from quantkit.kernels.cpu.compiler.memory import aligned_zeros
from quantkit.kernels.cpu.parallel import replay, threads

KernelType = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)

# For each method, which argument is the pointer and whether it writes.
_ACCESSES = {"load": (0, 0), "load_atomic": (0, 0), "store": (1, 1), "store_atomic": (1, 1)}
_ACCESSES |= {"atomic_rmw": (1, 1), "cmpxchg": (0, 1)}
_OWN = threading.local()
_NOTE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(lambda *access: _OWN.pool.note(*access))


def _noting(method, position, writes):
    def emit(builder, *arguments, **options):
        if not isinstance(pointer := arguments[position], ir.AllocaInstr):
            word, module = ir.IntType(64), builder.module
            kind = ir.FunctionType(ir.VoidType(), [word, word])
            note = module.globals.get("note_access") or ir.Function(module, kind, "note_access")
            builder.call(note, [builder.ptrtoint(pointer, word), word(writes)])
        return method(builder, *arguments, **options)

    return emit


@cache
def _watched(role):
    llvm.add_symbol("note_access", ctypes.cast(_NOTE, ctypes.c_void_p).value)
    copy = jit.Kernel(role._body, ["state"])
    copy.name = f"watched_{role.name}"
    return copy


class Lockstep:
    """Stands in for a ThreadPool. `pause(thread)` says for how many turns a thread is taken off its core."""

    def __init__(self, count, absent=(), pause=lambda thread: 0):
        self._state = aligned_zeros((replay.state_size(count),), np.int64)
        self._scratch = aligned_zeros((count, jit.SCRATCH_BYTES), np.uint8)
        self._present, self._pause = [each for each in range(count) if each not in absent], pause
        methods = {name: _noting(getattr(ir.IRBuilder, name), *how) for name, how in _ACCESSES.items()}
        with (
            mock.patch.multiple(ir.IRBuilder, **methods),
            mock.patch.object(jit, "cached_code", lambda *key: key[-1]()),
        ):
            arguments = threads.arguments(count)
            self._calls = [_watched(role)(self._state, *arguments) for role in (replay.lead, replay.follow)]
        self._start = self._state.ctypes.data
        self.touched, self.writers = defaultdict(set), defaultdict(set)
        """Cache lines by (phase, thread), and threads by (phase, line). A phase is known by its first job."""
        self.jobs = []
        """(thread, stage, job), in the order in which they ended."""

    def note(self, address, writes):
        if is_shared := 0 <= address - self._start < self._state.nbytes:
            for _ in range(1 + self._pause(_OWN.thread)):
                self._give_way()
        if is_shared or writes:
            phase = int(max(self._state[replay._GATE], self._state[replay._ROOT + 1]))
            self.touched[phase, _OWN.thread].add(address // 64)
            if writes:
                self.writers[phase, address // 64].add(_OWN.thread)

    def _give_way(self):
        self._queue.append(self._queue.pop(0))
        self._turns[self._queue[0]].release()
        self._turns[_OWN.thread].acquire()

    def replay(self, stages):
        stages, kernels = stages.copy(), []
        for index, stage in enumerate(stages):
            kernels.append(self._logged(index, KernelType(int(stage[0]))))
            stage[0] = ctypes.cast(kernels[-1], ctypes.c_void_p).value
        self._state[[replay.TABLE, replay.STAGE_COUNT, replay.DISMISSED]] = stages.ctypes.data, len(stages), 0
        self._queue, self._turns = list(self._present), {n: threading.Lock() for n in self._present}
        for thread in self._present[1:]:
            self._turns[thread].acquire()
        workers = [threading.Thread(target=self._work, args=(n,), daemon=True) for n in self._present]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(300)
            assert not worker.is_alive(), "the pool makes no progress"

    def _logged(self, stage, kernel):
        def run(slots, job, scratch):
            self._give_way()
            kernel(slots, job, scratch)
            self.jobs.append((_OWN.thread, stage, job))

        return KernelType(run)

    def _work(self, thread):
        _OWN.pool, _OWN.thread, call = self, thread, self._calls[thread > 0]
        self._turns[thread].acquire()
        KernelType(call.address)(call.slots.ctypes.data, thread, self._scratch[thread].ctypes.data)
        if not thread:
            self._state[replay.DISMISSED] = 1
        self._queue.pop(0)
        if self._queue:
            self._turns[self._queue[0]].release()
