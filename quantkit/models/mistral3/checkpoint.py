"""Ministral 3 and Devstral 2, and the text part of the Mistral checkpoints that also see images."""

from gguf import GGUFWriter

from quantkit.models.mapping.decoder import NO_BIASES, read_decoder
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, TensorMap

_GROWTH = "llama_4_scaling_beta"
_OWN_KEYS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "max_position_embeddings", _GROWTH)


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES | {"model_type": ("ministral3", "mistral")})
    model = read_decoder(config)
    model.add_to(writer)
    rope = add_rope(config, writer, model.key_size, handles=_OWN_KEYS)
    is_yarn = rope.get("rope_type", str) == "yarn"
    if is_yarn and rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        rope.require_neutral({"mscale": (1,), "attention_factor": ()})
        writer.add_rope_scaling_yarn_log_mul(rope.get("mscale_all_dim", float))
    if rope.values.get(_GROWTH):
        writer.add_attn_temperature_scale(rope.get(_GROWTH, float))
        if not is_yarn:
            writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", int))
    block = model.norms() | model.attention(adjacent_pairs=True) | model.feed_forward()
    vision = ("vision_tower.", "multi_modal_projector.")
    return TensorMap(model.blocks, model.vocab_size, model.outer(), lambda _: block, unused=vision)


_CLASSES = ("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")
FAMILIES = [Family(_CLASSES, ("ministral3", "mistral3"), _describe, {"head_dim": 128, "rms_norm_eps": 1e-5})]
