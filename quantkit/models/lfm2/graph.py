"""Liquid's LFM2 and LFM2.5: a short convolution in most blocks."""

from quantkit.graph import Ops
from quantkit.graph.rope import Rope
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.mixers import ShortConv


class Lfm2(Decoder):
    neox = True
    qk_norm = True
    output_norm = "token_embd_norm"  # despite its name, it comes last

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self.mixer = ShortConv(config)
        self.recurrent_layers = self.layers_without_attention()
        self._window = config.count("attention.sliding_window", 0, low=0)

    def rope_and_window(self, index: int) -> tuple[Rope, int | None]:
        return self.rope, self._window or None


GRAPH = Lfm2
