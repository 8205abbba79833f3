"""Granite 4 H and Bamba: Granite, dense or with experts, with Mamba-2 in most blocks."""

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.granite.graph import Granite
from quantkit.models.mixers import Mamba2


class GraniteHybrid(Granite):
    usual_logit_scale = 1.0

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self.mixer = Mamba2(config, self.epsilon)
        self.recurrent_layers = self.layers_without_attention()


GRAPH = GraniteHybrid
