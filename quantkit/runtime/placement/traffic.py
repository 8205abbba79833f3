"""How many bytes each device reads to decode one token, which bounds the speed."""

from collections.abc import Collection, Mapping

from quantkit import graph
from quantkit.graph.weights import Form, Weights
from quantkit.runtime.cache.step import PAGE
from quantkit.runtime.devices.cpu.memory import stored_form
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.placement.caches import page_bytes
from quantkit.runtime.placement.layout import Placement


def decode_seconds(
    layout: Placement,
    weights: Weights,
    bandwidths: Mapping[str, float],
    cached: int,
    recoded: Collection[str],
) -> float:
    """For a token after `cached` others, were reading all that it took. The devices take turns."""

    def form(name: str) -> Form:
        return stored_form(weights.form(name), name in recoded)

    return sum(
        node.traffic(form, _cell_bytes(node, layout.capacity), cached) / bandwidths[device]
        for device, share in layout.shares.items()
        for node in share.nodes
    )


def _cell_bytes(node: graph.Node, capacity: Capacity) -> int:
    """Of one position, in the cache that the node reads."""
    cache = node.reads if isinstance(node, graph.Attention) else node.cache
    return page_bytes(cache, capacity) // PAGE if cache else 0
