"""A layout in words."""

from collections.abc import Iterable
from itertools import groupby

from quantkit import graph
from quantkit.graph.recording import Recording
from quantkit.runtime.devices.device import Footprint
from quantkit.runtime.placement.layout import Placement


def size_text(size: float) -> str:
    if size >= 10 << 30:
        return f"{size / 2**30:,.1f} GiB"
    return f"{size / 2**20:.1f} MiB" if 0 < size < 10 << 20 else f"{size / 2**20:,.0f} MiB"


def needs_text(footprint: Footprint) -> str:
    sizes = footprint.weight_bytes, footprint.kv_cache_bytes, footprint.work_bytes
    state = f", state and snapshots {size_text(footprint.state_bytes)}" if footprint.state_bytes else ""
    return "weights {}, KV cache {}{state}, work {}".format(*map(size_text, sizes), state=state)


def layers_on(layout: Placement, device: str) -> list[int]:
    return [layer for layer, home in zip(layout.layers, layout.homes, strict=False) if home == device]


def expert_layers_on(layout: Placement, recording: Recording, device: str) -> list[int]:
    return [recording.stages[n] for n in layout.shares[device].nodes if isinstance(n, graph.Experts)]


def contents_text(layout: Placement, recording: Recording, device: str) -> str:
    layers, experts = layers_on(layout, device), expert_layers_on(layout, recording, device)
    routed = [stage for node, stage in recording.stages.items() if isinstance(node, graph.Experts)]
    parts = [layers_text(layers)] if layers else []
    own = [layer for layer in routed if layer in layers]
    if experts != own:
        is_partial = not set(own) <= set(experts)
        if experts:
            parts.append(f"routed experts of {layers_text(experts)}{' only' * is_partial}")
        else:
            parts[0] += " without routed experts"
    if cached := layout.cached_on(device):
        held, count = sum(layout.cached[n.down] for n in cached), sum(n.router.experts for n in cached)
        parts.append(f"a cache for {held:,} of the CPU's {count:,} experts")
    homes = layout.home_of
    guests = [
        node
        for node in layout.shares[device].nodes
        if node in recording.tensors and not isinstance(node, graph.Experts)
        if homes[recording.stages[node]] != device
    ]
    has_head = recording.has_head and layout.homes[-1] == device
    if has_head and layout.elsewhere.get(_head_tensor(recording), device) == device:
        parts.append("the head")
    if guests:
        others = f" and {len(guests) - 1:,} more" if len(guests) > 1 else ""
        parts.append(f"{recording.tensors[guests[0]]}{others}")
    return ", ".join(parts) or ("the head's norm" if layout.shares[device].segments else "nothing")


def _head_tensor(recording: Recording) -> str:
    return next(reversed(recording.tensors.values()))


def layers_text(layers: Iterable[int]) -> str:
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda p: p[1] - p[0])]
    spans = " ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layer{'s' * (not spans.isdigit())} {spans}"
