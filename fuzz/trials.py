"""Runs inputs under a cap on time and memory, and keeps the first of each kind of fault. POSIX only."""

import logging
import resource
import signal
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from quantkit.errors import Error

MAX_CPU_SECONDS = 10.0
MAX_MEMORY_BYTES = 1 << 30


class Hang(BaseException):
    """No `except Exception` may swallow it."""


def _interrupt(*_: object) -> None:
    raise Hang(f"more than {MAX_CPU_SECONDS:g} s of CPU time")


class Trials:
    """The caps hold for the rest of the process. A warning counts as a fault: users would see it."""

    def __init__(self, target: Callable[[bytes, Path], None], scratch: Path, findings: Path) -> None:
        self._target, self._scratch, self._findings = target, scratch, findings
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._slowest = 0.0
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
        signal.signal(signal.SIGPROF, _interrupt)
        logging.getLogger("quantkit").setLevel(logging.ERROR)

    def run(self, data: bytes) -> None:
        start, outcome = time.process_time(), "accepted"
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                self._target(data, self._scratch)
        except Error:
            outcome = "refused"
        except (Exception, Hang) as error:
            signal.setitimer(signal.ITIMER_PROF, 0)
            outcome = "faulty"
            self._keep(data, error)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        self.outcomes[outcome] += 1
        self._slowest = max(self._slowest, time.process_time() - start)

    def _keep(self, data: bytes, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if "quantkit" in Path(frame.filename).parts] or frames
        kind = f"{type(error).__name__}-{Path(ours[-1].filename).stem}-{ours[-1].lineno}"
        if kind not in self.faults:
            self._findings.mkdir(parents=True, exist_ok=True)
            (self._findings / kind).write_bytes(data)
            print(f"{self._findings / kind}: {str(error)[:200]!a}", flush=True)
        self.faults[kind] += 1

    def summary(self) -> str:
        counts = ", ".join(f"{self.outcomes[name]:,} {name}" for name in ("accepted", "refused", "faulty"))
        return (
            f"{self.outcomes.total():,} inputs: {counts}. Slowest {self._slowest:.2f} s, "
            f"in all {time.process_time():.0f} s of CPU time."
        )
