"""The steps that `quantize --calibration` adds. `file` is the source in a form that can run."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import NumericError
from quantkit.format import GGUFFile
from quantkit.format.room import require_room
from quantkit.quantizer.calibrated.compensation import Compensation
from quantkit.quantizer.calibrated.layers import Trial
from quantkit.quantizer.calibrated.openings import openings_of
from quantkit.quantizer.calibrated.resume import Records, key_of
from quantkit.quantizer.calibrated.sizing import SizeTarget, Sizing
from quantkit.quantizer.calibration import Calibration
from quantkit.quantizer.quantization import Finished, ProgressBars, Quantization
from quantkit.quantizer.source import Source
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.text.chunks import Corpus
from quantkit.text.tokenizer import Tokenizer

_USUAL_TOKENS = 1 << 16
"""Compensation holds hidden states for all of them, and gains little from more."""


class Measurement:
    def __init__(
        self,
        text: Path,
        target_size: int | None,
        target_bpw: float | None,
        chunks: int | None,
        no_compensation: bool,
        progress_bar: ProgressBars,
        **options: Any,
    ) -> None:
        self._corpus, self._limit, self._settings = Corpus(text), chunks, Settings(**options)
        self._compensates, self._progress_bar = not no_compensation, progress_bar
        self.target = (
            None if target_size is None and target_bpw is None else SizeTarget(target_size, target_bpw)
        )
        self._chunks: NDArray[np.int32] | None = None

    def _trial(self, file: GGUFFile) -> Trial:
        if self._chunks is None:
            size = Engine(file, self._settings).context
            self._chunks = self._corpus.chunks(Tokenizer(file), size, self._limit)
            if self._compensates and not self._limit:
                count = min(len(self._chunks), max(_USUAL_TOKENS // size, 1))
                self._chunks = self._chunks[np.arange(count) * len(self._chunks) // count]
        return Trial(file, self._settings, self._chunks)

    def prepare(self, quantization: Quantization, header: GGUFFile) -> Quantization:
        """Headers are enough to refuse a model that cannot run, too short a text or an impossible target."""
        trial = self._trial(header)
        quantization = replace(quantization, chunk_count=len(trial.chunks))
        return Sizing(self.target, quantization, header, trial).smallest if self.target else quantization

    def meet_target(self, quantization: Quantization, source: Source, file: GGUFFile) -> Quantization:
        assert self.target
        with file.reading(), self._progress_bar("Choosing types") as advance:
            sizing = Sizing(self.target, quantization, source.header, self._trial(file))
            return sizing.run(source, self._compensates, advance)

    def run(
        self, quantization: Quantization, source: Source, file: GGUFFile, cleanup: ExitStack
    ) -> tuple[Quantization, dict[str, Finished]]:
        """`cleanup` must stay open until the model has been written."""
        planned, output = quantization.check(source.header, source.files), quantization.output.path
        with file.reading():
            if not self._compensates:
                with self._progress_bar("Measuring") as advance:
                    importance = Calibration(file, self._settings, self._corpus, self._limit).run(advance)
                return replace(quantization, importance=importance), {}
            chunks, types = self._trial(file).chunks, [choice.ggml_type.name for choice in planned.choices]
            openings = openings_of(file, chunks)
            trial = Trial(file, self._settings, np.concatenate([openings, chunks]), len(openings))
            records = Records(output.with_name(f"{output.name}.resume"), key_of(source, trial, types))
            records.clear(keep_own=True)
            snapshots = 16 * trial.chunks.size * trial.engine.architecture.width  # the old and the new
            require_room(
                output.parent, 2 * sum(one.size for one in planned.files) + snapshots - records.size()
            )
            cleanup.push(lambda kind, *_: _close(records, kind))
            with self._progress_bar("Compensating") as advance:
                return quantization, Compensation(trial, source, planned.choices, records).run(advance)


def _close(records: Records, failure: type[BaseException] | None) -> None:
    """Damaged weights would only fail again."""
    if failure is None or issubclass(failure, NumericError):
        records.clear()
    elif records.size():
        logging.getLogger("quantkit").info("The same command goes on from %s.", records.folder)
