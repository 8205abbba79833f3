"""A model on its device, computing one sequence and reusing whatever prefix of it is cached."""

import logging
import os
import threading
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from quantkit.errors import ArgumentError, ContextFullError, DeviceMemoryError, NumericError, UnsupportedError
from quantkit.format import GGUFFile
from quantkit.kernels.backends import Choice, best_choice
from quantkit.models import architecture_of
from quantkit.models.config import Config
from quantkit.runtime.checks import MAX_THREADS
from quantkit.runtime.device import Device, Floats, Room
from quantkit.runtime.graph import Ops
from quantkit.runtime.plan import Plan, record
from quantkit.runtime.settings import Settings
from quantkit.runtime.step import CPU_ROWS, GPU_ROWS, PageTable, pages_for
from quantkit.runtime.weights import Weights

_LOG = logging.getLogger("quantkit")
_SEQUENCE = 0


class Engine:
    """Construction checks the whole model and loads nothing; `load` or the first use does."""

    def __init__(self, file: GGUFFile, settings: Settings) -> None:
        self.file = file
        self._settings = settings
        build = architecture_of(file)
        config = Config(file, settings)
        self.context = config.context
        self.ops = Ops(file)
        self.architecture = build(config, self.ops)
        record(self.architecture, self.ops, range(self.architecture.layer_count), embed=True, head=True)
        if unused := sorted(file.tensors.keys() - self.ops.used):
            raise UnsupportedError(
                f"{file.path} has {len(unused)} tensor(s), such as {unused[0]}, that quantkit's "
                f"{file.architecture} does not use, so its output would be wrong. Use a plain "
                f"{file.architecture} model, or the tool that made this one."
            )
        self._cached: list[int] = []
        self._lock = threading.Lock()

    def new_device(self, choice: Choice | None = None) -> Device:
        choice, room = choice or self._settings.choice or best_choice(), Room(pages_for(self.context))
        if choice.ordinal is not None:
            from quantkit.runtime.gpu_device import GpuDevice

            room = Room(room.page_count, CPU_ROWS if GpuDevice.load is Device.load else GPU_ROWS)
            return GpuDevice(Weights(self.file), room, choice.open_gpu())
        if choice.backend == "reference":
            from quantkit.runtime.reference_device import ReferenceDevice

            return ReferenceDevice(Weights(self.file), room)
        from quantkit.kernels.cpu.machine import usable_cores
        from quantkit.runtime.cpu_device import CpuDevice

        if (self._settings.threads or 0) > (processors := os.cpu_count() or MAX_THREADS):
            _LOG.warning("More threads than the machine's %d processors only slow it. Use fewer.", processors)
        return CpuDevice(Weights(self.file), room, int(self._settings.threads or usable_cores()))

    @cached_property
    def _plan(self) -> Plan:
        choice = self._settings.choice or best_choice()
        try:
            return self._plan_on(choice)
        except DeviceMemoryError as error:
            if self._settings.choice:
                raise
            _LOG.warning("Using the CPU. %s", str(error))
        return self._plan_on(Choice("cpu"))

    def _plan_on(self, choice: Choice) -> Plan:
        try:
            plan = Plan(
                self.architecture, self.ops, [(self.new_device(choice), range(self.architecture.layer_count))]
            )
        except MemoryError as error:
            raise ArgumentError(
                f"There is not enough memory for {self.file.path} with a context of {self.context:,} tokens. "
                "Use a smaller context (-c) or model."
            ) from error
        if choice.ordinal is not None and self._settings.threads:
            _LOG.warning("The whole model is on the GPU, so the thread count has no effect.")
        return plan

    def load(self) -> None:
        with self._lock:
            _ = self._plan

    def check(self, tokens: list[int], known: int = 0) -> None:
        """The first `known` ids have been checked before."""
        if len(tokens) > self.context:
            raise ContextFullError(
                f"The input has {len(tokens):,} tokens, but the context holds {self.context:,}. "
                "Shorten it, or use a larger context (-c)."
            )
        if strays := [token for token in tokens[known:] if not 0 <= token < self.architecture.vocabulary]:
            raise ArgumentError(
                f"Token {strays[0]} is not in the vocabulary of {self.file.path}. "
                f"Use ids from 0 to {self.architecture.vocabulary - 1:,}."
            )

    def clear(self) -> None:
        with self._lock:
            self._cached = []

    def reusable(self, tokens: list[int]) -> int:
        """How many leading tokens need no computing. The last always does, for its logits."""
        if tokens[:-1] == self._cached:
            return len(self._cached)
        pairs = enumerate(zip(tokens[:-1], self._cached, strict=False))
        return next(
            (index for index, (new, old) in pairs if new != old), min(len(tokens) - 1, len(self._cached))
        )

    def next_logits(self, tokens: list[int]) -> Floats:
        """The logits that follow `tokens`."""
        with self._lock:
            *_, last = self._compute(tokens, self.reusable(tokens), every_row=False)
        logits: Floats = last[0]
        return logits

    def all_logits(self, tokens: list[int]) -> Floats:
        self.check(tokens)
        logits = np.empty((len(tokens), self.architecture.vocabulary), np.float32)
        with self._lock:
            for index, part in enumerate(self._compute(tokens, 0, every_row=True)):
                logits[index * self._plan.rows : (index + 1) * self._plan.rows] = part
        return logits

    def _compute(self, tokens: list[int], kept: int, every_row: bool) -> Iterator[Floats]:
        """`_cached` is the only state, and grows after a step has finished, so an interrupt is safe."""
        self.check(tokens, kept)
        del self._cached[kept:]
        pages = PageTable(pages_for(self.context), {_SEQUENCE: kept})
        for first in range(kept, len(tokens), self._plan.rows):
            part = tokens[first : first + self._plan.rows]
            last_row = [len(part) - 1] if first + self._plan.rows >= len(tokens) else []
            logits = self._plan.run(
                pages.extend({_SEQUENCE: part}, range(len(part)) if every_row else last_row)
            )
            if not np.isfinite(logits).all():
                raise NumericError(
                    f"{self.file.path} gave logits that are NaN or infinite. Its weights are probably "
                    "damaged: scan them with `quantkit inspect --check`."
                )
            self._cached += part
            yield logits
