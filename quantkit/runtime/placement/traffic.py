"""How many bytes each device reads to decode one token, which bounds the speed."""

from collections.abc import Mapping

from quantkit.graph.weights import Weights
from quantkit.runtime.placement.layout import Placement
from quantkit.runtime.placement.placer import cell_bytes


def decode_seconds(
    layout: Placement, weights: Weights, bandwidths: Mapping[str, float], cached: int
) -> float:
    """For a token after `cached` others, were reading all that it took. The devices take turns."""
    return sum(
        node.traffic(weights.form, cell_bytes(node, layout.capacity), cached) / bandwidths[device]
        for device, share in layout.shares.items()
        for node in share.nodes
    )
