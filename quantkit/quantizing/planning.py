"""Settles from the headers how each model is to be made, and refuses whatever can be foreseen to fail."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING

from quantkit.checks import AUTO
from quantkit.convert.target import output_at
from quantkit.files import check_not_in_use
from quantkit.format import GGUFFile
from quantkit.format.room import require_room
from quantkit.quantizer.importance_files import read_importance
from quantkit.quantizer.mix import read_mix
from quantkit.quantizer.provenance import tool
from quantkit.quantizer.quantization import ProgressBars, Quantization, Result
from quantkit.quantizing.goals import Goal, labelled, output_paths
from quantkit.quantizing.ledger import Ledger
from quantkit.quantizing.request import Request

if TYPE_CHECKING:  # a plain recipe does without the runtime
    from quantkit.quantizer.calibrated.layers import Trial
    from quantkit.quantizer.calibrated.measurement import Measurement
    from quantkit.quantizing.targets import Machine, Targets

_NO_BEARING = ("output", "type", "target_size", "target_bpw", "threads")
"""On a model's bytes, beyond what its label says."""


@dataclass(frozen=True)
class Task:
    goal: Goal
    quantization: Quantization
    """Once it is checked, a target has a guessed mix."""
    save_mix: Path | None
    ledger: Ledger
    inputs: tuple[Path, ...]
    written: Sequence[Path] = ()
    """By an earlier run of the command, which did not get to its end."""


class Planner:
    """Construction reads all that was named but the model."""

    def __init__(self, request: Request, progress_bar: ProgressBars) -> None:
        self._request, self._progress_bar, goals = request, progress_bar, request.goals
        imatrix, mix, save_mix = (
            None if name is None else Path(name).expanduser()
            for name in (request.imatrix, request.mix, request.save_mix)
        )
        types = read_mix(mix) if mix else None
        outputs = [
            output_at(path, request.shard_bytes)
            for path in output_paths(request.source, request.output, goals)
        ]
        self._importance = read_importance(imatrix) if imatrix else None
        texts = self.measurement.texts.files if request.asks_for_calibration else ()
        inputs = (*filter(None, (imatrix, mix)), *texts)
        options = [getattr(request, one.name) for one in fields(request) if one.name not in _NO_BEARING]
        self.tasks = [
            Task(
                goal,
                Quantization(replace(goal.selection, mix=types), output),
                saved,
                Ledger(output.path, (tool(), goal.label, options), inputs),
                inputs,
            )
            for goal, output, saved in zip(
                goals,
                outputs,
                labelled(save_mix, goals, ".json") if save_mix else [None] * len(goals),
                strict=True,
            )
        ]
        self._machine: Machine | None = None
        if request.fits_machine:
            from quantkit.quantizing import targets

            self._machine = targets.Machine(request)
        self.targets: Targets | None = None
        self._trial: Trial | None = None
        self._has_forecast = False

    @cached_property
    def measurement(self) -> "Measurement":
        from quantkit.quantizer.calibrated.measurement import Measurement
        from quantkit.quantizer.texts import Texts
        from quantkit.runtime.options.settings import Settings

        request = self._request
        settings = Settings(request.device, request.backend, request.tokens_in_chunk, request.threads)
        texts = Texts(request.texts or [AUTO])
        return Measurement(texts, settings, request.chunks, request.level, self._progress_bar)

    def check(self, header: GGUFFile, files: Sequence[Path] = ()) -> list[Task]:
        """`files` are the source's, once it has been opened."""
        self._trial = self.targets = None
        self._importance = self._importance and self._importance.completed(header)
        tasks = [self._settled(replace(task, inputs=(*files, *task.inputs)), header) for task in self.tasks]
        if not any(task.written or task.goal.is_target or task.quantization.calibrated for task in tasks):
            self._request.refuse_idle_options()
        pending = [(task, self._planned(task, header)) for task in tasks if not task.written]
        outputs = [file.path for _, planned in pending for file in planned.files]
        for task in tasks:
            if task.save_mix:
                check_not_in_use([task.save_mix], [*outputs, *header.shards, *task.inputs], "--save-mix")
                output_at(task.save_mix)
        calibrated = [(task, planned) for task, planned in pending if task.quantization.calibrated]
        scratch = max(starmap(self._scratch, calibrated), default=0)
        disk = scratch + sum(planned.size for _, planned in pending)
        if outputs and not self._request.dry_run:
            require_room(outputs[0].parent, disk)
        if calibrated and not self._has_forecast:
            self._announce(calibrated, disk)
        return tasks

    def _scratch(self, task: Task, planned: Result) -> int:
        assert self._trial
        return self.measurement.scratch_bytes(self._trial, planned, task.quantization.output.path)

    def _announce(self, calibrated: Sequence[tuple[Task, Result]], disk: int) -> None:
        from quantkit.quantizer.calibrated.forecast import forecast

        assert self._trial
        self._has_forecast, models = True, [planned.choices for _, planned in calibrated]
        chooses = any(self.targets.needs_costs(t.goal, t.quantization) for t, _ in calibrated if self.targets)
        logging.getLogger("quantkit").info(forecast(self.measurement, self._trial, models, chooses, disk))

    def _planned(self, task: Task, header: GGUFFile) -> Result:
        quantization = task.quantization
        return quantization.plan(header) if self._request.dry_run else quantization.check(header, task.inputs)

    def _settled(self, task: Task, header: GGUFFile) -> Task:
        """Each model is made as it would be alone, but one with no use for importance goes without."""
        request, goal = self._request, task.goal
        quantization = replace(task.quantization, importance=self._importance)
        if not request.dry_run and (written := task.ledger.written()):
            return replace(task, written=written)
        if not self._importance and (request.asks_for_calibration or _needs_importance(task, header)):
            self._trial = self._trial or self.measurement.outline(header)
            quantization = replace(quantization, calibrated=self.measurement.described(self._trial))
        is_asked = request.asks_for_calibration or self._importance
        if goal.is_target:
            targets = self._targets_of(header)
            quantization = targets.meet(goal, quantization)
            if not (
                is_asked or targets.needs_costs(goal, quantization) or _has_coarse_types(quantization, header)
            ):
                quantization = replace(quantization, calibrated=None)
        if len(self.tasks) > 1 or goal.fits_machine or not is_asked:
            choices = quantization.selection.choose(header, has_importance=True)
            if not any(choice.uses_importance for choice in choices):
                quantization = replace(quantization, importance=None, calibrated=None)
        return replace(task, quantization=quantization)

    def _targets_of(self, header: GGUFFile) -> "Targets":
        from quantkit.quantizing.targets import Targets

        if not self.targets:
            runs = self._importance or self._trial
            assert runs
            self.targets = Targets(header, runs, self._machine)
        return self.targets


def _needs_importance(task: Task, header: GGUFFile) -> bool:
    goal = task.goal
    return (
        goal.is_target
        or goal.selection.recipe.needs_importance
        or _has_coarse_types(task.quantization, header)
    )


def _has_coarse_types(quantization: Quantization, header: GGUFFile) -> bool:
    selection = quantization.selection
    is_stated = bool(selection.mix or selection.overrides)
    return is_stated and any(choice.needs_importance for choice in selection.choose(header))
