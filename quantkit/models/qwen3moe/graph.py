"""Qwen3 with experts in every block, such as 30B-A3B and 235B-A22B."""

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.feed_forward import Mixture
from quantkit.models.qwen3.graph import Qwen3


class Qwen3Moe(Qwen3):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        usual_width = self.ffn_widths[0] // config.count("expert_used_count")
        self.mixture = Mixture.plain(config, config.count("expert_feed_forward_length", usual_width))


GRAPH = Qwen3Moe
