"""Joins plain nodes into those that kernels run at once. A node is absorbed only by its one user.

Products  A matmul or the experts take in a constant factor, and then an addend.
Formulas  Row-wise nodes become one, as long as they agree on their heads and have one norm between them.
Views     Columns and Vectors own no rows, so they are copied for a product or the caller, which need some.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cache

from quantkit.graph.experts import Experts
from quantkit.graph.nodes import (
    Columns,
    Elementwise,
    HeadMatmul,
    Matmul,
    Node,
    Operand,
    RmsNorm,
    Rowwise,
    Vector,
    in_order,
)
from quantkit.reference.formulas import COPY, SCALED, SUM, Formula, Read

_MOST_OPERANDS = 8  # more would not fit a GPU thread's registers


def fuse(output: Node, boundaries: Iterable[Node] = (), shown: Collection[str] = ()) -> Node:
    """The `boundaries` between layers keep their values, as do the norms with the gains `shown`."""
    nodes = in_order(output)
    users = Counter(source for node in nodes for source in set(node.inputs))
    users.update(boundaries)
    new: dict[Node, Node] = {}
    copies: dict[Node, Node] = {}
    absorbable: set[Node] = set()
    for node in nodes:
        made = node.reading(new)
        if isinstance(made, Matmul | HeadMatmul | Experts) and isinstance(made.x, Columns | Vector):
            made = replace(made, x=copies.setdefault(made.x, _copy(made.x)))
        is_shown = isinstance(node, RmsNorm) and node.gain.weight in shown
        if isinstance(made, Rowwise) and not is_shown:
            made = _into_product(made, absorbable) or _with_producers(made, absorbable)
        if made is not node:
            new[node] = made
        if users[node] == 1 and not is_shown:
            absorbable.add(made)
    output = new.get(output, output)
    return _copy(output) if isinstance(output, Columns | Vector) else output


def _copy(view: Node) -> Node:
    return Elementwise(view.width, (view,), COPY, serial=view.serial + 1)


def _into_product(node: Rowwise, absorbable: set[Node]) -> Node | None:
    if node.formula not in (SUM, SCALED):
        return None
    left, right = node.operands
    for product, other in ((right, left), (left, right)):
        if not isinstance(product, Matmul | Experts) or product not in absorbable:
            continue
        if product.addend or product is other:
            continue
        if isinstance(other, Node):
            return replace(product, addend=other, serial=node.serial)
        if isinstance(product, Matmul):
            return replace(product, scale=product.scale * other, serial=node.serial)
        router = replace(product.router, scale=product.router.scale * other)
        return replace(product, router=router, serial=node.serial)
    return None


def _with_producers(node: Rowwise, absorbable: set[Node]) -> Node:
    for source in dict.fromkeys(node.inputs):
        if isinstance(source, Rowwise) and source in absorbable:
            node = _merged(node, source) or node
    return node


def _merged(user: Rowwise, source: Rowwise) -> Elementwise | None:
    outer, inner = user.formula, source.formula
    places = tuple(index for index, operand in enumerate(user.operands) if operand is source)
    if (outer.norm and inner.norm) or len(user.operands) + len(source.operands) > _MOST_OPERANDS:
        return None
    if inner.uses_heads and (
        (outer.uses_heads and user.heads != source.heads)
        or any(read.stride is not None for read in outer.reads if read.operand in places)
    ):
        return None
    operands: tuple[Operand, ...] = (*user.operands, *source.operands)
    formula, order = _substituted(outer, places, inner, len(user.operands))
    heads = source.heads if inner.uses_heads else user.heads
    return Elementwise(
        user.width, tuple(operands[index] for index in order), formula, heads, serial=user.serial
    )


@cache
def _substituted(
    outer: Formula, places: tuple[int, ...], inner: Formula, offset: int
) -> tuple[Formula, list[int]]:
    """`outer` with `inner`, whose operands start at `offset`, in those places; and the operands left."""

    def through(own: Read, use: Read) -> Read:
        return replace(use if own.stride is None else own, operand=offset + own.operand)

    uses = [use for use in outer.reads if use.operand in places]
    whole = outer.replaced(
        {use: inner.replaced({own: through(own, use) for own in inner.reads}) for use in uses}
    )
    order = list(dict.fromkeys(read.operand for read in whole.reads))
    return whole.replaced(
        {read: replace(read, operand=order.index(read.operand)) for read in whole.reads}
    ), order
