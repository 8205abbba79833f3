"""Finds each case's fastest right candidate. This process only chooses them: a worker runs them."""

import logging
import math
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from quantkit.errors import DeviceError
from quantkit.kernels import triton
from quantkit.kernels.backends import Choice
from quantkit.kernels.common.isolation import CrashError, Worker
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.gpu.choices import Choices, attention_candidates, candidates
from quantkit.kernels.gpu.launch import Kernel
from quantkit.kernels.proof import worker_on
from quantkit.kernels.tuning.cases import AttentionCase, Case, Outline, choosing
from quantkit.kernels.tuning.results import Result
from quantkit.kernels.tuning.rig import contest
from quantkit.kernels.tuning.timing import Outcome

_LOG = logging.getLogger("quantkit")


class NoWorkerError(DeviceError):
    """Candidates never run in the process that has the model."""


class Search:
    def __init__(
        self,
        choice: Choice,
        backend: GpuBackend,
        room: int,
        seconds: float = math.inf,
        kernels: Collection[Kernel] | None = None,
    ) -> None:
        """Candidates may take `room` bytes of workspace, and if `kernels` are given, no others."""
        self._choice, self._backend, self._room, self._kernels = choice, backend, room, kernels
        self._deadline = time.monotonic() + seconds
        self._broken: set[Kernel] = set()
        self._worker: Worker | None = None
        self._candidates = list(candidates(backend.gpu.architecture))
        if choice.backend == "triton" or not _has_triton(backend):
            self._candidates = [c for c in self._candidates if c.triton == (choice.backend == "triton")]

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._deadline

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def run(self, case: Case | AttentionCase) -> Result:
        """If the time or the card's memory runs out, it gives the best so far."""
        result, default, leader = Result(str(case)), self._backend.gpu.choices, None
        for candidate, outline in self._entrants(case):
            outcome = self._contest(case, candidate, leader)
            if outcome is None or outcome.lacks_memory:
                return result
            result = replace(result, tried=result.tried + 1)
            if outcome.is_broken:
                self._broken |= outline.kernels
            if outcome.finding:
                result = replace(result, failures=(*result.failures, f"{outline} {outcome.finding}"))
                if candidate == default:
                    advice = "Run `quantkit doctor --report`, and report it."
                    _LOG.warning(
                        "On %s, the usual kernel for %s %s. %s",
                        self._backend.gpu,
                        case,
                        outcome.finding,
                        advice,
                    )
            elif outcome.seconds is not None:
                leader = candidate
                if candidate == default:
                    result = replace(result, default_seconds=outcome.seconds)
                else:
                    result = replace(result, winners=(*result.winners, (candidate, outcome.seconds)))
        return replace(result, is_complete=self._kernels is None)

    def _entrants(self, case: Case | AttentionCase) -> Iterator[tuple[Choices, Outline]]:
        """The default first. A kernel that broke once gets no second turn, as each may cost a hang."""
        seen = {usual := case.outline(self._backend)}
        yield self._backend.gpu.choices, usual
        architecture = self._backend.gpu.architecture
        for candidate in self._candidates if isinstance(case, Case) else attention_candidates(architecture):
            outline = case.outline(choosing(self._backend, candidate))
            is_at_hand = self._kernels is None or outline.kernels.issubset(self._kernels)
            is_allowed = (
                is_at_hand and outline.work_bytes <= self._room and not outline.kernels & self._broken
            )
            if is_allowed and outline not in seen:
                seen.add(outline)
                yield candidate, outline

    def _contest(
        self, case: Case | AttentionCase, candidate: Choices, leader: Choices | None
    ) -> Outcome | None:
        """None once the time is up."""
        if not self._worker and not self.is_over:
            self._worker = worker_on(self._choice, self._timeout or 300)
        if self.is_over:
            return None
        if not self._worker:
            raise NoWorkerError(
                f"Tuning needs a second process on {self._backend.gpu}, and none could start. Close other "
                "programs that use the card, and check that nvidia-smi shows its compute mode as Default."
            )
        work = partial(contest, self._choice, self._backend.gpu.avoided, case, candidate, leader)
        try:
            outcome = self._worker.run(work, self._timeout)
        except CrashError as error:
            outcome = Outcome(finding=str(error).removeprefix("It ").rstrip("."), is_broken=True)
        if outcome.is_broken:
            self.close()
        return None if self.is_over else outcome

    @property
    def _timeout(self) -> float | None:
        return None if self._deadline == math.inf else max(self._deadline - time.monotonic(), 0.001)


def _has_triton(backend: GpuBackend) -> bool:
    try:
        triton.check_usable(backend.gpu)
    except DeviceError:
        return False
    return True
