"""Ling 2.0 and Ring 2.0: one matrix for Q, K and V, and DeepSeek's routing."""

from quantkit.graph import Node, Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.feed_forward import Mixture


class BailingMoe2(Decoder):
    neox = True
    qk_norm = True

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        shared_width = config.count("expert_shared_feed_forward_length", 0, low=0)
        self.mixture = Mixture.described(config, shared_width=shared_width)

    def qkv(self, ops: Ops, h: Node, name: str, widths: list[int]) -> list[Node]:
        return ops.split(ops.linear(h, name + "attn_qkv", sum(widths)), widths)

    def head(self, ops: Ops, x: Node) -> Node:
        ops.checked("output.weight", self.vocabulary, self.width)  # it is never tied to the embedding
        return super().head(ops, x)


GRAPH = BailingMoe2
