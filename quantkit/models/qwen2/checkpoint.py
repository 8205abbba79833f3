"""Qwen2 and 2.5."""

from gguf import GGUFWriter

from quantkit.models.mapping.decoder import Decoder, read_decoder
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Presence, Slots, TensorMap


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    model = read_decoder(config)
    if model.heads * model.key_size != model.width:  # llama.cpp takes the one for the other
        raise config.unsupported(f"head_dim = {model.key_size}")
    return qwen_layout(config, writer, model, model.attention(bias=Presence.REQUIRED) | model.feed_forward())


def qwen_layout(config: Settings, writer: GGUFWriter, model: Decoder, block: Slots) -> TensorMap:
    model.add_to(writer)
    add_rope(config, writer, model.key_size)
    return TensorMap(model.blocks, model.vocab_size, model.outer(), lambda _: model.norms() | block)


DEFAULTS = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
FAMILIES = [Family(("Qwen2ForCausalLM",), ("qwen2",), _describe, DEFAULTS)]
