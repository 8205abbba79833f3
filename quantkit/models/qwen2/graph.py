"""Qwen 1.5 to 2.5, QwQ and the models distilled into them."""

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder


class Qwen2(Decoder):
    neox = True

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self.qkv_bias = any(config.any_layer_has(f"attn_{role}.bias") for role in ("q", "k", "v", "qkv"))


GRAPH = Qwen2
