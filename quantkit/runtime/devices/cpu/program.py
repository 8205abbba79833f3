"""Replays the stages of a CPU device's segments, natively but for the taps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantkit.graph.recording import Segment
from quantkit.runtime.cache.step import Step
from quantkit.runtime.devices.cpu.lowering import Lowering
from quantkit.runtime.devices.device import Floats, Taps

if TYPE_CHECKING:
    from quantkit.runtime.devices.cpu.device import CpuDevice

_FEW_ROWS = 16  # up to here a step counts as decoding: memory sets its speed, as with drafts or a few clients
# Python sees Ctrl-C only between native calls, so a step of more rows is replayed a few stages at a time.
_STAGES_PER_SLICE = 16


class CpuProgram:
    def __init__(self, device: "CpuDevice", segments: Sequence[Segment], taps: Taps) -> None:
        self._segments = segments
        self._lowering = Lowering(device, segments, taps)
        self._passages = [self._lowering.add(segment) for segment in segments]
        self._stride, self._threads = _STAGES_PER_SLICE, device.threads

    def begin(self, step: Step) -> None:
        self._lowering.step.fill(step)
        few, device = len(step.tokens) <= _FEW_ROWS, self._lowering.device
        self._stride = len(self._lowering.stages) + 1 if few else _STAGES_PER_SLICE
        self._threads = device.threads if few else device.batch_threads

    def run(self, index: int, inputs: Sequence[Floats]) -> None:
        for node, rows in zip(self._segments[index].inputs, inputs, strict=True):
            self._lowering.rows_of(node)[:] = rows
        start, end, pauses = self._passages[index]
        for stop, show in pauses:
            self._replay(start, stop)
            show()
            start = stop
        self._replay(start, end)

    def fetch(self, index: int) -> list[Floats]:
        return [self._lowering.rows_of(node).copy() for node in self._segments[index].outputs]

    def _replay(self, start: int, stop: int) -> None:
        for first in range(start, stop, self._stride):
            self._lowering.stages.run(first, min(first + self._stride, stop), self._threads)
