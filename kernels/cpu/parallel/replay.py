"""The native loop that runs a table of stages on many threads, with no Python in between.

Stage    A kernel call and a number of jobs, `count * multiplier`. The count is read at run time, so one table
         serves any number of rows, and a count of zero skips the stage. An earlier stage may write the
         count, but only once in a table: a thread that lags must find the same number as the others.
Jobs     are numbered through the whole table. Each thread owns an equal run of every stage and a cursor into
         it. It finishes its own run and then takes from the others, so a slow or absent thread delays little.
Barrier  A stage that waits starts when the number of finished jobs reaches the number of its first job.
         Waiting spins briefly and then yields, because a pure spin stalls for milliseconds on a shared core.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from quantkit.kernels.cpu.compiler.flow import Repeat, Variable, call, loop, when
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.values import (
    Index,
    Pointer,
    Value,
    as_index,
    builder,
    constant,
    intrinsic,
    maximum,
    select,
    target,
)

# A row of the table.
STAGE_FIELDS = 5
_KERNEL, _SLOTS, _COUNT, _MULTIPLIER, _WAITS = range(STAGE_FIELDS)

# The state that threads share. Each counter has a pair of cache lines to itself.
_SPACING = 16
_EPOCH, _INSIDE, _FINISHED, TABLE, _CURSORS = range(0, 5 * _SPACING, _SPACING)
STAGE_COUNT = TABLE + 1

_SPINS_BEFORE_YIELDING = 1000
_SPINS_BEFORE_SLEEPING = 8000  # a few milliseconds, which outlasts the sampling between two steps


def state_size(threads: int) -> int:
    return _CURSORS + threads * _SPACING


@kernel("state")
def lead(job: Job, state: Pointer, threads: Value, yield_address: Value) -> None:
    """Run the table as thread 0. An odd epoch invites the others; none is inside when this returns."""
    state[_FINISHED] = 0
    for thread in loop(0, threads):
        state[_CURSORS + thread * _SPACING] = 0
    _add(state + _EPOCH, 1)
    jobs = _run_stages(job, state, threads, yield_address)
    _wait(lambda: _load(state + _FINISHED) < jobs, yield_address)
    _add(state + _EPOCH, 1)
    _wait(lambda: _load(state + _INSIDE) > 0, yield_address)


@kernel("state")
def follow(job: Job, state: Pointer, threads: Value, yield_address: Value) -> None:
    """Join each table that is led, as thread `job.index`. Return when none has come for a while."""
    joined, spins = Variable(0), Variable(0)
    with Repeat() as again:
        again.only_if(spins.get() < _SPINS_BEFORE_SLEEPING)
        _relax(spins, yield_address)
        epoch = _load(state + _EPOCH)
        with when((epoch & 1).equals(1) & epoch.differs(joined.get())):
            _add(state + _INSIDE, 1)
            with when(_load(state + _EPOCH).equals(epoch)):
                _run_stages(job, state, threads, yield_address)
            _add(state + _INSIDE, -1)
            joined.set(epoch)
            spins.set(0)


def _run_stages(thread: Job, state: Pointer, threads: Value, yield_address: Value) -> Value:
    stages, numbered = Pointer.at(state[TABLE], np.int64), Variable(0)
    for index in loop(0, state[STAGE_COUNT]):
        stage, first = stages + index * STAGE_FIELDS, numbered.get()
        with when(stage[_WAITS].differs(0)):
            _wait_for_jobs(state, first, yield_address)
        jobs = Pointer.at(stage[_COUNT], np.int64)[0] * stage[_MULTIPLIER]
        numbered.set(first + jobs)
        with when(jobs > 0):
            _take_jobs(thread, state, threads, stage, first, jobs)
    return numbered.get()


def _wait_for_jobs(state: Pointer, count: Value, yield_address: Value) -> None:
    _wait(lambda: _load(state + _FINISHED) < count, yield_address)


def _take_jobs(
    thread: Job, state: Pointer, threads: Value, stage: Pointer, first: Value, jobs: Value
) -> None:
    finished = Variable(0)
    for turn in loop(thread.index, thread.index + threads):
        owner = select(turn < threads, turn, turn - threads)
        cursor = state + (_CURSORS + owner * _SPACING)
        start, stop = (first + (jobs * run + threads - 1) // threads for run in (owner, owner + 1))
        with when(start < stop), Repeat() as again:
            seen = _load(cursor)
            number = maximum(seen, start)
            again.only_if(number < stop)
            with when(_swap(cursor, seen, number + 1)):
                call(stage[_KERNEL], Pointer.at(stage[_SLOTS], np.int64), number - first, thread.scratch)
                finished.set(finished.get() + 1)
    with when(finished.get() > 0):
        _add(state + _FINISHED, finished.get())


def _wait(is_pending: Callable[[], Value], yield_address: Value) -> None:
    spins = Variable(0)
    with Repeat() as again:
        again.only_if(is_pending())
        _relax(spins, yield_address)


def _relax(spins: Variable, yield_address: Value) -> None:
    spins.set(spins.get() + 1)
    with when(spins.get() > _SPINS_BEFORE_YIELDING):
        call(yield_address)
    if target().is_x86:
        intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    elif target().is_arm:
        intrinsic("llvm.aarch64.hint", ir.VoidType(), constant(1, np.int32))


def _load(counter: Pointer) -> Value:
    return Value(builder().load_atomic(counter.raw, "seq_cst", 8, typ=ir.IntType(64)), np.int64)


def _add(counter: Pointer, amount: Index) -> None:
    builder().atomic_rmw("add", counter.raw, as_index(amount).raw, "seq_cst")


def _swap(counter: Pointer, expected: Value, new: Value) -> Value:
    outcome = builder().cmpxchg(counter.raw, expected.raw, new.raw, "monotonic", "monotonic")
    return Value(builder().extract_value(outcome, 1), bool)
