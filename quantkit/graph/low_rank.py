"""Adapters' terms. They run beside a model's own matrices, which stay packed as they are.

`convert/applying.py` adds the factors to the file's tensors, laid out as in a GGUF adapter whose scale is 1.
"""

from collections.abc import Callable

from quantkit.format import GGUFFile
from quantkit.graph.nodes import Embedding, Matmul, Node

Checker = Callable[..., str]
"""`Ops.checked`"""


def factor_names(weight: str) -> tuple[str, str]:
    return f"{weight}.lora_a", f"{weight}.lora_b"


def adapted_product(file: GGUFFile, checked: Checker, y: Node, x: Node, weight: str) -> Node:
    """`y` is x times that weight. A head has its own factors, even if it is tied to the embedding."""
    a, b = factor_names("output.weight" if weight == "token_embd.weight" else weight)
    if a not in file.tensors:
        return y
    rank = file.tensors[a].size // x.width
    low = Matmul(rank, x, checked(a, rank, x.width))
    return y + Matmul(y.width, low, checked(b, y.width, rank))


def adapted_rows(file: GGUFFile, checked: Checker, rows: Node, vocabulary: int, weight: str) -> Node:
    """`rows` are the tokens' in that embedding."""
    a, b = factor_names(weight)
    if a not in file.tensors:
        return rows
    rank = file.tensors[a].size // vocabulary
    low = Embedding(rank, checked(a, vocabulary, rank))
    return rows + Matmul(rows.width, low, checked(b, rows.width, rank))
