"""transformers' DeepseekV3, or its DeepseekV2 for experts that a softmax chooses."""

from dataclasses import replace

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import (
    Fill,
    TorchModel,
    mlp_fills,
    stated_key,
    unsupported,
    usual_model,
)


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    rotated = 2 * len(model.rope.frequencies)
    arguments = {
        "num_key_value_heads": model.heads[0],
        "head_dim": rotated,
        "q_lora_rank": stated_key(file, "attention.q_lora_rank"),
        "kv_lora_rank": stated_key(file, "attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": model.key_size - rotated,
        "v_head_dim": model.value_size,
        "first_k_dense_replace": model.mixture.first_layer if model.mixture else model.layer_count,
    }
    layer = {
        **{f"self_attn.{role}_proj": Fill(f"attn_{role}") for role in ("q_a", "q_b", "kv_b")},
        **{f"self_attn.{role}_layernorm": Fill(f"attn_{role}_norm") for role in ("q_a", "kv_a")},
        "self_attn.kv_a_proj_with_mqa": Fill("attn_kv_a_mqa"),
        "mlp.gate.e_score_correction_bias": Fill("exp_probs_b.bias", zero_if_absent=True),
        **mlp_fills("mlp.shared_experts", "_shexp"),
    }
    built = usual_model(file, model, "deepseek_v3", any_heads=True).but(arguments, layer)
    slope = stated_key(file, "rope.scaling.yarn_log_multiplier")
    if slope and stated_key(file, "rope.scaling.type") == "yarn":
        built = replace(
            built, rope_arguments=dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * slope, 6))
        )
    if not (mixture := model.mixture):
        return built
    router = mixture.router
    if not mixture.shared_width or (not router.sigmoid and (router.normalise or mixture.biased)):
        raise unsupported(file, "a kind of expert layer")
    experts = {
        "n_routed_experts": router.experts,
        "num_experts_per_tok": router.used,
        "moe_intermediate_size": mixture.width,
        "n_shared_experts": mixture.shared_width // mixture.width,
        "n_group": router.groups,
        "topk_group": router.groups_used,
        "norm_topk_prob": router.normalise,
        "routed_scaling_factor": router.scale,
    }
    if router.sigmoid:
        return built.but(experts)
    method = "group_limited_greedy" if router.groups > 1 else "greedy"
    return replace(built, model_type="deepseek_v2").but({**experts, "topk_method": method})
