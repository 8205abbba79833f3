"""Room on a GPU for some of a layer's experts, and for a wave of streamed weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from quantkit import graph
from quantkit.graph.weights import Weights
from quantkit.kernels.gpu.launch import ALIGNMENT, Buffer, blocks_for
from quantkit.kernels.gpu.matrix import Matrix, Shape
from quantkit.runtime.devices.gpu.conveyor import Load
from quantkit.runtime.devices.gpu.layout import GpuLayout, Stack

if TYPE_CHECKING:
    from quantkit.runtime.devices.gpu.host_weights import HostWeights

WAVE_BYTES = 32 << 20
"""Milliseconds on the bus, in which Python queues the launches, and still a small part of a layer."""
LEAST_SLOTS = 2  # one matrix would not be taken for experts
BAND_ROWS = 128
"""A dense matrix comes in multiples of so many rows."""


def expert_bytes(stacks: Sequence[Stack], weights: Weights) -> int:
    return sum(stack.shape(weights).tiled_bytes // stack.experts for stack in stacks)


def slots_bytes(stacks: Sequence[Stack], weights: Weights, count: int) -> int:
    return count * expert_bytes(stacks, weights) + len(stacks) * ALIGNMENT


def band_bytes(shape: Shape) -> int:
    return replace(shape, rows=min(BAND_ROWS, shape.rows)).tiled_bytes


def wave_bytes(layout: GpuLayout, weights: Weights, usual: int) -> int:
    """The usual, unless no node has so much, or one cannot be cut so small."""
    sizes = [0]
    for node, stacks in layout.offloaded.items():
        if isinstance(node, graph.Experts):
            least, whole = (slots_bytes(stacks, weights, n) for n in (LEAST_SLOTS, node.router.experts))
        else:
            least, whole = band_bytes(shape := stacks[0].shape(weights)), shape.tiled_bytes
        sizes.append(max(least, min(whole, usual)))
    return max(sizes)


class Slots:
    """As many as the memory holds."""

    def __init__(self, stacks: Sequence[Stack], weights: Weights, memory: Buffer) -> None:
        self.stacks, self.each_bytes = stacks, expert_bytes(stacks, weights)
        self.count = min(
            (memory.size - slots_bytes(stacks, weights, 0)) // self.each_bytes, stacks[0].experts
        )
        self.matrices, start = [], 0
        for stack in stacks:
            shape = replace(stack.shape(weights), experts=self.count)
            self.matrices.append(Matrix(shape, memory.part(start, shape.tiled_bytes)))
            start += blocks_for(shape.tiled_bytes, ALIGNMENT) * ALIGNMENT

    def loads(self, host: "HostWeights", runs: Sequence[tuple[Sequence[int], int]]) -> list[list[Load]]:
        """For each run of experts and its first slot, what puts them there."""
        found: list[list[Load]] = [[] for _ in runs]
        for stack, matrix in zip(self.stacks, self.matrices, strict=True):
            start, stride = 0, matrix.data.size // self.count
            for source in (host.matrix(name, stack.experts) for name in stack.names):
                for loads, (experts, slot) in zip(found, runs, strict=True):
                    loads.append(Load(source, experts, matrix.data.part(slot * stride + start), stride))
                start += source.shape.tiled_bytes
        return found
