"""How many bytes each device reads to decode one token, which bounds the speed."""

from collections.abc import Mapping

from quantkit import graph
from quantkit.graph.weights import Weights
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.placement.layout import Placement
from quantkit.runtime.placement.placer import cell_bytes


def decode_seconds(
    layout: Placement, weights: Weights, bandwidths: Mapping[str, float], cached: int
) -> float:
    """For a token after `cached` others, were reading all that it took. The devices take turns."""
    return sum(
        _bytes_read(node, weights, layout.capacity, cached) / bandwidths[device]
        for device, share in layout.shares.items()
        for node in share.nodes
    )


def _bytes_read(node: graph.Node, weights: Weights, capacity: Capacity, cached: int) -> float:
    size = sum(weights.form(name).nbytes for name in node.weights)
    match node:
        case graph.Embedding():
            return size / weights.form(node.weight).rows
        case graph.Experts():
            return size * node.router.used / node.router.experts
        case graph.Attention():
            return cell_bytes(node, capacity) * min(cached, node.window or cached)
    return size
