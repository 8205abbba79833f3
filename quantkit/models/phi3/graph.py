"""Phi-3 to Phi-4: fused matrices, and LongRoPE's two tables of frequencies."""

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.positions import WINDOW, Windows

_SHORT, _LONG = "rope_factors_short", "rope_factors_long"


class Phi3(Decoder):
    neox = True
    fused_gate = True

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        if ops.has(f"{_SHORT}.weight") or ops.has(f"{_LONG}.weight"):
            for table in (_SHORT, _LONG):
                ops.checked(f"{table}.weight", len(self.rope.frequencies))
            # Cached keys cannot be turned again, so the whole context decides, and not the position.
            is_long = config.context > config.scaling.original_context
            self.rope = config.rope(ops, self.key_size, neox=True, table=_LONG if is_long else _SHORT)
        if 0 < (window := config.count(WINDOW, 0, low=0)) < config.context:
            self.windows = Windows(window, [True] * self.layer_count, self.rope)


GRAPH = Phi3
