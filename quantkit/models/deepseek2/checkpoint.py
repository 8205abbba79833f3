"""DeepSeek V2, V2-Lite, V3 and R1, in the newer of the two GGUF layouts."""

import logging
from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import NO_BIASES, Decoder, read_decoder
from quantkit.models.mapping.draft_head import keeps_head, with_head
from quantkit.models.mapping.experts import add_experts, add_routing
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Part, Presence, Slot, Slots, TensorMap


def _describe_v2(config: Settings, writer: GGUFWriter) -> TensorMap:
    # DeepSeek's code, transformers and llama.cpp each read norm_topk_prob their own way.
    config.require_neutral({"topk_method": ("greedy", "group_limited_greedy"), "norm_topk_prob": (False,)})
    if config.values.get("topk_method") == "group_limited_greedy" and config.count("n_group") > 1:
        logging.getLogger("quantkit").warning(
            f"{config.path} ranks groups of experts by their best score, and so does quantkit. llama.cpp "
            "ranks them by their best two, so there some tokens will use other experts."
        )
    return _describe(config, writer)


def describe_v3(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral({"topk_method": ("noaux_tc",)})
    return _describe(config, writer)


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES | {"moe_layer_freq": (1,), "rope_interleave": (True,)})
    model = read_decoder(config, handles=("num_local_experts",))
    attention = _add_latent_attention(config, writer, model)

    method = config.get("topk_method", str)
    experts = add_experts(config, writer, "n_routed_experts", "moe_intermediate_size")
    add_routing(config, writer, experts, "scoring_func", grouped=method != "greedy")
    shared_count = config.get("n_shared_experts", int)
    writer.add_expert_shared_count(shared_count)
    sparse = experts.routed() | experts.shared(shared_count * experts.hidden)
    if method == "noaux_tc":
        sparse |= experts.choice_bias("mlp.gate.e_score_correction_bias", Presence.REQUIRED)
    dense_blocks = config.count("first_k_dense_replace")

    def block(index: int) -> Slots:
        return model.norms() | attention | (model.feed_forward() if index < dense_blocks else sparse)

    return with_head(config, writer, model, block)


def _add_latent_attention(config: Settings, writer: GGUFWriter, model: Decoder) -> Slots:
    query_rank, latent = config.count("q_lora_rank"), config.get("kv_lora_rank", int)
    plain, rotated = config.get("qk_nope_head_dim", int), config.get("qk_rope_head_dim", int)
    values, heads, width = config.get("v_head_dim", int), model.heads, model.width
    blocks = model.blocks + keeps_head(config)
    replace(model, blocks=blocks, kv_heads=1, key_size=latent + rotated, value_size=latent).add_to(writer)
    writer.add_q_lora_rank(query_rank)
    writer.add_kv_lora_rank(latent)
    writer.add_key_length_mla(plain + rotated)
    writer.add_value_length_mla(values)
    add_rope(config, writer, rotated, scales_scores=True)

    queries = heads * (plain + rotated)
    slots = {MODEL_TENSOR.ATTN_Q: Slot((queries, width), "self_attn.q_proj.weight")}
    if query_rank:
        slots = {
            MODEL_TENSOR.ATTN_Q_A: Slot((query_rank, width), "self_attn.q_a_proj.weight"),
            MODEL_TENSOR.ATTN_Q_A_NORM: model.norm("self_attn.q_a_layernorm", query_rank),
            MODEL_TENSOR.ATTN_Q_B: Slot((queries, query_rank), "self_attn.q_b_proj.weight"),
        }
    both = ("self_attn.kv_b_proj.weight", (heads * (plain + values), latent))
    return slots | {
        MODEL_TENSOR.ATTN_KV_A_MQA: Slot((latent + rotated, width), "self_attn.kv_a_proj_with_mqa.weight"),
        MODEL_TENSOR.ATTN_KV_A_NORM: model.norm("self_attn.kv_a_layernorm", latent),
        MODEL_TENSOR.ATTN_K_B: Slot((heads, latent, plain), Part(*both, 0, transposed=True)),
        MODEL_TENSOR.ATTN_V_B: Slot((heads, values, latent), Part(*both, plain)),
        MODEL_TENSOR.ATTN_OUT: Slot((width, heads * values), "self_attn.o_proj.weight"),
    }


_V2_DEFAULTS = {"q_lora_rank": 1536, "topk_method": "greedy", "scoring_func": "softmax"}
_V3_DEFAULTS = {
    "q_lora_rank": 1536,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
FAMILIES = [
    Family(("DeepseekV2ForCausalLM",), ("deepseek_v2",), _describe_v2, _V2_DEFAULTS, ships_code=True),
    Family(("DeepseekV3ForCausalLM",), ("deepseek_v3",), describe_v3, _V3_DEFAULTS, ships_code=True),
]
