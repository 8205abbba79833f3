"""Runs tasks in other processes until a deadline.

A fault spoils its process's CUDA context and a hung kernel never returns, so the process that reports must
not touch the GPU. Tasks and results go through files, which also works under a tool that wraps the worker.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from quantkit.errors import Error

Task = Callable[[], Any]
"""It must pickle, as must its result."""

_Child = TypeVar("_Child", bound="Child")
_CHECKOUT = Path(__file__).resolve().parent.parent
_POLL_SECONDS = 0.02
_SPOILED = 77
"""The exit status of a worker that has reported a failure and will run no more."""


@dataclass(frozen=True)
class Failure:
    cause: str
    """One line."""
    detail: str = ""


class CutOff:
    """The result of a task that the deadline stopped, or that never started."""


class Child:
    """A program whose output is kept. Leaving the block ends it, and all that it started."""

    def __init__(self, command: Sequence[str], **environment: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="quantkit-bench-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        # Idle BLAS threads would spin beside the other workers.
        settings = {"OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                command,
                cwd=_CHECKOUT,
                env={**os.environ, **settings, **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def output(self) -> str:
        return self._log.read_text("utf-8", "replace")

    def wait(self, deadline: float) -> int | None:
        """The exit status, or None if it is still running then."""
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(max(0, deadline - time.monotonic()))
        return None

    def __enter__(self: _Child) -> _Child:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(self.process.pid)
                for process in [root, *root.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            self.wait(time.monotonic() + 1)  # one that is stuck in the driver may outlast the signal
        self._folder.cleanup()


class Worker(Child):
    """Runs tasks in order, and stops after any failure but a wrong answer."""

    def __init__(self, tasks: Sequence[Task], wrapper: Sequence[str] = ()) -> None:
        self._mailbox = tempfile.TemporaryDirectory(prefix="quantkit-bench-", ignore_cleanup_errors=True)
        self._count = 0
        Path(self._mailbox.name, "tasks").write_bytes(pickle.dumps(list(tasks)))
        super().__init__([*wrapper, sys.executable, "-m", "bench.workers", self._mailbox.name])

    def new_results(self) -> list[Any]:
        results = []
        while (path := Path(self._mailbox.name, str(self._count))).exists():
            results.append(pickle.loads(path.read_bytes()))
            self._count += 1
        return results

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._mailbox.cleanup()


class _Lane:
    """One worker after another, until each task has a result."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks, self._stack = tasks, ExitStack()
        self._worker: Worker | None = None
        self.results: list[Any] = []

    def advance(self, *, may_start: bool) -> None:
        if self._worker:
            status = self._worker.process.poll()
            self.results += self._worker.new_results()
            if status is None:
                return
            if status != _SPOILED and len(self.results) < len(self._tasks):
                self.results.append(Failure(f"Its process ended with {status}.", self._worker.output()))
            self.close()
        if may_start and len(self.results) < len(self._tasks):
            self._worker = self._stack.enter_context(Worker(self._tasks[len(self.results) :]))

    def close(self) -> None:
        self._stack.close()
        self._worker = None


def run_tasks(tasks: Sequence[Task], deadline: float, *, jobs: int = 1, together: int = 1) -> Iterator[Any]:
    """Yield each task's result, Failure or CutOff, in order. Each run of `together` tasks shares a lane."""
    owners = [number // together % jobs for number in range(len(tasks))]
    lanes = [_Lane([t for t, owner in zip(tasks, owners, strict=True) if owner == n]) for n in range(jobs)]
    taken = [0] * jobs
    with ExitStack() as stack:
        for lane in lanes:
            stack.callback(lane.close)
        for owner in owners:
            results = lanes[owner].results
            while len(results) <= taken[owner]:
                in_time = time.monotonic() < deadline
                for lane in lanes:
                    lane.advance(may_start=in_time)
                if not in_time:
                    stack.close()
                    break
                time.sleep(_POLL_SECONDS)
            yield results[taken[owner]] if taken[owner] < len(results) else CutOff()
            taken[owner] += 1


def _work(mailbox: Path) -> None:
    for number, task in enumerate(pickle.loads((mailbox / "tasks").read_bytes())):
        is_spoiled = False
        try:
            result = task()
        except Exception as error:
            is_spoiled = not isinstance(error, AssertionError)
            cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            result = Failure(" ".join(cause.split()), traceback.format_exc())
        (mailbox / "partial").write_bytes(pickle.dumps(result))
        (mailbox / "partial").replace(mailbox / str(number))
        if is_spoiled:
            sys.exit(_SPOILED)


if __name__ == "__main__":
    from bench import workers  # so that a Failure is pickled under this module's own name

    workers._work(Path(sys.argv[1]))
