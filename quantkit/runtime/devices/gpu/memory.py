"""The GPU memory that segments take, from the headers alone. It assumes the card that needs the most."""

from collections import Counter
from collections.abc import Iterable, Sequence

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.recording import Segment
from quantkit.graph.weights import Weights
from quantkit.kernels.cuda.records import record_bytes
from quantkit.kernels.gpu.launch import blocks_for
from quantkit.runtime.devices.device import Capacity, Footprint
from quantkit.runtime.devices.gpu.layout import GpuLayout
from quantkit.runtime.devices.gpu.step import step_bytes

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
    caches = [size for heads in layout.heads.values() for size in heads.cache_bytes(capacity.page_count)]
    padding = taken([*loaded, *caches]) - sum(loaded) - sum(caches)
    return Footprint(sum(loaded), sum(caches), padding + work_bytes(layout))


def expert_sizes(layout: GpuLayout, node: graph.Experts, rows: int) -> list[int]:
    """The buffers that it borrows: ids, weights, the gated values, then the result of each stack."""
    inner = [node.inner_width * len(stack.names) for stack in layout.stacks[node][:-1]]
    return [4 * rows * node.router.used * width for width in (1, 1, node.inner_width, *inner, node.width)]


def scratch_bytes(layout: GpuLayout) -> int:
    """The workspace that attention takes, or a matmul whose input comes as floats."""
    rows = layout.capacity.rows
    inputs = {(rows, n.x.width) for n in layout.nodes if isinstance(n, graph.Matmul | graph.Experts)}
    inputs |= {(rows * n.heads, n.columns) for n in layout.nodes if isinstance(n, graph.HeadMatmul)}
    inputs |= {(rows * n.router.used, n.inner_width) for n in layout.nodes if isinstance(n, graph.Experts)}
    sizes = [record_bytes("f32", *size) for size in inputs]
    return max([0, *sizes, *(heads.scratch_bytes(rows) for heads in set(layout.heads.values()))])


def work_bytes(layout: GpuLayout) -> int:
    sizes = [*_buffers(layout).elements(), scratch_bytes(layout), step_bytes(layout.capacity)]
    return _FIXED_WORK_BYTES + taken(sizes)


def _buffers(layout: GpuLayout) -> Counter[int]:
    """For each size, the most buffers in use at once, in a step with one row of logits."""
    live: Counter[int] = Counter()
    most: Counter[int] = Counter()
    loans: dict[Node, list[int]] = {}
    waiting: dict[Node, int] = {}

    def lend(sizes: list[int]) -> None:
        for size in sizes:
            live[size] += 1
            most[size] = max(most[size], live[size])

    def owner(node: Node) -> Node:
        return layout.fused_projections[node][0] if node in layout.fused_projections else node

    def is_passed_on(node: Node) -> bool:
        return isinstance(node, graph.Columns | graph.Vector) or node in layout.head_norms

    for _, node, finished in layout.lifetimes(is_passed_on):
        if not is_passed_on(node) and owner(node) is node:
            rows, family = layout.buffer_rows(node, 1), layout.fused_projections.get(node, [node])
            loans[node], waiting[node] = [4 * rows * sum(member.width for member in family)], len(family)
            if any(isinstance(user, graph.Matmul) and user.x is node for user in layout.users[node]):
                loans[node].append(record_bytes("f32", rows, node.width))
            lend(loans[node])
            if isinstance(node, graph.Experts) and node in layout.stacks:
                lend(borrowed := expert_sizes(layout, node, rows))
                live.subtract(borrowed)
        for source in map(owner, finished):
            waiting[source] -= 1
            if not waiting[source]:
                live.subtract(loans[source])
    return most
