"""GLM-4 0414 and GLM-Z1."""

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import read_decoder, stated
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, TensorMap


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    model = read_decoder(config)
    model.add_to(writer)
    add_rope(config, writer, model.key_size, may_be_partial=True)
    block = model.norms() | model.attention(stated(config, "attention_bias")) | model.fused_feed_forward()
    block[MODEL_TENSOR.ATTN_POST_NORM] = model.norm("post_self_attn_layernorm")
    block[MODEL_TENSOR.FFN_POST_NORM] = model.norm("post_mlp_layernorm")
    return TensorMap(model.blocks, model.vocab_size, model.outer(), lambda _: block)


_DEFAULTS = {
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1.5625e-7,
    "attention_bias": True,
}
FAMILIES = [Family(("Glm4ForCausalLM",), ("glm4",), _describe, _DEFAULTS, ("glm4",))]
