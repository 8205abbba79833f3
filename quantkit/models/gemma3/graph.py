"""Gemma 3's text model: norms after each branch too, GELU, and blocks that see only a window."""

import math

from quantkit.graph import Node, Ops, Sight
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.positions import PATTERN, WINDOW, Windows, unscaled_rope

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
    post_norms = True
    gelu = True

    def __init__(self, config: Config, ops: Ops) -> None:
        _adopt_ollamas(config, ops)
        super().__init__(config, ops)
        if self.layer_count == _LAYERS_OF_27B and not config.number("attention.scale", 0.0):
            self.score_scale = math.sqrt(config.count("attention.head_count") / self.width)
        config.expect("attention.key_length_swa", self.key_size)
        config.expect("attention.value_length_swa", self.value_size)
        config.expect("rope.dimension_count_swa", 2 * len(self.rope.frequencies))
        self.windows = Windows(
            config.count(WINDOW, 0, low=0),
            config.pattern(PATTERN, self.layer_count, period=6),
            unscaled_rope(config, self.rope, self.key_size, base=10000.0),
        )
        self.logit_cap = config.number("final_logit_softcapping", 0.0)

    def embed(self, ops: Ops) -> Node:
        return super().embed(ops) * math.sqrt(self.width)

    def sight(self, index: int) -> Sight:
        return Sight.THROUGH_SPAN


GRAPH = Gemma3
