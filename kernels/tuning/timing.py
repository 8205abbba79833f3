"""Decides a contest between two candidates, by the card's own clock."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.gpu.choices import Choices
from quantkit.kernels.gpu.gpu import Workspace
from quantkit.kernels.gpu.launch import Launch
from quantkit.kernels.gpu.paths import FastPath
from quantkit.kernels.gpu.streams import seconds

_MARGIN = 0.03  # of the time. A smaller gain may be the card's clock drifting
_SAMPLES = 7
_HOPELESS = 1.3


@dataclass(frozen=True)
class Outcome:
    seconds: float | None = None
    """Set if the candidate is right, and beats its rival."""
    finding: str | None = None
    is_broken: bool = False
    """Its kernel does not build, or spoils the process."""
    lacks_memory: bool = False


_WRONG = Outcome(finding="gave wrong values")


def beats(ours: Callable[[], float], theirs: Callable[[], float]) -> bool:
    """Twice over, nearly all our samples must be under nearly all theirs. They alternate, as clocks drift."""
    for _ in range(2):
        times: list[tuple[float, float]] = []
        while len(times) < _SAMPLES:
            times.append((ours(), theirs()))
            own, others = map(sorted, zip(*times, strict=True))
            if len(times) > 1 and own[0] > _HOPELESS * others[-1]:
                return False
        if own[-2] >= (1 - _MARGIN) * others[1]:
            return False
    return True


class Rig(ABC):
    """One case's operands on the card."""

    def __init__(self, backend: GpuBackend) -> None:
        self._backend, self._gpu = backend, backend.gpu
        self._evictor, self._workspace = self._gpu.allocate(2 * self._gpu.l2_bytes), Workspace(self._gpu)

    @abstractmethod
    def seems_right(self, choices: Choices) -> bool: ...

    @abstractmethod
    def is_wholly_right(self, choices: Choices) -> bool: ...

    @abstractmethod
    def _repeats(self, choices: Choices) -> list[list[Launch]]:
        """The launches of each use that a sample has."""

    def contest(self, candidate: Choices, rival: Choices | None) -> Outcome:
        """Each is checked quickly, and a winner in full."""
        if not self.seems_right(candidate):
            return _WRONG
        timer = self._timer(candidate)
        if rival and not beats(timer, self._timer(rival)):
            return Outcome()
        if candidate != self._gpu.choices and not self.is_wholly_right(candidate):
            return _WRONG
        return Outcome(statistics.median(timer() for _ in range(_SAMPLES)))

    def _timer(self, choices: Choices) -> Callable[[], float]:
        """Each call gives the seconds of one use, whose operands were not in L2."""
        gpu, repeats = self._gpu, self._repeats(choices)
        gpu.load_all(launches := [launch for each in repeats for launch in each])
        has_graphs = FastPath.GRAPHS not in gpu.avoided
        work = partial(gpu.replay, gpu.capture(launches)) if has_graphs else partial(gpu.run, launches)

        def sample() -> float:
            gpu.zero(self._evictor)  # this also keeps the card busy while the rest is queued
            return seconds(gpu, work) / len(repeats)

        return sample
