"""nomic-embed-text: BERT with RoPE and a gated feed-forward part."""

from quantkit.graph import Node, Ops
from quantkit.models.bert.graph import Bert
from quantkit.models.feed_forward import gated_mlp


class NomicBert(Bert):
    has_rope = True

    def feed_forward(self, ops: Ops, x: Node, index: int) -> Node:
        return gated_mlp(ops, x, index, self.ffn_width)


GRAPH = NomicBert
