"""Poolside's Laguna: a softplus gate on attention, windowed blocks with more heads, and biased routing."""

from dataclasses import replace

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.feed_forward import SIGMOID, Mixture
from quantkit.models.positions import PATTERN, WINDOW, Windows, unscaled_rope
from quantkit.reference import formulas


class Laguna(Decoder):
    neox = True
    qk_norm = True
    output_gate = staticmethod(formulas.softplus)

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self.windows = Windows(
            config.count(WINDOW, 0, low=0),
            config.pattern(PATTERN, self.layer_count, period=4, lacking=0),
            replace(unscaled_rope(config, self.rope, self.key_size), magnitude=1.0),
        )
        config.assume({"expert_shared_count": 1})
        mixture = Mixture.described(config, gating=SIGMOID)
        shared_width = config.count("expert_shared_feed_forward_length", 0, low=0) or mixture.shared_width
        self.mixture = replace(mixture, shared_width=shared_width, biased=True)
        self._tensors = config.file.tensors

    def gate_width(self, index: int) -> int:
        """Only the matrix tells whether there is a gate for each head or for each value."""
        gate, each_value = self._tensors.get(f"blk.{index}.attn_gate.weight"), super().gate_width(index)
        return each_value if gate and gate.shape[:1] == (each_value,) else self.heads[index]


GRAPH = Laguna
