"""The text model of Qwen3-VL with experts: `qwen3moe`, with pairs that take turns among an image's axes."""

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.positions import with_axes
from quantkit.models.qwen3moe.graph import Qwen3Moe


class Qwen3VlMoe(Qwen3Moe):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self.rope = with_axes(config, self.rope, interleaved=True)


GRAPH = Qwen3VlMoe
