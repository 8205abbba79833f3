"""Gemma 3's text model: norms after each branch too, GELU, and blocks that see only a window."""

import math

from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.feed_forward import gated_mlp
from quantkit.runtime.graph import Node, Ops
from quantkit.runtime.rope import Rope

_LAYERS_OF_27B = 62


class Gemma3(Decoder):
    neox = True
    qk_norm = True

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        if self.layer_count == _LAYERS_OF_27B:  # no key says so
            self.score_scale = math.sqrt(config.count("attention.head_count") / self.width)
        self._window = config.count("attention.sliding_window", 0, low=0)
        self._is_local = config.pattern("attention.sliding_window_pattern", self.layer_count, period=6)
        self._local_rope = config.rope(ops, self.key_size, neox=True, local=True)
        self._logit_cap = config.number("final_logit_softcapping", 0.0)

    def embed(self, ops: Ops) -> Node:
        return super().embed(ops) * math.sqrt(self.width)

    def rope_and_window(self, index: int) -> tuple[Rope, int | None]:
        return (
            (self._local_rope, self._window) if self._window and self._is_local[index] else (self.rope, None)
        )

    def attention(self, ops: Ops, h: Node, index: int) -> Node:
        h = super().attention(ops, h, index)
        return ops.rms_norm(h, f"blk.{index}.post_attention_norm", self.epsilon)

    def feed_forward(self, ops: Ops, h: Node, index: int) -> list[Node]:
        h = gated_mlp(ops, h, index, self.ffn_widths[index], gelu=True)
        return [ops.rms_norm(h, f"blk.{index}.post_ffw_norm", self.epsilon)]

    def head(self, ops: Ops, x: Node) -> Node:
        return ops.soft_cap(super().head(ops, x), self._logit_cap)
