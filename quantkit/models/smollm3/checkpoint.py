"""SmolLM3."""

from gguf import GGUFWriter

from quantkit.models.llama.checkpoint import llama_layout
from quantkit.models.mapping.decoder import block_count, read_decoder
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, TensorMap
from quantkit.models.smollm3.graph import PERIOD


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    usual = [int((index + 1) % PERIOD > 0) for index in range(block_count(config))]
    config.require_neutral(
        {"no_rope_layers": (usual,), "no_rope_layer_interval": (PERIOD,), "mlp_bias": (False,)}
    )
    model = read_decoder(config, handles=("no_rope_layers",))
    return llama_layout(config, writer, model, model.feed_forward())


_DEFAULTS = {
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "use_sliding_window": False,
    "tie_word_embeddings": True,
}
FAMILIES = [Family(("SmolLM3ForCausalLM",), ("smollm3",), _describe, _DEFAULTS)]
