"""Gemma 4: the text part of its checkpoints."""

from dataclasses import replace
from typing import Any

import numpy as np
from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import NO_BIASES, Decoder, Neutral, local_layers, read_decoder
from quantkit.models.mapping.experts import add_experts
from quantkit.models.mapping.rope import GLOBAL, LOCAL, add_rope, ropes_by_kind
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slot, Slots, TensorMap

_HANDLED = ("hidden_act", "final_logit_softcapping", "sliding_window", "use_bidirectional_attention")
_NEUTRAL: Neutral = {
    "hidden_activation": ("gelu_pytorch_tanh",),
    "use_bidirectional_attention": ("vision", False),
}
_OTHER_SENSES = ("vision_tower.", "vision_embedder.", "embed_vision.", "audio_tower.", "embed_audio.")


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES | _NEUTRAL)
    local = read_decoder(config, handles=_HANDLED)
    is_local = [*local_layers(config, lambda index: (index + 1) % 6 > 0)[:-1], False]  # as in transformers
    full = _full_attention(config, local, is_local)
    first_reader = local.blocks - config.count("num_kv_shared_layers")
    if first_reader < 1 or set(is_local[:first_reader]) != set(is_local):
        raise config.damaged("num_kv_shared_layers leaves some kind of layer without a cache")
    doubles = config.get("use_double_wide_mlp", bool, False)
    models = [
        replace(
            local if flag else full, hidden=local.hidden * (2 if doubles and index >= first_reader else 1)
        )
        for index, flag in enumerate(is_local)
    ]
    full.add_to(writer, models=models)
    writer.add_key_length_swa(local.key_size)
    writer.add_value_length_swa(local.key_size)
    writer.add_sliding_window(config.get("sliding_window", int))
    writer.add_sliding_window_pattern(is_local)
    writer.add_shared_kv_layers(local.blocks - first_reader)
    writer.add_final_logit_softcapping(config.get("final_logit_softcapping", float, 0.0))
    by_kind = ropes_by_kind(config, writer, local.key_size)
    rope = add_rope(by_kind, writer, full.key_size, also=("proportional",), may_be_partial=True)
    if rope.get("rope_type", str) != "proportional":
        raise config.unsupported("full attention whose RoPE is not proportional")
    turning = rope.get("partial_rotary_factor", float, 1.0) * full.key_size // 2
    divisors = np.where(np.arange(full.key_size // 2) < turning, np.float32(1), np.float32(1e30))

    outer, common = _per_layer_embeddings(config, writer, local)
    common |= local.four_norms() | {MODEL_TENSOR.LAYER_OUT_SCALE: Slot((1,), "layer_scalar")}
    if config.get("enable_moe_block", bool, False):
        common |= _experts(config, writer, local)
    shares_values = config.get("attention_k_eq_v", bool, False)

    def block(index: int) -> Slots:
        slots = common | models[index].attention() | models[index].head_norms() | models[index].feed_forward()
        absent = [MODEL_TENSOR.ATTN_V] if shares_values and not is_local[index] else []
        if index >= first_reader:
            absent = [MODEL_TENSOR.ATTN_K, MODEL_TENSOR.ATTN_V, MODEL_TENSOR.ATTN_K_NORM]
        return {kind: slot for kind, slot in slots.items() if kind not in absent}

    readers = range(first_reader, local.blocks)
    unused = (*_OTHER_SENSES, *(f"layers.{n}.self_attn.{role}_" for n in readers for role in "kv"))
    computed = {MODEL_TENSOR.ROPE_FREQS: divisors}
    return TensorMap(local.blocks, local.vocab_size, local.outer() | outer, block, computed, unused)


def _full_attention(config: Settings, local: Decoder, is_local: list[bool]) -> Decoder:
    """Its sizes have keys of their own, or stand under each such layer's number."""
    own: dict[str, Any] = {"head_dim": config.get("global_head_dim", int, 512)}
    if config.get("attention_k_eq_v", bool, False):
        own["num_key_value_heads"] = config.get("num_global_key_value_heads", int, local.kv_heads)
    if (listed := config.get("per_layer_config", dict, None)) is not None:
        by_layer = {key.lstrip("0") or "0": value for key, value in listed.items() if value}
        own = by_layer.get(str(local.blocks - 1), {})
        alike = {str(index): own for index, flag in enumerate(is_local) if own and not flag}
        if by_layer != alike or not isinstance(own, dict) or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.unsupported("a per_layer_config beyond the head sizes of full attention")
    return read_decoder(config.changed(own), handles=_HANDLED)


def _per_layer_embeddings(config: Settings, writer: GGUFWriter, model: Decoder) -> tuple[Slots, Slots]:
    """The tensors outside the blocks, and those in each."""
    writer.add_embedding_length_per_layer_input(size := config.count("hidden_size_per_layer_input"))
    if not size:
        return {}, {}
    every, width = size * model.blocks, model.width
    return {
        MODEL_TENSOR.PER_LAYER_TOKEN_EMBD: Slot((model.vocab_size, every), "embed_tokens_per_layer.weight"),
        MODEL_TENSOR.PER_LAYER_MODEL_PROJ: Slot((every, width), "per_layer_model_projection.weight"),
        MODEL_TENSOR.PER_LAYER_PROJ_NORM: model.norm("per_layer_projection_norm", size),
    }, {
        MODEL_TENSOR.PER_LAYER_INP_GATE: Slot((size, width), "per_layer_input_gate.weight"),
        MODEL_TENSOR.PER_LAYER_PROJ: Slot((width, size), "per_layer_projection.weight"),
        MODEL_TENSOR.PER_LAYER_POST_NORM: model.norm("post_per_layer_input_norm"),
    }


def _experts(config: Settings, writer: GGUFWriter, model: Decoder) -> Slots:
    usual_names = {"num_experts_per_tok": config.get("top_k_experts", int)}
    hidden_key = (
        "expert_intermediate_size" if "expert_intermediate_size" in config.values else "moe_intermediate_size"
    )
    experts = add_experts(config.changed(usual_names), writer, "num_experts", hidden_key)
    count, width, hidden = experts.count, model.width, experts.hidden
    router_scale, expert_scales = Slot((width,), "router.scale"), Slot((count,), "router.per_expert_scale")
    return {
        MODEL_TENSOR.FFN_GATE_INP: Slot((count, width), "router.proj.weight", beside={"scale": router_scale}),
        MODEL_TENSOR.FFN_GATE_UP_EXP: Slot((count, 2 * hidden, width), "experts.gate_up_proj"),
        MODEL_TENSOR.FFN_DOWN_EXP: Slot(
            (count, width, hidden), "experts.down_proj", beside={"scale": expert_scales}
        ),
        MODEL_TENSOR.FFN_PRE_NORM_2: model.norm("pre_feedforward_layernorm_2"),
        MODEL_TENSOR.FFN_POST_NORM_1: model.norm("post_feedforward_layernorm_1"),
        MODEL_TENSOR.FFN_POST_NORM_2: model.norm("post_feedforward_layernorm_2"),
    }


_DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "rope_parameters": {
        LOCAL: {"rope_theta": 1e4},
        GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
FAMILIES = [
    Family(
        ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
        ("gemma4_text", "gemma4"),
        _describe,
        _DEFAULTS | {"hidden_size_per_layer_input": 256},
        ("gemma4",),
    ),
    Family(
        ("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"),
        ("gemma4_unified_text", "gemma4_unified"),
        _describe,
        _DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024},
        ("gemma4",),
    ),
]
