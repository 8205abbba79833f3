"""A model on its device, computing one sequence and reusing whatever prefix of it is cached."""

import logging
import os
import threading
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
from quantkit.runtime.plan import Plan
from quantkit.runtime.recording import Recording
from quantkit.runtime.settings import Settings
from quantkit.runtime.step import CPU_ROWS, GPU_ROWS, OneSequence, pages_for
from quantkit.runtime.weights import Weights

_LOG = logging.getLogger("quantkit")
_NO_ROWS, _LAST_ROW, _EVERY_ROW = slice(0), slice(-1, None), slice(None)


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
        self.recording = Recording(self.architecture, self.ops, range(self.architecture.layer_count))
        if unused := sorted(file.tensors.keys() - self.ops.used):
            raise UnsupportedError(
                f"{file.path} has {len(unused)} tensor(s), such as {unused[0]}, that quantkit's "
                f"{file.architecture} does not use, so its output would be wrong. Use a plain "
                f"{file.architecture} model, or the tool that made this one."
            )
        self._cached: list[int] = []
        self._growing: list[int] | None = None
        """If set, `_cached` is a prefix of it."""
        self._steps = OneSequence(pages_for(self.context))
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
        count = min(len(tokens) - 1, len(self._cached))
        if tokens[:count] == self._cached[:count]:
            return count
        return next(index for index in range(count) if tokens[index] != self._cached[index])

    def next_logits(self, tokens: list[int], *, growing: bool = False) -> Floats:
        """The logits that follow `tokens`. A `growing` list is only ever appended to, and compared once."""
        with self._lock:
            if tokens is self._growing:
                kept = min(len(tokens) - 1, len(self._cached))
            else:
                kept = self.reusable(tokens)
                self._forget(kept)
                self._growing = tokens if growing else None
            self.check(tokens, kept)
            del self._cached[kept:]
            while len(tokens) - len(self._cached) > self._plan.rows:
                self._advance(tokens, _NO_ROWS)
            logits: Floats = self._advance(tokens, _LAST_ROW)[0]
        return logits

    def all_logits(self, tokens: list[int]) -> Floats:
        self.check(tokens)
        logits = np.empty((len(tokens), self.architecture.vocabulary), np.float32)
        with self._lock:
            self._forget(0)
            for first in range(0, len(tokens), self._plan.rows):
                logits[first : first + self._plan.rows] = self._advance(tokens, _EVERY_ROW)
        return logits

    def _forget(self, kept: int) -> None:
        self._growing = None
        del self._cached[kept:]

    def _advance(self, tokens: list[int], wanted: slice) -> Floats:
        """Run the next step. `_cached` grows only after it has finished, so an interrupt is safe."""
        plan, first = self._plan, len(self._cached)
        part = tokens[first : first + plan.rows]
        logits = plan.run(self._steps.step(part, first, wanted))
        if not np.isfinite(logits).all():
            raise NumericError(
                f"{self.file.path} gave logits that are NaN or infinite. Its weights are probably "
                "damaged: scan them with `quantkit inspect --check`."
            )
        self._cached += part
        return logits
