"""The text part of GLM-5.3-Flash, without its draft head."""

from dataclasses import replace

from gguf import GGUFWriter

from quantkit.models.glm_dsa.checkpoint import DEFAULTS
from quantkit.models.mapping.decoder import NO_BIASES, Decoder, layer_kinds, read_decoder
from quantkit.models.mapping.experts import add_experts, add_routing
from quantkit.models.mapping.recurrent import decay_rate
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Part, Presence, Slot, Slots, TensorMap
from quantkit.models.mapping.sparse import (
    add_balanced_streams,
    add_glm_indexers,
    add_keys,
    in_block,
    leading_count,
)

_KINDS = {
    "linear_attention": False,
    "full_attention": True,
    "indexed_attention": True,
    "deepseek_sparse_attention": True,
}
_NEUTRAL = {"qk_rope_head_dim": (0,), "mla_use_nope": (True,), "mhc": (True,), "topk_method": ("noaux_tc",)}
_USUAL_BOUND = -5.0


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES | _NEUTRAL)
    dense = leading_count(config, "first_k_dense_replace", "dense", "sparse")
    config = config.changed({"head_dim": None, "first_k_dense_replace": dense})
    model, latent = read_decoder(config, handles=("num_local_experts",)), config.get("kv_lora_rank", int)
    attends = layer_kinds(config, config.get("layer_types", list), _KINDS)
    replace(model, kv_heads=1, key_size=latent, value_size=latent).add_to(writer, attends)
    experts = add_experts(config, writer, "n_routed_experts", "moe_intermediate_size")
    add_routing(config, writer, experts, "scoring_func")
    writer.add_expert_shared_count(shared := config.get("n_shared_experts", int))
    sparse = experts.routed() | experts.shared(shared * experts.hidden)
    sparse |= experts.choice_bias("mlp.gate.e_score_correction_bias", Presence.REQUIRED)
    common = model.norms() | add_balanced_streams(config, writer)
    delta_net, attention = (
        _add_delta_net(config, writer, model),
        _add_attention(config, writer, model, latent),
    )
    ratio, sees_tail = (
        config.get("index_kpool", int),
        config.get("index_kpool_always_select_tail", bool, True),
    )
    add_keys(writer, {"attention.indexer.kpool": ratio, "attention.indexer.kpool_select_tail": sees_tail})
    writer.add_layer_norm_eps(1e-6)
    indexers = add_glm_indexers(config, writer, ratio)

    def block(index: int) -> Slots:
        mixer = attention | indexers[index] if attends[index] else delta_net
        return common | mixer | (model.feed_forward() if index < dense else sparse)

    return TensorMap(
        model.blocks, model.vocab_size, model.outer(), block, unused=("visual.", f"layers.{model.blocks}.")
    )


def _add_attention(config: Settings, writer: GGUFWriter, model: Decoder, latent: int) -> Slots:
    rank, keys, values = (config.get(key, int) for key in ("q_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    writer.add_q_lora_rank(rank)
    writer.add_kv_lora_rank(latent)
    writer.add_key_length_mla(keys)
    writer.add_value_length_mla(values)
    writer.add_rope_dimension_count(0)
    heads, width = model.heads, model.width
    both = "self_attn.kv_b_proj.weight", (heads * (keys + values), latent)
    slots = {
        "attn_q_a": Slot((rank, width), "self_attn.q_a_proj.weight"),
        "attn_q_a_norm": model.norm("self_attn.q_a_layernorm", rank),
        "attn_q_b": Slot((heads * keys, rank), "self_attn.q_b_proj.weight"),
        "attn_kv_a_mqa": Slot((latent, width), "self_attn.kv_a_proj_with_mqa.weight"),
        "attn_kv_a_norm": model.norm("self_attn.kv_a_layernorm", latent),
        "attn_k_b": Slot((heads, latent, keys), Part(*both, 0, transposed=True)),
        "attn_v_b": Slot((heads, values, latent), Part(*both, keys)),
        "attn_output": Slot((width, heads * values), "self_attn.o_proj.weight"),
    }
    return in_block(slots)


def _add_delta_net(config: Settings, writer: GGUFWriter, model: Decoder) -> Slots:
    """The publisher's settings for it are nested, and outrank those that transformers adds."""
    names = {
        "num_heads": "num_heads",
        "head_dim": "head_dim",
        "short_conv_kernel_size": "conv_kernel_dim",
        "gate_lower_bound": "lower_bound",
    }
    own = config.section("linear_attn_config")
    sizes = own.with_defaults({key: config.values.get(f"linear_{name}") for key, name in names.items()})
    heads, size, taps = (sizes.get(key, int) for key in list(names)[:3])
    if heads != model.heads:  # one key states both
        raise config.unsupported("another count of heads in its linear attention")
    writer.add_ssm_conv_kernel(taps)
    add_keys(writer, {"kda.head_dim": size})
    is_safe = bool(own.values) and own.get("safe_gate", bool, True)
    bound = sizes.values.get("gate_lower_bound", _USUAL_BOUND if is_safe else None)
    if bound is not None:
        if type(bound) not in (int, float) or not -1e30 < bound < 0:
            raise config.damaged("'gate_lower_bound' should be a negative number")
        add_keys(writer, {"kda.gate_lower_bound": float(bound)})
    inner, width = heads * size, model.width
    slots = {
        "ssm_beta": Slot((heads, width), "self_attn.b_proj.weight"),
        "ssm_a": Slot((heads,), "self_attn.A_log", "", adjust=decay_rate),
        "ssm_dt": Slot((inner,), "self_attn.dt_bias", "bias"),
        "ssm_norm": model.norm("self_attn.o_norm", size),
        "attn_output": Slot((width, inner), "self_attn.o_proj.weight"),
    }
    for role in "qkv":
        slots[f"attn_{role}"] = Slot((inner, width), f"self_attn.{role}_proj.weight")
        slots[f"ssm_conv1d_{role}"] = Slot(
            (inner, 1, taps), f"self_attn.{role}_conv1d.weight", rows=[range(inner)]
        )
    for role in "fg":
        slots[f"ssm_{role}_a"] = Slot((size, width), f"self_attn.{role}_a_proj.weight")
        slots[f"ssm_{role}_b"] = Slot((inner, size), f"self_attn.{role}_b_proj.weight")
    return in_block(slots)


_DEFAULTS = DEFAULTS | {
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "swiglu_limit": 10.0,
    "linear_lower_bound": _USUAL_BOUND,
}
_CLASSES = ("Glm5NextForConditionalGeneration",)
FAMILIES = [Family(_CLASSES, ("glm5_next", "glm5_next_text"), _describe, _DEFAULTS, ("glm4",))]
