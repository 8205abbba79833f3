"""Runs a segment's steps on a GPU: decoding as one CUDA graph, prompts launch by launch."""

from typing import TYPE_CHECKING

import numpy as np

from quantkit.kernels.cuda.gpu import Graph, Workspace
from quantkit.runtime import graph
from quantkit.runtime.buffers import Buffers
from quantkit.runtime.device import Floats, Taps
from quantkit.runtime.gpu_lowering import Lowering, Stack
from quantkit.runtime.gpu_step import BLOCK_ROWS, StepBuffer, StepShape
from quantkit.runtime.graph import Node
from quantkit.runtime.step import MAX_ROWS, Step

if TYPE_CHECKING:
    from quantkit.runtime.gpu_device import GpuDevice

_SHAPES_KEPT = 64


class GpuSegment:
    def __init__(self, device: "GpuDevice", nodes: list[Node], stacks: dict[Node, Stack], taps: Taps) -> None:
        self._device, self._gpu, self._nodes, self._stacks, self._taps = (
            device,
            device.gpu,
            nodes,
            stacks,
            taps,
        )
        ropes = {(node.rope, node.key_size): None for node in nodes if isinstance(node, graph.Attention)}
        self._step = StepBuffer(device.gpu, device.page_count, list(ropes))
        self._buffers, self._workspace = Buffers(), Workspace(device.gpu)
        self._lowerings: dict[StepShape, Lowering] = {}
        self._graphs: dict[StepShape, Graph] = {}
        # Memory for buffers and kernels is taken now, and not in the middle of a chat.
        for shape in (StepShape(MAX_ROWS, 1, MAX_ROWS // BLOCK_ROWS), StepShape(1, 1, 1)):
            self._gpu.load_all(self._lowered(shape).launches)

    def _lowered(self, shape: StepShape) -> Lowering:
        lowering = self._lowerings.pop(shape, None) or Lowering(
            self._device,
            self._nodes,
            self._stacks,
            self._taps,
            shape,
            self._step.parts(shape),
            self._buffers,
            self._workspace,
        )
        self._lowerings[shape] = lowering
        if len(self._lowerings) > _SHAPES_KEPT:
            oldest = next(iter(self._lowerings))
            del self._lowerings[oldest]
            self._graphs.pop(oldest, None)
        return lowering

    def run(self, step: Step, hidden: Floats | None) -> Floats:
        with self._gpu as gpu:
            shape = self._step.send(step)
            lowering = self._lowered(shape)
            if hidden is not None:
                gpu.upload(hidden.astype(np.float32, copy=False), lowering.floats[self._nodes[0]].buffer)
            if shape.is_decoding and not lowering.taps and lowering.launches:
                if shape not in self._graphs:
                    self._graphs[shape] = gpu.capture(lowering.launches)
                gpu.replay(self._graphs[shape])
            else:
                start = 0
                for stop, tap, node in lowering.taps:
                    gpu.run(lowering.launches[start:stop])
                    tap(self._fetch(lowering, node))
                    start = stop
                gpu.run(lowering.launches[start:])
            return self._fetch(lowering, self._nodes[-1])

    def _fetch(self, lowering: Lowering, node: Node) -> Floats:
        """Also waits for the GPU, so that a fault is raised by the step that caused it."""
        if not lowering.rows[node]:
            self._gpu.synchronize()
            return np.empty((0, node.width), np.float32)
        assert lowering.floats[node].stride == node.width
        return self._gpu.download(lowering.floats[node].buffer, (lowering.rows[node], node.width), np.float32)
