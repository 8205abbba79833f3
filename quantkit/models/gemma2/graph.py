"""Gemma 2: norms after each branch too, a window in every other block, and soft caps on scores and logits."""

import math

from quantkit.graph import Node, Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.positions import PATTERN, WINDOW, Windows, scaled_rope

LAYERS_OF_27B = 46  # whose scores have another scale, though no key says so


class Gemma2(Decoder):
    neox = True
    post_norms = True
    gelu = True

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        if self.layer_count == LAYERS_OF_27B and not config.number("attention.scale", 0.0):
            self.score_scale = math.sqrt(config.count("attention.head_count") / self.width)
        self.windows = Windows(
            config.count(WINDOW, 4096),
            config.pattern(PATTERN, self.layer_count, period=2),
            scaled_rope(config, self.rope, self.key_size),
        )
        self.score_cap = config.number("attn_logit_softcapping", 50.0)
        self.logit_cap = config.number("final_logit_softcapping", 30.0)

    def embed(self, ops: Ops) -> Node:
        return super().embed(ops) * math.sqrt(self.width)


GRAPH = Gemma2
