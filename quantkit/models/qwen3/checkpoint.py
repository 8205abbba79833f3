"""The dense Qwen3 models."""

from gguf import GGUFWriter

from quantkit.models.mapping.decoder import NO_BIASES, read_decoder
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, TensorMap
from quantkit.models.qwen2.checkpoint import DEFAULTS, qwen_layout


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES)
    model = read_decoder(config, handles=("use_qk_norm",))
    return qwen_layout(config, writer, model, model.attention() | model.head_norms() | model.feed_forward())


FAMILIES = [Family(("Qwen3ForCausalLM",), ("qwen3",), _describe, DEFAULTS | {"head_dim": 128})]
