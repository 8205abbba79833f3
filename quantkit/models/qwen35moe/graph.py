"""Qwen3.5 and later with experts in every block, such as 35B-A3B."""

from dataclasses import replace

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.feed_forward import Mixture
from quantkit.models.qwen35.graph import Qwen35


class Qwen35Moe(Qwen35):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        dense_width = self.ffn_widths[0]
        width = config.count("expert_feed_forward_length", dense_width // config.count("expert_used_count"))
        shared_width = config.count("expert_shared_feed_forward_length", dense_width)
        self.mixture = replace(Mixture.plain(config, width, shared_width), shared_gate=True)


GRAPH = Qwen35Moe
