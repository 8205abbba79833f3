"""Gemma 3's text model: norms after each branch too, GELU, and blocks that see only a window."""

import math

from quantkit.graph import Node, Ops
from quantkit.graph.rope import Rope
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.feed_forward import gated_mlp

_LAYERS_OF_27B = 62  # whose scores have another scale, though no key says so
_STRETCHED_CONTEXT = 131_072
_OLLAMA_NAMES = {
    "rope.freq_base": "rope.global.freq_base",
    "rope.freq_base_swa": "rope.local.freq_base",
    "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
    "rope.scaling.yarn_ext_factor": "rope.scaling.extrapolation_factor",
}


def _adopt_ollamas(config: Config, ops: Ops) -> None:
    """Ollama's files have their own names for some keys, lack others, and hold the image encoder too."""
    if not any(map(config.has, (*_OLLAMA_NAMES.values(), "mm.tokens_per_image", "vision.block_count"))):
        return
    for key, other in _OLLAMA_NAMES.items():
        config.alias(key, other)
    config.assume({"rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-6})
    if config.count("context_length") >= _STRETCHED_CONTEXT:  # 4B and up, which all have linear scaling
        config.assume({"rope.scaling.factor": 8.0})
    ops.skip("v.")
    ops.skip("mm.")


class Gemma3(Decoder):
    neox = True
    qk_norm = True
    activation_names = ("gelu", "geglu", "gelu_pytorch_tanh")

    def __init__(self, config: Config, ops: Ops) -> None:
        _adopt_ollamas(config, ops)
        super().__init__(config, ops)
        if self.layer_count == _LAYERS_OF_27B and not config.number("attention.scale", 0.0):
            self.score_scale = math.sqrt(config.count("attention.head_count") / self.width)
        self._window = config.count("attention.sliding_window", 0, low=0)
        self._is_local = config.pattern("attention.sliding_window_pattern", self.layer_count, period=6)
        self._local_rope = config.rope(ops, self.key_size, neox=True, local=True)
        config.expect("attention.key_length_swa", self.key_size)
        config.expect("attention.value_length_swa", self.value_size)
        config.expect("rope.dimension_count_swa", 2 * len(self.rope.frequencies))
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


GRAPH = Gemma3
