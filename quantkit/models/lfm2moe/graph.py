"""LFM2 with experts after its first blocks, such as 8B-A1B."""

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.feed_forward import SIGMOID, Mixture, read_router
from quantkit.models.lfm2.graph import Lfm2


class Lfm2Moe(Lfm2):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        config.allow("expert_weights_norm")  # llama.cpp always normalises
        sigmoid = config.count("expert_gating_func", high=SIGMOID) == SIGMOID
        self.mixture = Mixture(
            read_router(config, sigmoid=sigmoid, normalise=True),
            config.count("expert_feed_forward_length"),
            first_layer=config.count("leading_dense_block_count", 0, low=0),
            biased=True,
        )


GRAPH = Lfm2Moe
