"""The steps that calibration adds to quantizing. `file` is the source in a form that can run."""

import logging
import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantkit.checks import EFFORTS
from quantkit.errors import NumericError, UnsupportedError
from quantkit.format import GGUFFile, Tensor, open_gguf
from quantkit.format.output import Output
from quantkit.format.room import require_room
from quantkit.quantizer.calibrated import distillation, scores
from quantkit.quantizer.calibrated.compensation import Compensation
from quantkit.quantizer.calibrated.layers import Trial
from quantkit.quantizer.calibrated.openings import openings_of
from quantkit.quantizer.calibrated.resume import Records, key_of
from quantkit.quantizer.calibration import Calibration
from quantkit.quantizer.importance import Importance
from quantkit.quantizer.provenance import Calibrated
from quantkit.quantizer.quantization import Finished, ProgressBars, Quantization, Result
from quantkit.quantizer.source import Source
from quantkit.quantizer.texts import Texts
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.text.chunks import Chunks

_USUAL_TOKENS = 1 << 16
"""Compensation holds hidden states for all of them, and gains little from more."""
_TUNING = "tuning"


def resume_folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


class Measurement:
    """Serves any number of quantizations of one model, which share the chunks and the importance."""

    def __init__(
        self, texts: Texts, settings: Settings, limit: int | None, effort: str, progress_bar: ProgressBars
    ) -> None:
        self.texts, self.settings, self._limit, self._effort = texts, settings, limit, effort
        self.compensates, self.tunes = effort != EFFORTS[0], effort == EFFORTS[-1]
        self._progress_bar = progress_bar
        self._chunks: Chunks | None = None
        self._importance: Importance | None = None

    def _most(self, size: int) -> int | None:
        return max(_USUAL_TOKENS // size, 1) if self.compensates else None

    def outline(self, header: GGUFFile) -> Trial:
        """Headers are enough to refuse a model that cannot run, or too short a text."""
        try:
            size = Engine(header, self.settings).context
        except UnsupportedError as error:
            raise UnsupportedError(f"{error} Calibration runs the model; --imatrix FILE does not.") from error
        chunks = self.texts.outline(header, self.settings, size, self._limit, self._most(size))
        trial = Trial(header, self.settings, chunks)
        if self.tunes:
            distillation.check(trial)
        return trial

    def described(self, trial: Trial) -> Calibrated:
        return Calibrated(self.texts.name, self._effort, len(trial.chunks))

    def trial(self, file: GGUFFile) -> Trial:
        """The first call has the model write its text."""
        if self._chunks is None:
            size = Engine(file, self.settings).context
            self._chunks = self.texts.chunks(
                file, self.settings, size, self._limit, self._progress_bar, self._most(size)
            )
        return Trial(file, self.settings, self._chunks)

    def scratch_bytes(self, trial: Trial, planned: Result, output: Path) -> int:
        """What the disk must still find beside the model, until that is written."""
        if not self.compensates:
            return 0
        snapshots = 16 * trial.chunks.size * trial.engine.architecture.width  # the old and the new
        gradients, states = scores.disk_bytes(trial)  # the states go before anything else is written
        needed = gradients + max(planned.size + snapshots, states - planned.size)
        if self.tunes:
            needed += planned.size + distillation.room(trial, planned.size)
        with suppress(OSError):  # they will be used or removed
            needed -= sum(path.stat().st_size for path in resume_folder(output).glob("*.npz"))
        return max(needed, 0)

    def run(
        self, quantization: Quantization, source: Source, file: GGUFFile, cleanup: ExitStack
    ) -> tuple[Quantization, dict[str, Finished]]:
        """`cleanup` must stay open until the model has been written."""
        planned, output = quantization.check(source.header, source.files), quantization.output.path
        with file.reading():
            teacher = self.trial(file)
            if not self.compensates:
                return replace(quantization, importance=self._importance_on(teacher)), {}
            openings, types = openings_of(file, teacher.chunks), [c.ggml_type.name for c in planned.choices]
            trial = Trial(file, self.settings, np.concatenate([openings, teacher.chunks]), len(openings))
            records = Records(resume_folder(output), key_of(source, trial, types))
            records.clear(keep_own=True)
            require_room(output.parent, planned.size + self.scratch_bytes(teacher, planned, output))
            cleanup.push(lambda kind, *_: _close(records, kind))
            with self._progress_bar("Compensating") as advance:
                finished = Compensation(trial, source, planned.choices, records).run(advance)
        if self.tunes:
            finished = self._tuned(quantization, source, finished, teacher, cleanup)
        return quantization, finished

    def _tuned(
        self,
        quantization: Quantization,
        source: Source,
        finished: dict[str, Finished],
        teacher: Trial,
        cleanup: ExitStack,
    ) -> dict[str, Finished]:
        """All tensors. Their errors stay those from before."""
        folder = resume_folder(quantization.output.path) / _TUNING
        folder.mkdir(parents=True, exist_ok=True)
        untuned = replace(quantization, output=Output(folder / "untuned.gguf"))
        cleanup.callback(untuned.output.path.unlink, missing_ok=True)
        with self._progress_bar("Quantizing") as advance:
            errors = untuned.run(source, self.settings.threads, advance, finished).errors
        student = cleanup.enter_context(open_gguf(untuned.output.path))
        tuned = distillation.tune(student, teacher, folder, self._progress_bar)
        return {name: Finished(partial(_bytes_of, one), errors[name]) for name, one in tuned.tensors.items()}

    def _importance_on(self, trial: Trial) -> Importance:
        if self._importance is None:
            with self._progress_bar("Measuring") as advance:
                calibration = Calibration(trial.file, self.settings, trial.chunks, self.texts.names)
                self._importance = calibration.run(advance)
        return self._importance


def _bytes_of(tensor: Tensor) -> list[NDArray[np.uint8]]:
    return [tensor.data]


def _close(records: Records, failure: type[BaseException] | None) -> None:
    """Damaged weights would only fail again."""
    if failure is None or issubclass(failure, NumericError):
        shutil.rmtree(records.folder / _TUNING, ignore_errors=True)
        records.clear()
    elif records.size():
        logging.getLogger("quantkit").info("The same command goes on from %s.", records.folder)
