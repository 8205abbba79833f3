"""How many bytes each device reads to decode one token, or is sent for a prompt, which bounds the speed."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from quantkit import graph
from quantkit.graph.derived import source_of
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
    skew: float = 1.0,
) -> float:
    """For a token after `cached` others, were reading all that it took. The devices take turns, but for a
    layer's cached experts and the rest. A cached expert is chosen `skew` times as often as another.
    """

    def form(name: str) -> Form:
        return stored_form(weights.form(name), name in recoded)

    def seconds(node: graph.Node, device: str) -> float:
        alone = node.traffic(form, _cell_bytes(node, layout.capacity), cached) / bandwidths[device]
        if not (isinstance(node, graph.Experts) and (slots := layout.cached.get(node.down))):
            return alone
        hits = skew * slots / (skew * slots + node.router.experts - slots)
        on_gpu = node.traffic(weights.form, 0, 0) / bandwidths[layout.home_of[layout.stages[node]]]
        return max((1 - hits) * alone, hits * on_gpu)

    return sum(seconds(node, device) for device, share in layout.shares.items() for node in share.nodes)


def streamed_bytes(layout: Placement, weights: Weights, rows: int | None = None) -> dict[str, float]:
    """What each GPU gets in a step of so many rows, if all experts are as likely; or else at most."""
    found: defaultdict[str, float] = defaultdict(float)
    for node in layout.offloaded:
        size: float = sum(weights.form(name).nbytes for name in node.matrices)
        if isinstance(node, graph.Experts):
            size *= 1 - layout.cached.get(node.down, 0) / node.router.experts
            size *= 1 - (1 - node.router.used / node.router.experts) ** rows if rows else 1
        if device := layout.streamed.get(source_of(node.weights[0])):
            found[device] += size
    return dict(found)


def _cell_bytes(node: graph.Node, capacity: Capacity) -> int:
    """Of one position, in the cache that the node reads."""
    cache = node.reads if isinstance(node, graph.Attention) else node.cache
    return page_bytes(cache, capacity) // PAGE if cache else 0
