"""The text part of Qwen2-VL and Qwen2.5-VL."""

from gguf import GGUFWriter

from quantkit.models.mapping.decoder import read_decoder
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Presence, TensorMap
from quantkit.models.qwen2.checkpoint import DEFAULTS


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    model = read_decoder(config)
    if model.heads * model.key_size != model.width:  # llama.cpp takes the one for the other
        raise config.unsupported(f"head_dim = {model.key_size}")
    model.add_to(writer)
    add_rope(config, writer, model.key_size, sections=(16, 24, 24), interleaved=False)
    block = model.norms() | model.attention(bias=Presence.REQUIRED) | model.feed_forward()
    return TensorMap(model.blocks, model.vocab_size, model.outer(), lambda _: block, unused=("visual.",))


_CLASSES = ("Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration")
_DEFAULTS = DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5}
FAMILIES = [Family(_CLASSES, ("qwen2_vl", "qwen2_5_vl"), _describe, _DEFAULTS)]
