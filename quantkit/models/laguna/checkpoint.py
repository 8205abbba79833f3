"""Poolside's Laguna."""

from dataclasses import replace

from gguf import MODEL_TENSOR, ExpertGatingFuncType, GGUFWriter

from quantkit.models.mapping.decoder import (
    NO_BIASES,
    Neutral,
    block_count,
    layer_kinds,
    local_layers,
    read_decoder,
)
from quantkit.models.mapping.experts import add_experts
from quantkit.models.mapping.rope import GLOBAL, LOCAL, RAMP, add_rope, ropes_by_kind
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slot, Slots, TensorMap

_NEUTRAL: Neutral = {
    "moe_apply_router_weight_on_input": (False,),
    "moe_router_logit_softcapping": (0,),
    "swa_attention_sink_enabled": (False,),
    "norm_topk_prob": (True,),
    "gating": (True, "per-head", "per-element"),
}
_BIAS_NAMES = ("mlp.experts.e_score_correction_bias", "mlp.gate.e_score_correction_bias")


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES | _NEUTRAL)
    handled = ("use_qk_norm", "num_local_experts", "sliding_window")
    model = read_decoder(config, handled)
    heads = config.get("num_attention_heads_per_layer", list, [model.heads] * block_count(config))
    if len(heads) != model.blocks:
        raise config.damaged(f"it lists the heads of {len(heads):,} layers, but has {model.blocks:,}")
    models = [read_decoder(config.changed({"num_attention_heads": count}), handled) for count in heads]
    model.add_to(writer, models=models)
    if any(is_local := local_layers(config, lambda _: False)):
        writer.add_sliding_window(config.get("sliding_window", int))
        writer.add_sliding_window_pattern(is_local)
    by_kind = ropes_by_kind(config, writer, model.key_size)
    add_rope(by_kind, writer, model.key_size, may_be_partial=True, handles=(*RAMP, "attention_factor"))

    kinds = config.get("mlp_layer_types", list, ["dense"] + ["sparse"] * (model.blocks - 1))
    is_sparse = layer_kinds(config, kinds, {"dense": False, "sparse": True})
    if is_sparse != sorted(is_sparse):
        raise config.unsupported("dense layers after those with experts")
    writer.add_leading_dense_block_count(is_sparse.count(False))
    sparse, by_value = _experts(config, writer), config.values.get("gating") == "per-element"

    def block(index: int) -> Slots:
        own = models[index]
        gate = Slot((own.heads * (own.key_size if by_value else 1), own.width), "self_attn.g_proj.weight")
        slots = own.norms() | own.attention() | own.head_norms() | {MODEL_TENSOR.ATTN_GATE: gate}
        return slots | (sparse if is_sparse[index] else own.feed_forward())

    return TensorMap(model.blocks, model.vocab_size, model.outer(), block)


def _experts(config: Settings, writer: GGUFWriter) -> Slots:
    experts = add_experts(config, writer, "num_experts", "moe_intermediate_size")
    writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)
    writer.add_expert_weights_norm(True)
    writer.add_expert_weights_scale(config.get("moe_routed_scaling_factor", float, 1.0))
    writer.add_expert_shared_feed_forward_length(hidden := config.get("shared_expert_intermediate_size", int))
    published, renamed = experts.shared(hidden, "mlp.shared_expert"), experts.shared(hidden)
    shared = {
        kind: replace(slot, source=slot.sources + renamed[kind].sources) for kind, slot in published.items()
    }
    bias = Slot((experts.count,), _BIAS_NAMES, suffix="bias")
    return experts.routed() | shared | {MODEL_TENSOR.FFN_EXP_PROBS_B: bias}


_DEFAULTS = {
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "num_experts_per_tok": 8,
    "rope_parameters": {
        LOCAL: {"rope_theta": 1e4},
        GLOBAL: {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
    },
}
FAMILIES = [Family(("LagunaForCausalLM",), ("laguna",), _describe, _DEFAULTS, ships_code=True)]
