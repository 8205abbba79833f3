"""Llama 1 to 3, Mistral, SmolLM and other models of their shape; with experts, Mixtral."""

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.feed_forward import Mixture


class Llama(Decoder):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        if config.count("expert_count", 0, low=0):
            self.mixture = Mixture.plain(config, config.count("feed_forward_length"))


GRAPH = Llama
