"""NVIDIA's Nemotron-H and Nano 2. A block is just one of Mamba-2, attention without RoPE, and an MLP."""

from quantkit.graph import Node, Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.feed_forward import squared_relu_mlp
from quantkit.models.mixers import Mamba2


class NemotronH(Decoder):
    has_rope = False
    ffn_norm = "attn_norm"
    activation_names = ("relu2",)

    def __init__(self, config: Config, ops: Ops) -> None:
        config.alias("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
        super().__init__(config, ops)
        self.mixer = Mamba2(config, self.epsilon)
        self.kv_heads = [0 if ffn else kv for ffn, kv in zip(self.ffn_widths, self.kv_heads, strict=True)]
        self.recurrent_layers = [i for i in self.layers_without_attention() if not self.ffn_widths[i]]

    def feed_forward(self, ops: Ops, h: Node, index: int) -> list[Node]:
        if self.mixture_of(index):
            return super().feed_forward(ops, h, index)
        return [squared_relu_mlp(ops, h, index, self.ffn_widths[index])]


GRAPH = NemotronH
