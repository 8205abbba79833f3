"""Spark-X2.5: a gate for each head of attention, GELU, and windowed blocks that turn more of a head."""

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.positions import PATTERN, WINDOW, Windows, scaled_rope
from quantkit.reference import formulas


class Spark(Decoder):
    neox = True
    gelu = True
    output_gate = staticmethod(formulas.sigmoid)

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self.windows = Windows(
            config.count(WINDOW),
            config.pattern(PATTERN, self.layer_count, period=None),
            scaled_rope(config, self.rope, self.key_size),
        )

    def gate_width(self, index: int) -> int:
        return self.heads[index]


GRAPH = Spark
