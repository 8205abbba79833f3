"""The GPU memory that segments take, from the headers alone. It assumes the card that needs the most."""

from collections.abc import Iterable, Sequence

from quantkit.graph.recording import Segment
from quantkit.graph.weights import Weights
from quantkit.kernels.gpu.launch import Buffer, blocks_for
from quantkit.runtime.devices.buffers import Buffers
from quantkit.runtime.devices.device import Capacity, Footprint
from quantkit.runtime.devices.gpu.layout import GpuLayout
from quantkit.runtime.devices.gpu.operations import OPERATIONS
from quantkit.runtime.devices.gpu.recurrent import state_sizes
from quantkit.runtime.devices.gpu.step import step_bytes
from quantkit.runtime.devices.gpu.storage import Storage

_FIXED_WORK_BYTES = 64 << 20  # kernels, graphs, the staging of uploads, and split sums
_PAGE_BYTES = 2 << 20


def taken(sizes: Iterable[int]) -> int:
    """The driver gives large allocations whole pages."""
    return sum(
        size if size < _PAGE_BYTES // 2 else blocks_for(size, _PAGE_BYTES) * _PAGE_BYTES for size in sizes
    )


def footprint(weights: Weights, segments: Sequence[Segment], capacity: Capacity) -> Footprint:
    layout = GpuLayout(weights, segments, capacity)
    stacks = {stack for stacks in layout.stacks.values() for stack in stacks}
    loaded = [
        *(stack.shape(weights).tiled_bytes for stack in stacks),
        *(4 * w for w in layout.vectors.values()),
    ]
    caches = [size for sizes in layout.caches.values() for size in sizes]
    states = state_sizes(layout.nodes, capacity.state_slots).values()
    sizes = [*loaded, *caches, *states]
    work = taken(sizes) - sum(sizes) + work_bytes(layout)
    return Footprint(sum(loaded), sum(caches), work, state_bytes=sum(states))


def scratch_bytes(layout: GpuLayout) -> int:
    """The workspace that the nodes share."""
    return max((OPERATIONS[type(node)].workspace_bytes(layout, node) for node in layout.nodes), default=0)


def work_bytes(layout: GpuLayout) -> int:
    """For a full step with one row of logits, in which every product is tapped and so needs its floats."""
    sizes = [scratch_bytes(layout), step_bytes(layout.capacity, layout.views.values())]

    def allocate(size: int) -> Buffer:
        sizes.append(size)
        return Buffer(0, size)

    tapped = {name for node in layout.stacks for name in node.weights}
    for _ in Storage(layout, layout.capacity.rows, 1, tapped, Buffers(), allocate).deal():
        pass
    return _FIXED_WORK_BYTES + taken(sizes)
