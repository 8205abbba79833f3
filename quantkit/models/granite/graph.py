"""IBM's Granite 3 and 4: Llama with four constant multipliers."""

from quantkit.graph import Node, Ops
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.feed_forward import Mixture


class Granite(Decoder):
    usual_logit_scale: float | None = None
    """For a file that lacks the key."""

    def __init__(self, config: Config, ops: Ops) -> None:
        self.has_rope = config.flag("rope.scaling.finetuned", True)  # llama.cpp borrows the key as a switch
        super().__init__(config, ops)
        if config.count("expert_count", 0, low=0):
            shared_width = config.count("expert_shared_feed_forward_length", 0, low=0)
            self.mixture = Mixture.plain(config, config.count("feed_forward_length"), shared_width)
        self.residual_scale = config.number("residual_scale", 0.0) or 1.0
        self._embedding_scale = config.number("embedding_scale", 0.0) or 1.0
        divisor = config.number("logit_scale", self.usual_logit_scale) or self.usual_logit_scale
        if not divisor:
            raise config.invalid("logit_scale", "above 0")
        self._logit_divisor = divisor

    def embed(self, ops: Ops) -> Node:
        return super().embed(ops) * self._embedding_scale

    def head(self, ops: Ops, x: Node) -> Node:
        return super().head(ops, x) * (1 / self._logit_divisor)


GRAPH = Granite
