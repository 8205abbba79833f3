"""Moves the choice of the rows that need logits up the graph, past the layers that keep nothing of a row.

With shared KV caches those are most of the model, which a prompt then runs for its last token alone.
"""

from collections import defaultdict

from quantkit.graph.attention import Attention
from quantkit.graph.experts import Experts
from quantkit.graph.nodes import Columns, HeadMatmul, Join, LogitRows, Matmul, Node, Rowwise, Vector, in_order


def narrowed(output: Node, *, always: bool = False) -> dict[Node, Node]:
    """The nodes that change, and what takes their places. It comes before fusion."""
    nodes = in_order(output)
    if not (always or any(isinstance(node, Attention) and node.source for node in nodes)):
        return {}
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    narrow: set[Node] = set()
    for node in reversed(nodes):
        is_unseen = users[node] and all(user in narrow or isinstance(user, LogitRows) for user in users[node])
        if is_unseen and _takes_rows_singly(node):
            narrow.add(node)
        for source in node.inputs:
            users[source].append(node)

    new: dict[Node, Node] = {}
    picked: dict[Node, Node] = {}
    for node in nodes:
        if isinstance(node, LogitRows) and node.x in narrow:
            new[node] = new[node.x]
        elif node in narrow:
            for x in node.inputs:
                if x not in narrow and x not in picked and not isinstance(x, Vector):
                    picked[x] = LogitRows(x.width, new.get(x, x), serial=x.serial + 1)
            new[node] = node.reading({x: picked.get(x) or new.get(x, x) for x in node.inputs})
        elif (made := node.reading(new)) is not node:
            new[node] = made
    return new


def _takes_rows_singly(node: Node) -> bool:
    if isinstance(node, Attention):
        return node.source is not None
    has_rows = not all(isinstance(x, Vector) for x in node.inputs)
    return has_rows and isinstance(node, Rowwise | Matmul | HeadMatmul | Experts | Columns | Join)
