"""The text model of Qwen2-VL and Qwen2.5-VL: Qwen2, with runs of pairs that turn by an image's axes."""

from quantkit.graph import Ops
from quantkit.models.config import Config
from quantkit.models.positions import with_axes
from quantkit.models.qwen2.graph import Qwen2


class Qwen2Vl(Qwen2):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self.rope = with_axes(config, self.rope, interleaved=False)


GRAPH = Qwen2Vl
