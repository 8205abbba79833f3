"""The GPU memory that segments take, from the headers alone. It assumes the card that needs the most."""

from collections.abc import Iterable, Sequence

from quantkit.graph.recording import Segment
from quantkit.graph.weights import Weights
from quantkit.kernels.gpu.launch import Buffer, blocks_for
from quantkit.runtime.devices.buffers import Buffers
from quantkit.runtime.devices.device import Capacity, Footprint
from quantkit.runtime.devices.gpu import slots
from quantkit.runtime.devices.gpu.layout import GpuLayout
from quantkit.runtime.devices.gpu.offload import cache_sizes
from quantkit.runtime.devices.gpu.offloaded import operation_of
from quantkit.runtime.devices.gpu.recurrent import state_sizes
from quantkit.runtime.devices.gpu.step import step_bytes
from quantkit.runtime.devices.gpu.storage import Storage

_FIXED_WORK_BYTES = 64 << 20  # kernels, graphs, the staging of uploads, and split sums
PAGE_BYTES = 2 << 20


def taken(sizes: Iterable[int]) -> int:
    """The driver gives large allocations whole pages."""
    return sum(
        size if size < PAGE_BYTES // 2 else blocks_for(size, PAGE_BYTES) * PAGE_BYTES for size in sizes
    )


def footprint(
    weights: Weights, segments: Sequence[Segment], capacity: Capacity, streaming: Sequence[Segment] = ()
) -> Footprint:
    """`streaming` is a second program, for prompts."""
    layouts = [GpuLayout(weights, each, capacity) for each in (segments, streaming) if each]
    layout, vectors = layouts[0], {names: width for each in layouts for names, width in each.vectors.items()}
    stacks = {stack for each in layouts for stacks in each.stacks.values() for stack in stacks}
    loaded = [
        *(stack.shape(weights).tiled_bytes for stack in stacks),
        *(4 * width for width in vectors.values()),
        *cache_sizes(layout, weights).values(),
    ]
    caches = [size for sizes in layout.caches.values() for size in sizes]
    states = state_sizes(layout.nodes, capacity.state_slots).values()
    sizes = [*loaded, *caches, *states]
    waves = [max(slots.wave_bytes(each, weights, slots.WAVE_BYTES) for each in layouts)] * 3
    work = taken(sizes) - sum(sizes) + work_bytes(*layouts) + taken(waves)
    return Footprint(sum(loaded), sum(caches), work, state_bytes=sum(states), pinned_bytes=2 * waves[0])


def scratch_bytes(layout: GpuLayout) -> int:
    """The workspace that the nodes share."""
    return max((operation_of(layout, node).workspace_bytes(layout, node) for node in layout.nodes), default=0)


def work_bytes(*layouts: GpuLayout) -> int:
    """For a full step with one row of logits, in which every product is tapped and so needs its floats."""
    sizes, buffers = [max(map(scratch_bytes, layouts))], Buffers()

    def allocate(size: int) -> Buffer:
        sizes.append(size)
        return Buffer(0, size)

    for layout in layouts:
        sizes.append(step_bytes(layout.capacity, layout.views.values()))
        tapped = {name for node in layout.stacks for name in node.weights}
        for _ in Storage(layout, layout.capacity.rows, 1, tapped, buffers, allocate).deal():
            pass
    return _FIXED_WORK_BYTES + taken(sizes)
