"""IBM's Granite 3 with experts: Mixtral with four constant multipliers."""

from quantkit.graph import Node, Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.feed_forward import Mixture


class GraniteMoe(Decoder):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        shared_width = config.count("expert_shared_feed_forward_length", 0, low=0)
        self.mixture = Mixture.plain(config, config.count("feed_forward_length"), shared_width)
        self.residual_scale = config.number("residual_scale", 0.0) or 1.0
        self._embedding_scale = config.number("embedding_scale", 0.0) or 1.0
        self._logit_divisor = config.number("logit_scale")
        if not self._logit_divisor:
            raise config.invalid("logit_scale", "above 0")

    def embed(self, ops: Ops) -> Node:
        return super().embed(ops) * self._embedding_scale

    def head(self, ops: Ops, x: Node) -> Node:
        return super().head(ops, x) * (1 / self._logit_divisor)


GRAPH = GraniteMoe
