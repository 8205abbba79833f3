"""Runs a GPU's segments: short steps as one CUDA graph each, long ones launch by launch."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from quantkit.kernels.cuda.attention import BLOCK_ROWS
from quantkit.kernels.cuda.shortlist import Shortlister
from quantkit.kernels.gpu.launch import Kernel, Launch, blocks_for
from quantkit.kernels.gpu.paths import FastPath
from quantkit.runtime.cache.step import PAGE, Step
from quantkit.runtime.devices.device import Floats, Taps
from quantkit.runtime.devices.gpu.layout import GpuLayout
from quantkit.runtime.devices.gpu.logits import GpuLogits
from quantkit.runtime.devices.gpu.lowering import Lowering
from quantkit.runtime.devices.gpu.memory import scratch_bytes
from quantkit.runtime.devices.gpu.shapes import StepShape, reach_of
from quantkit.runtime.devices.gpu.step import StepBuffer
from quantkit.runtime.devices.gpu.taps import fetch

if TYPE_CHECKING:
    from quantkit.runtime.devices.gpu.device import GpuDevice

_SHAPES_KEPT = {True: 128, False: 32}
"""By whether they suit a graph, so that prompts turn none out."""


class GpuProgram:
    def __init__(self, device: "GpuDevice", layout: GpuLayout, taps: Taps) -> None:
        self._device, self._gpu, self._layout, self._taps = device, device.gpu, layout, taps
        has_state = any(node.state for node in layout.nodes)
        self._has_graphs, views = FastPath.GRAPHS not in device.gpu.avoided, layout.views.values()
        pads = self._has_graphs and not (taps or layout.streamed)
        self._step = StepBuffer(device.gpu, device.capacity, views, has_state=has_state, pads=pads)
        self._buffers, self._workspace = device.work_memory()
        self._lowerings = {kind: OrderedDict[StepShape, Lowering]() for kind in _SHAPES_KEPT}
        self._is_sent = False
        self._left: GpuLogits | None = None
        # Memory for buffers and kernels is taken now, and not in the middle of a chat.
        self._workspace.take(scratch_bytes(layout))
        rows, reach = device.capacity.rows, reach_of(device.capacity.page_count * PAGE)
        prompt = StepShape(rows, 1, blocks_for(rows, BLOCK_ROWS), min(rows, BLOCK_ROWS), reach)
        for shape in (prompt, StepShape(1, 1, 1, 1, reach)):
            self._lower(shape, self._gpu.load_all)
        # Without inputs or taps to wait for, the GPU can work on a new shape of prompt while it is lowered.
        self._runs_while_lowering = len(layout.segments) == 1 and not (
            layout.segments[0].inputs or taps or layout.offloaded
        )

    def _lower(self, shape: StepShape, take: Callable[[Iterable[Launch]], None]) -> None:
        parts = self._step.parts(shape)
        lowering = Lowering(
            self._device, self._layout, self._taps, shape, parts, self._buffers, self._workspace
        )
        take(lowering.make())
        kept = self._lowerings[shape.suits_graph]
        kept[shape] = self._lowering = lowering
        if len(kept) > _SHAPES_KEPT[shape.suits_graph]:
            kept.popitem(last=False)

    def kernels_of(self, step: Step) -> frozenset[Kernel]:
        """Those that it would run."""
        shape = self._step.send(step)
        if shape not in (kept := self._lowerings[shape.suits_graph]):
            self._lower(shape, self._gpu.load_all)
        return frozenset(launch.kernel for part in kept[shape].parts for launch in part.launches)

    def begin(self, step: Step) -> None:
        left, self._left = self._left, None
        if step.handover and step.handover.earlier:
            assert step.handover.earlier is left, "a step is fed by the one before it"
        if left:
            left.is_overwritten = True
        self._current, self._is_sent = step, False

    def run(self, index: int, inputs: Sequence[Floats]) -> None:
        with self._gpu as gpu:
            if not self._is_sent:
                shape, self._is_sent = self._step.send(self._current), True
                if known := self._lowerings[shape.suits_graph].get(shape):
                    self._lowering = known
                    self._lowerings[shape.suits_graph].move_to_end(shape)
                elif self._runs_while_lowering and not shape.suits_graph:
                    self._lower(shape, gpu.run)
                    return
                else:
                    self._lower(shape, gpu.load_all)
            lowering, part = self._lowering, self._lowering.parts[index]
            for node, values in zip(self._layout.segments[index].inputs, inputs, strict=True):
                if lowering.rows[node]:
                    gpu.upload(values.astype(np.float32, copy=False), lowering.floats[node].buffer)
            if lowering.shape.suits_graph and self._has_graphs and not part.taps and part.launches:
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
        """Waits for the GPU, so that a fault is raised by the step that caused it, unless it hands over."""
        step, segment, outputs = self._current, self._layout.segments[index], []
        rows, kept = len(step.tokens), len(step.logit_rows)
        handover = step.handover if kept and FastPath.SAMPLING not in self._gpu.avoided else None
        for node in segment.outputs:
            floats = self._lowering.floats.get(node)
            if handover and floats and node is segment.logits:
                is_whole = self._runs_while_lowering and len(segment.outputs) == 1
                handover.logits = self._left = GpuLogits(
                    self._gpu, self._shortlister, floats, kept, node.width, may_feed=is_whole and kept == rows
                )
                outputs.append(np.empty((0, node.width), np.float32))
            else:
                outputs.append(fetch(self._gpu, floats, kept if node in segment.kept else rows, node.width))
        return outputs

    @cached_property
    def _shortlister(self) -> Shortlister:
        return Shortlister(self._gpu, self._step.buffer, self._device.capacity.rows)
