"""How many bytes each device reads to decode one token, which bounds the speed."""

from collections.abc import Mapping

from quantkit import graph
from quantkit.graph.weights import Weights
from quantkit.runtime.cache.step import PAGE
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.placement.caches import page_bytes
from quantkit.runtime.placement.layout import Placement


def decode_seconds(
    layout: Placement, weights: Weights, bandwidths: Mapping[str, float], cached: int
) -> float:
    """For a token after `cached` others, were reading all that it took. The devices take turns."""
    return sum(
        node.traffic(weights.form, _cell_bytes(node, layout.capacity), cached) / bandwidths[device]
        for device, share in layout.shares.items()
        for node in share.nodes
    )


def _cell_bytes(node: graph.Node, capacity: Capacity) -> int:
    """Of one position, in the cache that the node reads."""
    cache = node.reads if isinstance(node, graph.Attention) else node.cache
    return page_bytes(cache, capacity) // PAGE if cache else 0
