"""gpt-oss: attention sinks, a window in every other block, and experts with biases and a clamped gate."""

from quantkit.graph import Node, Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.feed_forward import Mixture
from quantkit.models.positions import PATTERN, WINDOW, Windows, scaled_rope
from quantkit.reference.formulas import Read, maximum, minimum, sigmoid

LIMIT, SLOPE = 7.0, 1.702
_GATE, _UP = minimum(Read(0), LIMIT), maximum(minimum(Read(1), LIMIT), -LIMIT)
CLAMPED_GATED = _GATE * sigmoid(SLOPE * _GATE) * (_UP + 1)


class GptOss(Decoder):
    neox = True
    qkv_bias = True
    has_sinks = True
    ffn_norm = "post_attention_norm"
    mixture: Mixture

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self.mixture = Mixture.plain(config, config.count("expert_feed_forward_length"))
        self.windows = Windows(
            config.count(WINDOW),
            config.pattern(PATTERN, self.layer_count, period=2),
            scaled_rope(config, self.rope, self.key_size),
        )

    def attention(self, ops: Ops, h: Node, index: int) -> Node:
        ops.checked(f"blk.{index}.attn_output.bias", self.width)
        return super().attention(ops, h, index)

    def feed_forward(self, ops: Ops, h: Node, index: int) -> list[Node]:
        name, router, width = f"blk.{index}.ffn_", self.mixture.router, self.mixture.width
        logits = ops.linear(h, name + "gate_inp", router.experts, needs_bias=True)
        return [ops.experts(h, logits, None, router, name + "{}_exps", width, CLAMPED_GATED, needs_bias=True)]


GRAPH = GptOss
