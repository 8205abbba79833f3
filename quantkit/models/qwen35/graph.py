"""The dense Qwen3.5 and later: a delta net in most blocks, and gated attention in the others."""

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.mixers import DeltaNet
from quantkit.models.positions import with_axes


class Qwen35(Decoder):
    neox = True
    qk_norm = True
    gated_attention = True
    ffn_norm = "post_attention_norm"
    delta_net = DeltaNet

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self.rope = with_axes(config, self.rope, interleaved=True)
        self.mixer = self.delta_net(config, self.epsilon)
        blocks, interval = len(self.heads), config.count("full_attention_interval", 4)
        usual = [(index + 1) % interval > 0 for index in range(blocks)]
        flags = config.flags("attention.recurrent_layers", usual)
        self.recurrent_layers = [index for index in range(self.layer_count) if flags[index]]


GRAPH = Qwen35
