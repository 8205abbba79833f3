"""The thread that runs the batch, and tells each request when it has new pieces."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from quantkit.errors import FileChangedError
from quantkit.format import GGUFFile
from quantkit.runtime.generate.batch import Batch, Job
from quantkit.serve.refusals import RequestError, full

_LOG = logging.getLogger("quantkit")
# Waking the event loop takes a core from the kernels, so after very short steps it waits for the next.
_NOTICE_SECONDS = 0.025


class Worker:
    """Its methods are for the event loop's thread."""

    def __init__(self, batch: Batch, file: GGUFFile, places: int) -> None:
        self.batch, self._file, self._places = batch, file, places
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._alarms: dict[Job, asyncio.Event] = {}
        self._crash: Exception | None = None
        self._stopping, self._preparing, self._has_changed = False, 0, False

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="quantkit-batch", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._arrivals.put(None)
        self._thread.join()

    @property
    def open_jobs(self) -> int:
        return len(self._alarms)

    def check_alive(self) -> None:
        """Raises if no request can be answered any more."""
        try:
            self._file.check_unchanged()
        except FileChangedError as error:
            self._note_change(error)
            raise RequestError.of(error) from None
        if self._crash:
            raise RequestError("The server can no longer generate. Restart it.", status=503)

    def _note_change(self, error: FileChangedError) -> None:
        if not self._has_changed:
            self._has_changed = True
            _LOG.warning("%s", error)

    def _check_room(self, count: int) -> None:
        if self.open_jobs + self._preparing + count > self._places:
            raise full(f"its slots and queue hold {self._places} replies")

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Holds a place while a request is tokenized, so that the queue's limit bounds that work too."""
        self.check_alive()
        self._check_room(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def submit(self, jobs: Sequence[Job], alarm: asyncio.Event) -> None:
        """They keep their places until they are withdrawn."""
        self.check_alive()
        self._check_room(len(jobs))
        for job in jobs:
            self._alarms[job] = alarm
            self._arrivals.put(job)

    def withdraw(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            job.is_over = True
            del self._alarms[job]

    def _run(self) -> None:
        try:
            self._work()
        except Exception as error:  # or every client would wait for ever
            self._loop.call_soon_threadsafe(self._fail_all, error)

    def _work(self) -> None:
        batch, untold, told_at = self.batch, set[Job](), 0.0
        while not self._stopping:
            while not (self._arrivals.empty() and (batch.running or batch.waiting)):
                if (job := self._arrivals.get()) is None:
                    return
                batch.waiting.append(job)
            is_brief = batch.is_decoding
            if untold and not is_brief:
                self._tell(untold)
            untold.update(batch.step())
            if isinstance(batch.failure, FileChangedError):
                self._loop.call_soon_threadsafe(self._note_change, batch.failure)
            has_ended = not batch.running or any(job.is_over for job in untold)
            if has_ended or not is_brief or time.perf_counter() - told_at > _NOTICE_SECONDS:
                self._tell(untold)
                told_at = time.perf_counter()

    def _tell(self, jobs: set[Job]) -> None:
        self._loop.call_soon_threadsafe(self._wake, list(jobs))
        jobs.clear()

    def _wake(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if alarm := self._alarms.get(job):
                alarm.set()

    def _fail_all(self, error: Exception) -> None:
        self._crash = error
        for job in self._alarms:
            job.fail(error)
        self._wake(self._alarms)
