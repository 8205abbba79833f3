"""Runs a GPU's segments: decoding as one CUDA graph each, prompts launch by launch."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from quantkit.kernels.gpu.gpu import Workspace
from quantkit.kernels.gpu.launch import Kernel, Launch, blocks_for
from quantkit.kernels.gpu.paths import FastPath
from quantkit.runtime.cache.step import PAGE, Step
from quantkit.runtime.devices.buffers import Buffers
from quantkit.runtime.devices.device import Floats, Taps
from quantkit.runtime.devices.gpu.layout import GpuLayout
from quantkit.runtime.devices.gpu.lowering import Lowering
from quantkit.runtime.devices.gpu.memory import scratch_bytes
from quantkit.runtime.devices.gpu.step import BLOCK_ROWS, StepBuffer, StepShape, reach_of
from quantkit.runtime.devices.gpu.taps import fetch

if TYPE_CHECKING:
    from quantkit.runtime.devices.gpu.device import GpuDevice

_SHAPES_KEPT = 64


class GpuProgram:
    def __init__(self, device: "GpuDevice", layout: GpuLayout, taps: Taps) -> None:
        self._device, self._gpu, self._layout, self._taps = device, device.gpu, layout, taps
        has_state = any(node.state for node in layout.nodes)
        self._step = StepBuffer(device.gpu, device.capacity, layout.views.values(), has_state=has_state)
        self._buffers, self._workspace = Buffers(), Workspace(device.gpu)
        self._lowerings: OrderedDict[StepShape, Lowering] = OrderedDict()
        self._unsent: Step | None = None
        self._has_graphs = FastPath.GRAPHS not in device.gpu.avoided
        # Memory for buffers and kernels is taken now, and not in the middle of a chat.
        self._workspace.take(scratch_bytes(layout))
        rows, reach = device.capacity.rows, reach_of(device.capacity.page_count * PAGE)
        prompt = StepShape(rows, 1, blocks_for(rows, BLOCK_ROWS), min(rows, BLOCK_ROWS), reach)
        for shape in (prompt, StepShape(1, 1, 1, 1, reach)):
            self._lower(shape, self._gpu.load_all)
        # Without inputs or taps to wait for, the GPU can work on a new shape of prompt while it is lowered.
        self._runs_while_lowering = len(layout.segments) == 1 and not layout.segments[0].inputs and not taps

    def _lower(self, shape: StepShape, take: Callable[[Iterable[Launch]], None]) -> None:
        parts = self._step.parts(shape)
        lowering = Lowering(
            self._device, self._layout, self._taps, shape, parts, self._buffers, self._workspace
        )
        take(lowering.make())
        self._lowerings[shape] = self._lowering = lowering
        if len(self._lowerings) > _SHAPES_KEPT:
            self._lowerings.popitem(last=False)

    def kernels_of(self, step: Step) -> frozenset[Kernel]:
        """Those that it would run."""
        if (shape := self._step.send(step)) not in self._lowerings:
            self._lower(shape, self._gpu.load_all)
        return frozenset(launch.kernel for part in self._lowerings[shape].parts for launch in part.launches)

    def begin(self, step: Step) -> None:
        self._unsent = step

    def run(self, index: int, inputs: Sequence[Floats]) -> None:
        with self._gpu as gpu:
            if self._unsent is not None:
                shape, self._unsent = self._step.send(self._unsent), None
                if known := self._lowerings.get(shape):
                    self._lowering = known
                    self._lowerings.move_to_end(shape)
                elif self._runs_while_lowering and not shape.is_decoding:
                    self._lower(shape, gpu.run)
                    return
                else:
                    self._lower(shape, gpu.load_all)
            lowering, part = self._lowering, self._lowering.parts[index]
            for node, values in zip(self._layout.segments[index].inputs, inputs, strict=True):
                if lowering.rows[node]:
                    gpu.upload(values.astype(np.float32, copy=False), lowering.floats[node].buffer)
            if lowering.shape.is_decoding and self._has_graphs and not part.taps and part.launches:
                part.graph = part.graph or gpu.capture(part.launches)
                gpu.replay(part.graph)
                return
            start = 0
            for stop, tap in part.taps:
                gpu.run(part.launches[start:stop])
                tap()
                start = stop
            gpu.run(part.launches[start:])

    def fetch(self, index: int) -> list[Floats]:
        """Always waits for the GPU, so that a fault is raised by the step that caused it."""
        lowering = self._lowering
        return [
            fetch(self._gpu, lowering.floats.get(node), lowering.rows[node], node.width)
            for node in self._layout.segments[index].outputs
        ]
