"""The order of one device's streams and its host.

Work is done when it is queued, except that a copy from or to pinned memory, a wait for an event, and all that
follows them, is put off until something waits for it. Vector clocks tell what the waits order, so a race is
found whichever way it would have gone. They know whole allocations, not bytes.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Work:
    do: Callable[[], object]
    reads: frozenset[int] = frozenset()
    writes: frozenset[int] = frozenset()
    bus_bytes: int = 0
    """Of a copy from or to pinned memory."""
    host_source: NDArray[np.uint8] | None = None
    is_kernel: bool = False


class Mark(NamedTuple):
    """A point in a stream, with how much of every stream comes before it."""

    queue: "Queue"
    clock: "Counter[Queue]"


class Order:
    def __init__(self) -> None:
        self.queues: list[Queue] = []
        self.overlapped_bytes = 0
        """Of the copies that nothing orders before or after some kernel of another stream."""
        self.host: Counter[Queue] = Counter()

    def host_waits(self, mark: Mark) -> None:
        mark.queue.reach(mark.clock[mark.queue])
        self.host |= mark.clock

    def is_awaited(self, mark: Mark) -> bool:
        return self.host[mark.queue] >= mark.clock[mark.queue]


class Queue:
    def __init__(self, order: Order, spoil: Callable[[str], None]) -> None:
        self._order, self._spoil = order, spoil
        self._clock: Counter[Queue] = Counter()
        self._put_off: deque[tuple[int, Work, bytes | None]] = deque()
        self._read: defaultdict[int, int] = defaultdict(int)
        self._written: defaultdict[int, int] = defaultdict(int)
        self._last_kernel = 0
        self._lone_copies: list[tuple[int, int]] = []
        """(time, bytes) of those that have not overlapped a kernel yet."""
        order.queues.append(self)

    def mark(self) -> Mark:
        return Mark(self, self._clock.copy())

    def wait(self, mark: Mark) -> None:
        self._clock |= mark.clock
        self.submit(Work(lambda: mark.queue.reach(mark.clock[mark.queue])), put_off=True)

    def submit(self, work: Work, *, put_off: bool = False) -> None:
        self._clock[self] += 1
        if len(self._order.queues) > 1:
            self._check(work)
        if put_off or work.bus_bytes or self._put_off:
            promised = None if work.host_source is None else work.host_source.tobytes()
            self._put_off.append((self._clock[self], work, promised))
        else:
            work.do()

    def reach(self, time: int) -> None:
        while self._put_off and self._put_off[0][0] <= time:
            _, work, promised = self._put_off.popleft()
            if work.host_source is not None and work.host_source.tobytes() != promised:
                self._spoil("the host changed pinned memory before it had waited for the copy that reads it.")
            work.do()

    def _check(self, work: Work) -> None:
        self._clock |= self._order.host
        now, beside_kernel = self._clock[self], False
        for other in (queue for queue in self._order.queues if queue is not self):
            seen = self._clock[other]
            earlier = [other._written[start] for start in work.reads | work.writes]
            if max([*earlier, *(other._read[start] for start in work.writes)], default=0) > seen:
                self._spoil("two streams use an allocation, one to write it, and no event orders them.")
            beside_kernel |= other._last_kernel > seen
            if work.is_kernel:
                self._order.overlapped_bytes += sum(size for time, size in other._lone_copies if time > seen)
                other._lone_copies.clear()
        self._read.update(dict.fromkeys(work.reads, now))
        self._written.update(dict.fromkeys(work.writes, now))
        if work.is_kernel:
            self._last_kernel = now
        elif beside_kernel:
            self._order.overlapped_bytes += work.bus_bytes
        elif work.bus_bytes:
            self._lone_copies.append((now, work.bus_bytes))
