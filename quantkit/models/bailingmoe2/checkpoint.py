"""Ling and Ring 2.0."""

from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import OUTPUT, Decoder, Neutral, read_decoder
from quantkit.models.mapping.experts import add_experts, add_routing
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Presence, Slot, Slots, TensorMap

_EMBEDDING = "word_embeddings.weight"
_NEUTRAL: Neutral = {
    "use_qk_norm": (True,),
    "use_rmsnorm": (True,),
    "use_bias": (False,),
    "use_qkv_bias": (False,),
    "norm_head": (False,),
}


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(_NEUTRAL)
    model = read_decoder(config, handles=("use_qk_norm", "num_local_experts"))
    predictors = config.count("num_nextn_predict_layers")
    replace(model, blocks=model.blocks + predictors).add_to(writer)
    writer.add_nextn_predict_layers(predictors)
    add_rope(config, writer, model.key_size, may_be_partial=True)

    experts = add_experts(config, writer, "num_experts", "moe_intermediate_size")
    add_routing(config, writer, experts, "score_function")
    shared_count = config.get("num_shared_experts", int)
    shared_hidden = config.get("moe_shared_expert_intermediate_size", int, experts.hidden)
    writer.add_expert_shared_count(shared_count)
    writer.add_expert_shared_feed_forward_length(shared_hidden)
    sparse = experts.routed() | experts.choice_bias("mlp.gate.expert_bias", Presence.LIKELY)
    sparse |= experts.shared(shared_count * shared_hidden)
    dense_blocks = config.count("first_k_dense_replace")

    def block(index: int) -> Slots:
        slots = model.norms() | _attention(model) | (model.feed_forward() if index < dense_blocks else sparse)
        return slots | (_predictor(model) if index >= model.blocks else {})

    shape = (model.vocab_size, model.width)
    outer = model.outer() | {
        MODEL_TENSOR.TOKEN_EMBD: Slot(shape, _EMBEDDING),
        # This architecture's readers never reuse the embedding, so a tied one is stored twice.
        MODEL_TENSOR.OUTPUT: Slot(shape, (OUTPUT, _EMBEDDING) if model.is_tied else OUTPUT),
    }
    return TensorMap(model.blocks + predictors, model.vocab_size, outer, block)


def _attention(model: Decoder) -> Slots:
    fused = (model.heads + 2 * model.kv_heads) * model.key_size
    return {
        MODEL_TENSOR.ATTN_QKV: Slot((fused, model.width), "attention.query_key_value.weight"),
        MODEL_TENSOR.ATTN_Q_NORM: model.norm("attention.query_layernorm", model.key_size),
        MODEL_TENSOR.ATTN_K_NORM: model.norm("attention.key_layernorm", model.key_size),
        MODEL_TENSOR.ATTN_OUT: Slot((model.width, model.heads * model.key_size), "attention.dense.weight"),
    }


def _predictor(model: Decoder) -> Slots:
    """What a block that guesses a further token has besides. Ordinary decoding skips these blocks."""
    table = (model.vocab_size, model.width)
    return {
        MODEL_TENSOR.NEXTN_EH_PROJ: Slot((model.width, 2 * model.width), "eh_proj.weight"),
        MODEL_TENSOR.NEXTN_ENORM: model.norm("enorm"),
        MODEL_TENSOR.NEXTN_HNORM: model.norm("hnorm"),
        MODEL_TENSOR.LAYER_OUT_NORM: model.norm("final_layernorm"),
        MODEL_TENSOR.NEXTN_EMBED_TOKENS: Slot(table, "embed_tokens.weight", presence=Presence.UNLIKELY),
        MODEL_TENSOR.NEXTN_SHARED_HEAD_HEAD: Slot(
            table, "shared_head.head.weight", presence=Presence.UNLIKELY
        ),
        MODEL_TENSOR.NEXTN_SHARED_HEAD_NORM: replace(
            model.norm("shared_head.norm"), presence=Presence.UNLIKELY
        ),
    }


_DEFAULTS = {
    "use_sliding_window": False,
    "partial_rotary_factor": 0.5,
    "score_function": "sigmoid",
    "norm_topk_prob": True,
}
# Its model_type is also the first version's.
FAMILIES = [Family(("BailingMoeV2ForCausalLM",), (), _describe, _DEFAULTS, ("bailingmoe2",), ships_code=True)]
