"""A GPU is used only on the paths where it has matched the CPU.

Trials run in another process, because a kernel that faults or hangs spoils CUDA for the rest of its own.
"""

import logging
import zlib
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from quantkit.errors import DeviceError, DeviceMemoryError, Error
from quantkit.kernels.backends import Choice
from quantkit.kernels.common.isolation import CrashError, Worker, watched
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.gpu.driver import DriverCallError
from quantkit.kernels.gpu.gpu import Gpu, open_driver, open_gpu
from quantkit.kernels.gpu.matrix import GPU_TYPES
from quantkit.kernels.gpu.paths import FastPath, paths_text
from quantkit.kernels.trials import DequantizeTrial, MatmulTrial, Trial
from quantkit.kernels.verdicts import RIGHT, Verdicts, setting_of
from quantkit.reference.types import TYPES_BY_NAME, GGMLType

_LOG = logging.getLogger("quantkit")
_LONGEST_CALL_SECONDS = 30.0
_PLAINEST = tuple(frozenset(FastPath) - {kept} for kept in (FastPath.GEMV, FastPath.GEMM))


class UnfitGpuError(DeviceError):
    """A trial failed on every path."""

    def __init__(self, choice: Choice, gpu: Gpu, finding: str) -> None:
        other = "--backend cuda" if choice.backend == "triton" else "--device cpu"
        super().__init__(
            f"{gpu} failed a check against the CPU: {finding}. Update the driver, and check again with "
            f"`quantkit doctor`; or use {other}."
        )
        self.finding = finding


@dataclass(frozen=True)
class Proof:
    avoided: frozenset[FastPath] = frozenset()
    findings: tuple[str, ...] = ()
    """Why they are."""


@dataclass(frozen=True)
class _Outcome:
    verdict: str
    is_lasting: bool = True
    is_context_lost: bool = False


class _Record:
    """What this process knows of one backend on one card."""

    def __init__(self, verdicts: Verdicts) -> None:
        self.verdicts = verdicts
        self.proofs: dict[frozenset[Trial], Proof] = {}
        self.warned: set[frozenset[FastPath]] = set()


_RECORDS: WeakKeyDictionary[Gpu, dict[str, _Record]] = WeakKeyDictionary()


def proven(choice: Choice, trials: Collection[Trial]) -> GpuBackend:
    """The backend, kept off the paths on which a trial fails, with a warning. Or UnfitGpuError."""
    backend = choice.open_gpu()
    record = _record_of(backend.gpu, choice)
    if (proof := record.proofs.get(key := frozenset(trials))) is None:
        proof = record.proofs[key] = prove(choice, trials)
    if proof.avoided and proof.avoided not in record.warned:
        record.warned.add(proof.avoided)
        _LOG.warning(
            "%s failed a check against the CPU: %s. It passes without %s, and so runs that way, which is "
            "slower. `quantkit doctor` checks again.",
            *(backend.gpu, "; ".join(proof.findings), paths_text(proof.avoided)),
        )
    return GpuBackend(backend.gpu.variant(avoided=proof.avoided), backend.kernels)


def proven_for(choice: Choice, trial: type[DequantizeTrial | MatmulTrial], *types: GGMLType) -> GpuBackend:
    """Types that have no kernels reach the GPU as F32."""
    kinds = dict.fromkeys(kind if kind in GPU_TYPES else TYPES_BY_NAME["F32"] for kind in types)
    return proven(choice, [trial(kind) for kind in kinds])


def prove(
    choice: Choice, trials: Collection[Trial], advance: Callable[[int, int], None] | None = None
) -> Proof:
    """With `advance`, the caller shows the progress."""
    gpu, proof = open_gpu(choice.ordinal or 0), Proof()
    with _Examiner(choice, gpu, is_quiet=advance is not None) as examiner:
        while True:
            for done, trial in enumerate(trials):
                if advance:
                    advance(done, len(trials))
                if (verdict := examiner.verdict(trial, proof.avoided)) != RIGHT:
                    break
            else:
                return proof
            finding = f"its {trial} {verdict}"
            if (avoided := _least_to_avoid(examiner, trial, proof.avoided)) is None:
                raise UnfitGpuError(choice, gpu, finding)
            proof = Proof(avoided, (*proof.findings, finding))  # the others now run other kernels too


def forget_verdicts(choice: Choice) -> None:
    record = _record_of(open_gpu(choice.ordinal or 0), choice)
    record.verdicts.forget()
    record.proofs.clear()


def _record_of(gpu: Gpu, choice: Choice) -> _Record:
    records = _RECORDS.setdefault(gpu, {})
    if choice.backend not in records:
        records[choice.backend] = _Record(Verdicts(gpu, choice.backend))
    return records[choice.backend]


def _least_to_avoid(
    examiner: "_Examiner", trial: Trial, already: frozenset[FastPath]
) -> frozenset[FastPath] | None:
    """Starts from the plainest way that works, and takes back each path with which it still does."""
    for avoided in _PLAINEST:
        if already <= avoided and examiner.verdict(trial, avoided) == RIGHT:
            for path in FastPath:
                if path in avoided - already and examiner.verdict(trial, avoided - {path}) == RIGHT:
                    avoided -= {path}
            return avoided
    return None


class _Examiner:
    """Gives a trial's verdict, and runs it only if none is remembered."""

    def __init__(self, choice: Choice, gpu: Gpu, *, is_quiet: bool) -> None:
        self._choice, self._gpu, self._is_quiet = choice, gpu, is_quiet
        self._verdicts = _record_of(gpu, choice).verdicts
        self._worker: Worker | None = None
        self._runs_here = False

    def __enter__(self) -> "_Examiner":
        return self

    def __exit__(self, *exception: object) -> None:
        self._dismiss()

    def verdict(self, trial: Trial, avoided: frozenset[FastPath]) -> str:
        attempt = f"{trial!r} without {sorted(path.name for path in avoided)}"
        if known := self._verdicts.get(attempt):
            return known
        if not self._is_quiet:
            self._is_quiet = True
            _LOG.info("Compiling kernels for %s, and checking them against the CPU, once.", self._gpu)
        # Each attempt has its own values, or what the last one left in memory could pass for a result.
        outcome = self._outcome(partial(_attempt, self._choice, trial, avoided, zlib.crc32(attempt.encode())))
        self._verdicts.put(attempt, outcome.verdict, lasting=outcome.is_lasting)
        if outcome.is_context_lost and self._runs_here:  # the next process goes on from this verdict
            raise UnfitGpuError(self._choice, self._gpu, f"its {trial} {outcome.verdict}")
        if outcome.is_context_lost:
            self._dismiss()
        return outcome.verdict

    def _outcome(self, attempt: Callable[[], _Outcome]) -> _Outcome:
        """A card may have no room for a second process, or be set to admit only one."""
        if not self._runs_here:
            self._worker = self._worker or worker_on(self._choice)
        if self._worker:
            try:
                return self._worker.run(attempt, timeout=None)
            except CrashError as error:
                return _Outcome(str(error).removeprefix("It ").rstrip("."), error.is_native, True)
            except DeviceError:
                pass
        self._dismiss()
        self._runs_here = True
        return attempt()

    def _dismiss(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None


def worker_on(choice: Choice, timeout: float | None = 300) -> Worker | None:
    """A process that has opened the same card, and ends if the card hangs. None if there can be none."""
    setting = setting_of(open_gpu(choice.ordinal or 0), choice.backend)
    with ExitStack() as stack, suppress(Error, OSError):
        worker = stack.enter_context(closing(Worker()))
        if worker.run(partial(_open_watched, choice, _LONGEST_CALL_SECONDS), timeout) == setting:
            stack.pop_all()
            return worker
    return None


def _open_watched(choice: Choice, seconds: float) -> Any:
    """Gives what the worker's verdicts are about. Compiling may take any time, but no call of the driver."""
    gpu, driver = choice.open_gpu().gpu, open_driver()
    vars(driver)["call"] = watched(driver.call, seconds)
    return setting_of(gpu, choice.backend)


def _attempt(choice: Choice, trial: Trial, avoided: frozenset[FastPath], seed: int) -> _Outcome:
    """Raises for what says nothing of the kernels: too little memory, or a context that was lost before."""
    backend = choice.open_gpu()
    backend.gpu.synchronize()
    try:
        restricted = GpuBackend(backend.gpu.variant(avoided=avoided), backend.kernels)
        return _Outcome(trial.run(restricted, np.random.default_rng(seed)) or RIGHT)
    except DeviceMemoryError:
        raise
    except DriverCallError as error:
        return _Outcome(f"failed with {error.cause}", is_context_lost=_is_lost(backend.gpu))
    except DeviceError as error:  # reinstalling the same compiler may mend it
        return _Outcome(f"could not be built ({str(error).rstrip('.')})", is_lasting=False)


def _is_lost(gpu: Gpu) -> bool:
    try:
        gpu.synchronize()
    except DriverCallError:
        return True
    return False
