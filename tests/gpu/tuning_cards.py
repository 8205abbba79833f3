"""Emulated cards for the tuner, with planted timings and faults; and a run of every candidate."""

import random
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

from quantkit.kernels import proof
from quantkit.kernels.backends import Choice
from quantkit.kernels.common import isolation
from quantkit.kernels.gpu.choices import Choices, candidates
from quantkit.kernels.tuning import rig, search
from quantkit.kernels.tuning.cases import Case, Outline, choosing
from tests.gpu.emulator import Emulation, emulated_driver
from tests.gpu.emulator.faults import Fault, planted

GPU = Choice("cuda", 0)

_IN_WORKER = ExitStack()


@dataclass(frozen=True)
class Planted:
    """Patterns are matched against a launch as `Outline` words it."""

    effects: Mapping[str, str] = field(default_factory=dict)
    """As `Fault` names them. Such a launch also seems the fastest of all."""
    fastest: str = "^$"
    slowest: str = "^$"
    noise: float = 0.01

    def effect(self, launch: str) -> str | None:
        return next((effect for pattern, effect in self.effects.items() if re.search(pattern, launch)), None)

    def seconds(self, launch: str) -> float:
        """Any other gets one of twenty times, a tenth apart, by its name. So does a pair of launches."""
        if self.effect(launch) or re.search(self.fastest, launch):
            return 1e-6
        if re.search(self.slowest, launch):
            return 1e-4
        return 1e-5 * 2 ** (zlib.crc32(launch.encode()) % 20 / 7)


@contextmanager
def _planting(what: Planted) -> Iterator[None]:
    """A graph only takes its time: the tuner reads no result of one."""
    runs, replay, rng, is_replaying = {None: Emulation._run}, Emulation.cuGraphLaunch, random.Random(0), False
    for effect in what.effects.values():
        with planted(Fault(effect)):
            runs[effect] = Emulation._run  # type: ignore[index]

    def run(self: Emulation, function: Any, grid: Any, slots: list[int]) -> None:
        code, launch = function.module.code, ""
        kernel = code.kernel if hasattr(code, "kernel") else code.args[0]  # or Triton's interpreter
        if kernel.ggml_type or kernel.name.startswith("attend"):
            threads = grid.threads if kernel.name == "gemv" and hasattr(code, "kernel") else None
            launch = str(Outline(((kernel, grid.blocks, threads),), 0))
        if not is_replaying:
            runs[what.effect(launch)](self, function, grid, slots)  # type: ignore[index]
        elif launch:
            self.seconds += what.seconds(launch) * rng.gauss(1, what.noise)

    def timed_replay(self: Emulation, executable: int, stream: int) -> None:
        nonlocal is_replaying
        self.cuStreamSynchronize(stream)
        is_replaying = True
        replay(self, executable, stream)
        self.cuStreamSynchronize(stream)
        is_replaying = False

    with (
        patch.multiple(Emulation, _run=run, cuGraphLaunch=timed_replay),
        patch.object(rig, "_MOST_COPIES", 2),
    ):
        yield


def _plant_in_worker(capability: int, processors: int, uuids: list[bytes], what: Planted) -> None:
    emulation = _IN_WORKER.enter_context(emulated_driver(capability, processors=processors))
    emulation.uuids = uuids
    _IN_WORKER.enter_context(_planting(what))


class _WorkerHere:
    """Saves starting a process, where nothing faults."""

    def __init__(self, what: Planted) -> None:
        self._what = what

    def run(self, work: Any, timeout: float | None = None) -> Any:
        with _planting(self._what):
            return work()

    def close(self) -> None:
        rig._rig.cache_clear()


@contextmanager
def planted_card(
    what: Planted, capability: int = 90, processors: int = 4, *, apart: bool = False, triton: bool = False
) -> Iterator[Emulation]:
    """Only the tuner's workers see what is planted. The card takes no trials."""
    with emulated_driver(capability, processors=processors) as emulation, ExitStack() as stack:

        def worker() -> isolation.Worker:
            hired = isolation.Worker()
            hired.run(partial(_plant_in_worker, capability, processors, emulation.uuids, what))
            return hired

        stack.enter_context(patch.multiple(proof, prove=lambda *_: proof.Proof(), Worker=worker))
        if not apart:
            stack.enter_context(patch.object(search, "worker_on", lambda *_: _WorkerHere(what)))
        if triton:
            from tests.gpu.triton_interpreter import interpreted_triton

            stack.enter_context(interpreted_triton())
        else:
            stack.enter_context(patch.object(search, "_has_triton", lambda _: False))
        yield emulation


def distinct_candidates(case: Case, *, triton: bool = False) -> dict[Outline, Choices]:
    backend = GPU.open_gpu()
    listed = [c for c in candidates(backend.gpu.architecture) if c.triton == triton]
    return {case.outline(choosing(backend, choices)): choices for choices in listed}


def least_seconds(what: Planted, case: Case) -> float:
    """Of a right candidate, worked out without the tuner."""
    launches = (
        [str(Outline((grid,), 0)) for grid in outline.grids if grid[0] in outline.kernels]
        for outline in (case.outline(GPU.open_gpu()), *distinct_candidates(case))
    )
    return min(sum(map(what.seconds, each)) for each in launches if not any(map(what.effect, each)))


def is_right(case: Case, choices: Choices) -> bool:
    """The tuner's own check of a winner."""
    return rig._Rig(GPU.open_gpu(), case).is_wholly_right(choices)
