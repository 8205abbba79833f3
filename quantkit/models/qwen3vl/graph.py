"""The text model of the dense Qwen3-VL: Qwen3, with pairs that take turns among an image's axes."""

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.positions import with_axes
from quantkit.models.qwen3.graph import Qwen3


class Qwen3Vl(Qwen3):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self.rope = with_axes(config, self.rope, interleaved=True)


GRAPH = Qwen3Vl
