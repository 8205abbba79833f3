"""The native loop that runs a table of stages on many threads, with no Python in between.

Stage    A kernel call and a number of jobs, `count * multiplier`. The count is read at run time, so one table
         serves any number of rows, and a count of zero skips the stage. An earlier stage may write the
         count, but only once in a table: a thread that lags must find the same number as the others.
Phase    The stages from one barrier to the next.
Jobs     are numbered through all tables, so nothing is reset between two. Each thread owns a run of every
         stage, and one cursor. It finishes its runs of the phase, and then those of its few victims
         (`seating.py`). The leader is the one thread sure to be there: if kept waiting, it tries everyone.
Barrier  Finished jobs are counted by their owner's team, and finished teams at the root. Whoever completes
         the root holds the next phase, and opens the gate to it. Waiting threads read nothing but the gate.
         A phase of one job needs no barrier: the holder runs it before it opens the gate.
Order    Results are released to the team, the root and the gate in turn, and acquired from each.
Waiting  fetches the thread's next weights, spins briefly and then yields: a pure spin stalls for milliseconds
         on a shared core.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Repeat, Variable, call, loop, when
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.values import Pointer, Rows, Value, as_index, maximum, minimum, select
from quantkit.kernels.cpu.parallel import atomics
from quantkit.kernels.cpu.parallel.seating import SeatField, portion

# A row of the table. If it is _BY_NODE, its multiplier counts tiles of weights, and each node has its own.
# The last three describe the weights that a later phase reads next.
STAGE_FIELDS = 9
_KERNEL, _SLOTS, _COUNT, _MULTIPLIER, _WAITS, _BY_NODE, _AHEAD, _AHEAD_JOBS, _AHEAD_BYTES = range(
    STAGE_FIELDS
)

# The state that threads share. Each counter has a pair of cache lines to itself.
_SPACING = 16
_EPOCH, _INSIDE, TABLE, _ROOT, _GATE, _SEATS = range(0, 6 * _SPACING, _SPACING)
DISMISSED, STAGE_COUNT, _FIRST_JOB = _EPOCH + 1, TABLE + 1, TABLE + 2

_FETCHED_AT_ONCE, _MOST_FETCHED = 512, 192 << 10  # well within a second-level cache


def state_size(threads: int) -> int:
    """A cursor for each thread, and room for as many teams."""
    return _SEATS + 2 * threads * _SPACING


class _Pool(NamedTuple):
    state: Pointer
    seats: Rows
    victims: Pointer
    threads: Value
    teams: Value
    fewest_by_node: Value
    spins_before_yielding: Value
    spins_before_sleeping: Value
    yield_address: Value

    @property
    def gate(self) -> Pointer:
        """The number of the first job that is not known to be finished. One team keeps it beside the root."""
        return self.state + select(self.teams > 1, as_index(_GATE), _ROOT + 1)

    def cursor(self, thread: Value) -> Pointer:
        return self.state + (_SEATS + 2 * _SPACING * thread)

    def counter(self, team: Value) -> Pointer:
        return self.cursor(team) + _SPACING

    def wait(self, is_pending: Callable[[], Value]) -> None:
        spins = Variable(0)
        with Repeat() as again:
            again.only_if(is_pending())
            self.relax(spins)

    def relax(self, spins: Variable) -> None:
        spins.set(spins.get() + 1)
        with when(spins.get() > self.spins_before_yielding):
            call(self.yield_address)
        atomics.pause()


@kernel("state")
def lead(job: Job, state: Pointer, *rest: Any) -> None:
    """Run the table as thread 0. An odd epoch invites the others; none is inside when this returns."""
    pool = _Pool(state, *rest)
    state[_FIRST_JOB] = atomics.load(pool.gate, "monotonic")
    atomics.add(state + _EPOCH, 1, "seq_cst")
    _Replay(pool, job).run()
    atomics.add(state + _EPOCH, 1, "seq_cst")
    pool.wait(lambda: atomics.load(state + _INSIDE, "seq_cst") > 0)


@kernel("state")
def follow(job: Job, state: Pointer, *rest: Any) -> None:
    """Join each table that is led, as thread `job.index`. Return when none has come for a while."""
    pool, joined, spins = _Pool(state, *rest), Variable(0), Variable(0)
    with Repeat() as again:
        again.only_if(spins.get() < pool.spins_before_sleeping)
        again.only_if(atomics.load(state + DISMISSED, "monotonic").equals(0))
        pool.relax(spins)
        epoch = atomics.load(state + _EPOCH, "seq_cst")
        with when((epoch & 1).equals(1) & epoch.differs(joined.get())):
            atomics.add(state + _INSIDE, 1, "seq_cst")
            with when(atomics.load(state + _EPOCH, "seq_cst").equals(epoch)):
                _Replay(pool, job).run()
            atomics.add(state + _INSIDE, -1, "seq_cst")
            joined.set(epoch)
            spins.set(0)


def _count(stage: Pointer) -> Value:
    return Pointer.at(stage[_COUNT], np.int64)[0]


class _NodePart:
    """What a seat's node has of `repeats` times `columns` jobs: the same columns of each repeat."""

    def __init__(self, seat: Pointer, repeats: Value, columns: Value) -> None:
        self._seat, self._repeats, self._columns = seat, repeats, columns
        self._first = portion(columns, seat[SeatField.NODE])
        self._width = portion(columns, seat[SeatField.NODE + 1]) - self._first

    def run(self, field: SeatField) -> tuple[Value, Value]:
        """The places in the stage at which the thread's or the team's jobs start and stop."""
        before, own = self._first * self._repeats, self._width * self._repeats
        return before + portion(own, self._seat[field]), before + portion(own, self._seat[field + 1])

    def job(self, place: Value) -> Value:
        index = place - self._first * self._repeats
        return index // self._width * self._columns + self._first + index % self._width


class _Replay:
    """One thread's way through one table."""

    def __init__(self, pool: _Pool, thread: Job) -> None:
        self._pool, self._scratch, self._seat = pool, thread.scratch, pool.seats[thread.index]
        self._stages = Rows(Pointer.at(pool.state[TABLE], np.int64), as_index(STAGE_FIELDS))
        self._holds = Variable(thread.index.equals(0))
        self._ahead, self._fetched = Variable(0), Variable(0)
        # The phase in hand: its stages, and the numbers of its jobs.
        self._start, self._stop = Variable(0), Variable(0)
        self._first, self._jobs = Variable(pool.state[_FIRST_JOB]), Variable(0)

    def run(self) -> None:
        pool, stage_count = self._pool, self._pool.state[STAGE_COUNT]
        with Repeat() as again:
            first = self._first.get()
            with when(self._holds.get().equals(False)):
                pool.wait(lambda: atomics.load(pool.gate, "acquire") < first)
            again.only_if(self._stop.get() < stage_count)
            self._find_phase(stage_count)
            is_shared = (self._jobs.get() > 1) & (pool.threads > 1)
            with when(is_shared):
                self._open_gate()
                self._share_phase()
            with when(is_shared.equals(False) & self._holds.get()):
                for index in loop(self._start.get(), self._stop.get()):
                    stage = self._stages[index]
                    for job in loop(0, _count(stage) * stage[_MULTIPLIER]):
                        self._call(stage, job)
            self._first.set(first + self._jobs.get())
        self._open_gate()

    def _find_phase(self, stage_count: Value) -> None:
        self._start.set(self._stop.get())
        self._jobs.set(0)
        with Repeat() as again:
            stage = self._stages[self._stop.get()]
            self._jobs.set(self._jobs.get() + _count(stage) * stage[_MULTIPLIER])
            self._stop.set(self._stop.get() + 1)
            again.only_if(self._stop.get() < stage_count)
            again.only_if(self._stages[self._stop.get()][_WAITS].equals(0))

    def _open_gate(self) -> None:
        """It is open to a table's first job already, and others may have moved it on since."""
        with when(self._holds.get() & (self._first.get() > self._pool.state[_FIRST_JOB])):
            atomics.store(self._pool.gate, self._first.get(), "release")
        self._holds.set(False)

    def _call(self, stage: Pointer, job: Value) -> None:
        call(stage[_KERNEL], Pointer.at(stage[_SLOTS], np.int64), job, self._scratch)

    def _share_phase(self) -> None:
        """Until this thread holds the next phase, or another has opened the gate to it."""
        pool, seat = self._pool, self._seat
        turn, spins = Variable(seat[SeatField.VICTIMS]), Variable(0)
        with Repeat() as again:
            again.only_if(self._holds.get().equals(False))
            again.only_if(atomics.load(pool.gate, "acquire") <= self._first.get())
            is_late = spins.get() >= pool.spins_before_yielding
            has_victim = turn.get() < select(is_late, seat[SeatField.END], seat[SeatField.LATE_VICTIMS])
            with when(has_victim):
                self._take_jobs(pool.victims[turn.get()])
                turn.set(turn.get() + 1)
            with when(has_victim.equals(False)):
                self._fetch_ahead()
                pool.relax(spins)

    def _take_jobs(self, owner: Value) -> None:
        pool, seat, cursor = self._pool, self._pool.seats[owner], self._pool.cursor(owner)
        numbered, finished, team_jobs = Variable(self._first.get()), Variable(0), Variable(0)
        for index in loop(self._start.get(), self._stop.get()):
            stage, first = self._stages[index], numbered.get()
            count, multiplier = _count(stage), stage[_MULTIPLIER]
            numbered.set(first + count * multiplier)
            by_node = stage[_BY_NODE].differs(0) & (multiplier >= pool.fewest_by_node)
            part = _NodePart(seat, select(by_node, count, 1), select(by_node, 1, count) * multiplier)
            (start, stop), (team_start, team_stop) = part.run(SeatField.OWN), part.run(SeatField.TEAM)
            team_jobs.set(team_jobs.get() + team_stop - team_start)
            with when(start < stop), Repeat() as again:
                seen = atomics.load(cursor, "monotonic")
                place = maximum(seen - first, start)
                again.only_if(place < stop)
                with when(atomics.swap(cursor, seen, first + place + 1)):
                    self._call(stage, part.job(place))
                    finished.set(finished.get() + 1)
        with when((finished.get() > 0) & (pool.teams > 1)):
            counter = pool.counter(seat[SeatField.TEAM_NUMBER])
            finished.set(select(_completes(counter, finished.get(), team_jobs.get()), team_jobs.get(), 0))
        with when(finished.get() > 0):
            self._holds.set(_completes(pool.state + _ROOT, finished.get(), self._jobs.get()))

    def _fetch_ahead(self) -> None:
        """Memory would stand idle during the wait, and during the small stages that follow it."""
        stage = self._stages[self._stop.get() - 1]
        with when(stage[_AHEAD].differs(self._ahead.get())):
            self._ahead.set(stage[_AHEAD])
            self._fetched.set(0)
        start, stop = _NodePart(self._seat, as_index(1), stage[_AHEAD_JOBS]).run(SeatField.OWN)
        with when(self._fetched.get() < minimum((stop - start) * stage[_AHEAD_BYTES], _MOST_FETCHED)):
            offset = start * stage[_AHEAD_BYTES] + self._fetched.get()
            simd.prefetch(Pointer.at(stage[_AHEAD], np.uint8), offset, _FETCHED_AT_ONCE, level=2)
            self._fetched.set(self._fetched.get() + _FETCHED_AT_ONCE)


def _completes(counter: Pointer, amount: Value, total: Value) -> Value:
    """Count finished jobs. Whoever brings the last clears the counter, which is idle until the gate opens."""
    is_last = atomics.add(counter, amount, "acq_rel").equals(total)
    with when(is_last):
        atomics.store(counter, 0, "monotonic")
    return is_last
