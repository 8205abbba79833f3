"""SmolLM3: Llama without RoPE in every fourth block."""

from quantkit.graph import Ops
from quantkit.graph.rope import NO_ROPE, Rope
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder

PERIOD = 4


class SmolLm3(Decoder):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        usual = [(index + 1) % PERIOD > 0 for index in range(self.layer_count)]
        self._rotates = config.flags("attention.rope_pattern", usual)

    def rope_and_window(self, index: int) -> tuple[Rope, int | None]:
        return self.rope if self._rotates[index] else NO_ROPE, None


GRAPH = SmolLm3
