"""From any form of MODEL to a quantized file: the order of checking, measuring and writing."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from quantkit.convert.target import output_at
from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile, open_gguf
from quantkit.notices import no_notices
from quantkit.quantizer.mix import Mix
from quantkit.quantizer.quantization import ProgressBars, Quantization, Result
from quantkit.quantizer.recipes import RECIPES
from quantkit.quantizer.selection import Selection, warn_of_losses
from quantkit.quantizer.source import Source
from quantkit.sources.origin import Origin
from quantkit.sources.resolve import resolve_model

if TYPE_CHECKING:
    from quantkit.quantizer.calibrated.measurement import Measurement


@dataclass(frozen=True)
class Job:
    quantization: Quantization
    origin: Origin
    measurement: "Measurement | None"
    save_mix: Path | None
    progress_bar: ProgressBars

    def rehearse(self) -> Result:
        """Writes no model."""
        if self.measurement and self.measurement.target:  # headers cannot tell its types
            with self.progress_bar("Preparing") as advance:
                source = self.origin.open(advance, lambda header: self._prepared(header).plan(header))
            with source.header as header, ExitStack() as cleanup:
                quantization = self._prepared(header, source.files)
                quantization = self.measurement.meet_target(
                    quantization, source, self._runnable(source, cleanup)
                )
        else:
            with self.progress_bar("Reading headers") as advance:
                header = self.origin.header(advance)
            quantization = self._prepared(header)
        result = quantization.plan(header)
        warn_of_losses(result.choices)
        if lack := quantization.lack_of_importance(result.choices):
            logging.getLogger("quantkit").warning(lack)
        return self._with_mix_saved(result)

    def quantize(self, threads: int | None) -> Result:
        with self.progress_bar("Preparing") as advance:
            source = self.origin.open(advance, lambda header: self._prepared(header).check(header))
        with source.header, ExitStack() as cleanup:
            quantization, finished = self._prepared(source.header, source.files), None
            if self.measurement:
                quantization.check(source.header, source.files)
                file = self._runnable(source, cleanup)
                if self.measurement.target:
                    quantization = self.measurement.meet_target(quantization, source, file)
                quantization, finished = self.measurement.run(quantization, source, file, cleanup)
            with self.progress_bar("Quantizing") as advance:
                result = quantization.run(source, threads, advance, finished)
        with self.progress_bar("Writing the projector") as advance:
            self.origin.write_projector(quantization.output.path, quantization.selection.recipe, advance)
        return self._with_mix_saved(result)

    def _prepared(self, header: GGUFFile, inputs: Sequence[Path] = ()) -> Quantization:
        """For a target, the smallest mix stands in for the one that is yet to be chosen."""
        quantization = (
            self.measurement.prepare(self.quantization, header) if self.measurement else self.quantization
        )
        if self.save_mix:
            outputs = [file.path for file in quantization.lay_out(header).files]
            _check_mix_path(self.save_mix, [*outputs, *header.shards, *inputs, *quantization.other_inputs])
        return quantization

    def _runnable(self, source: Source, cleanup: ExitStack) -> GGUFFile:
        """A checkpoint runs as its cached Q8_0 conversion. A file's name may by now be another model's."""
        if self.origin.adapters:  # no file holds those weights
            beside = self.quantization.output.path.parent
            path = Path(cleanup.enter_context(TemporaryDirectory(".partial", ".", beside)), "merged.gguf")
            with self.progress_bar("Merging") as advance, no_notices():
                Quantization(Selection(RECIPES["Q8_0"]), output_at(path)).run(source, progress=advance)
            return cleanup.enter_context(open_gguf(path))
        if not self.origin.is_checkpoint:
            return source.header
        with self.progress_bar("Preparing") as advance:
            return cleanup.enter_context(open_gguf(resolve_model(self.origin.spec, advance)))

    def _with_mix_saved(self, result: Result) -> Result:
        if self.save_mix:
            Mix({c.tensor.name: c.ggml_type for c in result.choices if c.is_matrix}).write(self.save_mix)
        return result


def _check_mix_path(path: Path, others: Sequence[Path]) -> None:
    if any(os.path.realpath(path) == os.path.realpath(other) for other in others):
        raise ArgumentError(f"{path} is an input or the output too. Give another name for --save-mix.")
    output_at(path)
