"""GLM-4.5 to 4.7: partial RoPE and DeepSeek's routing. The large ones norm Q and K."""

from dataclasses import replace

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.feed_forward import SIGMOID, Mixture
from quantkit.models.positions import with_axes


class Glm4Moe(Decoder):
    neox = True
    ffn_norm = "post_attention_norm"

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self.qk_norm = config.any_layer_has("attn_q_norm.weight")
        self.qkv_bias = any(config.any_layer_has(f"attn_{role}.bias") for role in ("q", "k", "v", "qkv"))
        self.rope = with_axes(config, self.rope, interleaved=False)
        self.mixture = replace(Mixture.described(config, gating=SIGMOID), biased=True)


GRAPH = Glm4Moe
