"""The text part of the dense Qwen3-VL."""

from gguf import GGUFWriter

from quantkit.models.mapping.decoder import NO_BIASES, Decoder, read_decoder
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slots, TensorMap


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    model = read_decoder(config, handles=("use_qk_norm",))
    return qwen3vl_layout(config, writer, model, model.feed_forward())


def qwen3vl_layout(config: Settings, writer: GGUFWriter, model: Decoder, feed_forward: Slots) -> TensorMap:
    config.require_neutral(NO_BIASES)
    model.add_to(writer)
    add_rope(config, writer, model.key_size, sections=(24, 20, 20))
    taps = config.section("vision_config").get("deepstack_visual_indexes", list, [])
    writer.add_num_deepstack_layers(len(taps))
    block = model.norms() | model.attention() | model.head_norms() | feed_forward
    return TensorMap(model.blocks, model.vocab_size, model.outer(), lambda _: block, unused=("visual.",))


DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5, "use_sliding_window": False}
FAMILIES = [
    Family(("Qwen3VLForConditionalGeneration",), ("qwen3_vl",), _describe, DEFAULTS | {"head_dim": 128})
]
