"""Qwen 1.5 to 2.5, QwQ and the models distilled into them."""

from quantkit.graph import Node, Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder


class Qwen2(Decoder):
    neox = True

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self._biased = any(config.any_layer_has(f"attn_{role}.bias") for role in "qkv")

    def qkv(self, ops: Ops, h: Node, name: str, widths: list[int]) -> list[Node]:
        return [
            ops.linear(h, f"{name}attn_{role}", size, needs_bias=self._biased)
            for role, size in zip("qkv", widths, strict=True)
        ]


GRAPH = Qwen2
