"""Muse Glimmer's text model: gated attention, RoPE only in windowed blocks, and a normed embedding."""

from quantkit.graph import Node, Ops
from quantkit.graph.rope import NO_ROPE
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder, bare_norm
from quantkit.models.positions import PATTERN, WINDOW, Windows, unscaled_rope
from quantkit.reference import formulas


class MuseGlimmer(Decoder):
    qk_norm = True
    output_gate = staticmethod(formulas.sigmoid)
    post_norms = True
    post_norm_epsilon = 1e-8

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self.windows = Windows(
            config.count(WINDOW),
            config.pattern(PATTERN, self.layer_count, period=4),
            unscaled_rope(config, self.rope, self.key_size),
        )
        self.rope = NO_ROPE
        config.warn_of_idle_rope_options("This model has RoPE only within its windows")
        self.logit_scale = config.number("logit_scale")
        self.logit_cap = config.number("final_logit_softcapping", 30.0)

    def embed(self, ops: Ops) -> Node:
        return bare_norm(super().embed(ops), self.epsilon)


GRAPH = MuseGlimmer
