"""Keys and values for the trials of a q4_0 cache.

A random value may lie so near a tie that a sound card rounds it the other way than the CPU, and one step of
4 bits is far beyond a trial's limit. So they are drawn from those that the cache holds exactly.
"""

import numpy as np

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.weights import Weights
from quantkit.reference.decode import decode
from quantkit.reference.kv_cache import nearest_q4_0
from quantkit.reference.operations import hadamard
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import Step
from quantkit.runtime.devices.device import Capacity, Floats


def off_ties(
    node: graph.Attention, inputs: dict[Node, Floats], step: Step, weights: Weights, capacity: Capacity
) -> dict[Node, Floats]:
    """What replaces some of `inputs`. On their way to the node they may be scaled, and normed by heads."""
    moved = {}
    for part, own in zip((node.k, node.v), capacity.formats(node), strict=True):
        if part is None or own.bits != 4:
            continue
        (source,) = (each for each in graph.in_order(part) if each in inputs)
        heads = inputs[source].reshape(len(step.tokens), node.kv_heads, -1)
        heads = hadamard(decode(nearest_q4_0(heads), type_named("Q4_0")), own.block)
        if part is node.k:
            first, second = node.rope.pairs(node.key_size)
            turns = node.rope.cos_sin(step.rope_positions)[:, None]
            pairs = (heads[..., first] + 1j * heads[..., second]) / turns
            heads[..., first], heads[..., second] = pairs.real, pairs.imag
        if isinstance(part, graph.RmsNorm):
            heads /= weights.read(part.gain.weight).decoded().ravel()
        moved[source] = np.reshape(heads, inputs[source].shape)
    return moved
