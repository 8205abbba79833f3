"""The order of checking, measuring and writing. Every model is checked before any is begun."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from quantkit.convert.target import output_at
from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile, open_gguf
from quantkit.format.report import readable_size
from quantkit.notices import each_notice_once, no_notices
from quantkit.quantizer.mix import MIXED, Mix
from quantkit.quantizer.quantization import Finished, ProgressBars, Quantization, Result
from quantkit.quantizer.recipes import RECIPES
from quantkit.quantizer.report import Quantized, found_written, reported
from quantkit.quantizer.selection import Selection, warn_of_losses
from quantkit.quantizer.source import Source
from quantkit.quantizing.planning import Planner, Task
from quantkit.quantizing.request import Request
from quantkit.runtime.options.adapters import parse_adapters
from quantkit.sources.origin import Origin
from quantkit.sources.resolve import resolve_model

_LOG = logging.getLogger("quantkit")


def _no_bar(label: str) -> AbstractContextManager[Callable[[int, int], None]]:
    return nullcontext(lambda done, total: None)


class Job:
    def __init__(self, request: Request, progress_bar: ProgressBars = _no_bar) -> None:
        self._request, self._progress_bar = request, progress_bar
        self._planner = Planner(request, progress_bar)
        self._origin = Origin(request.source)
        self._origin.merge(parse_adapters(request.lora))
        if self._origin.is_checkpoint and any(goal.label == "COPY" for goal in request.goals):
            raise ArgumentError(
                f"COPY keeps a GGUF file's types, and {os.fspath(request.source)} is a checkpoint. "
                "Use BF16 or F16."
            )
        self._file: GGUFFile | None = None
        self._cleanup = ExitStack()

    def run(self, show: Callable[[Quantized], object] = id) -> list[Quantized]:
        """`show` is given each model as soon as it is done."""
        planner, models, source = self._planner, [], None
        with each_notice_once(), self._cleanup:
            if self._request.dry_run and not any(goal.is_target for goal in self._request.goals):
                with self._progress_bar("Reading headers") as advance:
                    header = self._origin.header(advance)
            else:  # headers cannot tell a target's types
                with self._progress_bar("Preparing") as advance:
                    source = self._origin.open(advance, planner.check)
                header = self._cleanup.enter_context(source.header)
                for task in planner.tasks:
                    task.ledger.add_source(source)
            tasks = planner.check(header, source.files if source else ())
            for number, task in enumerate(tasks, 1):
                if len(tasks) > 1:
                    _LOG.info("Model %d of %d: %s", number, len(tasks), task.quantization.output.path)
                if task.written:
                    model = found_written(task.written)
                elif source and not self._request.dry_run:
                    model = self._finish(task, self._write(task, source, is_first=number == 1))
                else:
                    model = self._finish(task, self._rehearse(task, header, source))
                models.append(model)
                show(model)
        if not self._request.dry_run:
            for task in tasks:
                task.ledger.close()
        return models

    def _rehearse(self, task: Task, header: GGUFFile, source: Source | None) -> Result:
        result = (self._with_types(task, source) if source else task.quantization).plan(header)
        warn_of_losses(result.choices)
        return result

    def _write(self, task: Task, source: Source, is_first: bool) -> Result:
        quantization = self._with_types(task, source)
        finished: dict[str, Finished] = {}
        with ExitStack() as cleanup:
            if quantization.calibrated:
                measurement, file = self._planner.measurement, self._runnable(source)
                quantization, finished = measurement.run(quantization, source, file, cleanup)
            with self._progress_bar("Quantizing") as advance:
                result = quantization.run(source, self._request.threads, advance, finished)
        if is_first:  # one serves them all
            path, recipe = quantization.output.path, quantization.selection.recipe
            if len(self._request.goals) > 1:
                path, recipe = path.with_stem(path.stem.removesuffix(f"-{task.goal.label}")), MIXED
            with self._progress_bar("Writing the projector") as advance:
                self._origin.write_projector(path, recipe, advance)
        return result

    def _finish(self, task: Task, result: Result) -> Quantized:
        if task.save_mix:
            Mix({c.tensor.name: c.ggml_type for c in result.choices if c.is_matrix}).write(task.save_mix)
        if not self._request.dry_run and task.goal is not self._request.goals[-1]:
            task.ledger.note_written([file.path for file in result.files])
        return reported(result, self._request.dry_run, is_mix=task.goal.selection.recipe is MIXED)

    def _with_types(self, task: Task, source: Source) -> Quantization:
        """In place of those that were guessed for a target."""
        from quantkit.kernels.cpu.parallel.machine import usable_cores

        quantization, targets = task.quantization, self._planner.targets
        if not (targets and targets.needs_costs(task.goal, quantization)):
            return quantization
        if targets.costs is None and quantization.importance:
            threads = self._request.threads or usable_cores()
            with source.header.reading(), self._progress_bar("Choosing types") as advance:
                targets.costs = targets.sizing.estimate(source, quantization.importance, threads, advance)
        elif targets.costs is None:
            measurement, file = self._planner.measurement, self._runnable(source)
            with file.reading():
                trial = measurement.trial(file)
                with self._progress_bar("Choosing types") as advance:
                    targets.costs = targets.sizing.measure(source, trial, measurement.compensates, advance)
        if not task.goal.fits_machine:
            return targets.meet(task.goal, quantization)
        size = targets.fitting_size(quantization, task.ledger.size())
        _LOG.info("The largest size that fits is %s bytes (%s).", f"{size:,}", readable_size(size))
        if not self._request.dry_run:
            task.ledger.note_size(size)
        return targets.of_size(size, quantization)

    def _runnable(self, source: Source) -> GGUFFile:
        """A checkpoint runs as its cached Q8_0 conversion. A file's name may by now be another model's."""
        if self._file:
            return self._file
        if self._origin.adapters:  # no file holds those weights
            beside = self._planner.tasks[0].quantization.output.path.parent
            path = Path(
                self._cleanup.enter_context(TemporaryDirectory(".partial", ".", beside)), "merged.gguf"
            )
            with self._progress_bar("Merging") as advance, no_notices():
                Quantization(Selection(RECIPES["Q8_0"]), output_at(path)).run(source, progress=advance)
        elif self._origin.is_checkpoint:
            with self._progress_bar("Preparing") as advance:
                path = resolve_model(self._origin.spec, advance)
        else:
            return source.header
        self._file = self._cleanup.enter_context(open_gguf(path))
        return self._file
