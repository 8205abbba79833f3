"""EmbeddingGemma: Gemma 3 whose tokens see both ways."""

from quantkit.graph import Ops, Sight
from quantkit.graph.rope import Rope
from quantkit.models.config import Config
from quantkit.models.gemma3.graph import Gemma3


class GemmaEmbedding(Gemma3):
    is_encoder = True

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        config.expect("attention.causal", False)

    def rope_and_window(self, index: int) -> tuple[Rope, int | None]:
        """The file's window is for both sides together, and leaves out the token itself."""
        rope, window = super().rope_and_window(index)
        return rope, window and window // 2 + 1

    def sight(self, index: int) -> Sight:
        return Sight.SEQUENCE


GRAPH = GemmaEmbedding
