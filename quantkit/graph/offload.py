"""Parts a layer's experts between a GPU, which caches some of them, and the CPU, which has them all.

The GPU alone routes: two devices could round a near tie differently, and count an expert twice or never.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from quantkit.graph.experts import Experts
from quantkit.graph.nodes import Elementwise, Node, in_order
from quantkit.reference.formulas import SUM
from quantkit.reference.router import Router


@dataclass(frozen=True, eq=False, repr=False)
class ChosenExperts(Node):
    """A row's experts, as the bits of int32, and then their weights. A cached one has `router.experts` added.

    `Experts` that have it as their `logits` compute only those that are not.
    """

    logits: Node
    bias: Node | None
    router: Router
    down: str
    """Names the experts."""
    slots: int
    """How many of them are cached."""

    @property
    def weights(self) -> tuple[str, ...]:
        return ()


def with_cached_experts(output: Node, slots: Mapping[str, int]) -> tuple[Node, frozenset[Node]]:
    """The new output, and the `Experts` that compute only those in the cache. `slots` is by their `down`.

    The choice comes as early as it can, so that a shared expert too may run while the CPU does.
    """
    new: dict[Node, Node] = {}
    cached = set()
    for node in in_order(output):
        made = node.reading(new)
        if isinstance(made, Experts) and made.down in slots:
            early = max(each.serial for each in (made.x, made.logits, made.bias) if each) + 2
            routing = made.logits, made.bias, made.router
            choices = ChosenExperts(2 * made.router.used, *routing, made.down, slots[made.down], serial=early)
            cached.add(here := replace(made, serial=made.serial - 2))
            rest = replace(made, logits=choices, bias=None, addend=None, serial=made.serial - 1)
            made = Elementwise(made.width, (here, rest), SUM, serial=made.serial)
        if made is not node:
            new[node] = made
    return new.get(output, output), frozenset(cached)
