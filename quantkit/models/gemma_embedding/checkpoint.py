"""EmbeddingGemma. Its pooling and projections come from its modules, as any model's do."""

from dataclasses import replace

from gguf import GGUFWriter

from quantkit.models.gemma3.checkpoint import FAMILIES as GEMMA3
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import TensorMap

_BOTH_WAYS = "use_bidirectional_attention"


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    writer.add_causal_attention(False)
    return GEMMA3[0].describe(config.changed({_BOTH_WAYS: False}), writer)


FAMILIES = [
    replace(
        GEMMA3[0],
        classes=("Gemma3TextModel",),
        model_types=(),
        describe=_describe,
        takes=lambda config: config.get(_BOTH_WAYS, bool, False),
    )
]
