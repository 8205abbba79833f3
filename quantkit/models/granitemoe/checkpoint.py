"""Granite with experts: Mixtral with four multipliers, fused matrices and perhaps a shared expert."""

from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.granite.checkpoint import (
    GRANITE_4,
    TOKENIZERS,
    attending_layers,
    granite_4_layout,
    read_granite,
    shared_mlp,
)
from quantkit.models.llama.checkpoint import llama_layout
from quantkit.models.mapping.experts import add_experts
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slots, TensorMap


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    return llama_layout(config, writer, read_granite(config, writer), _add_experts(config, writer))


def describe_sparse_4(config: Settings, writer: GGUFWriter) -> TensorMap:
    return granite_4_layout(config, writer, read_granite(config, writer), _add_experts(config, writer))


def _describe_4(config: Settings, writer: GGUFWriter) -> TensorMap:
    if config.values.get("position_embedding_type") != "rope":  # this architecture's readers always rotate
        raise config.unsupported("experts with neither RoPE nor Mamba-2")
    return describe_sparse_4(config, writer)


def _add_experts(config: Settings, writer: GGUFWriter) -> Slots:
    moe, experts = "block_sparse_moe", add_experts(config, writer, "num_local_experts", "intermediate_size")
    slots = experts.stacked(
        router=(f"{moe}.router.layer.weight", f"{moe}.router.weight"),
        gate_and_up=(f"{moe}.input_linear.weight", f"{moe}.experts.gate_up_proj"),
        down=(f"{moe}.output_linear.weight", f"{moe}.experts.down_proj"),
    )
    if shared := config.count("shared_intermediate_size"):
        writer.add_expert_shared_feed_forward_length(shared)
        kinds = (MODEL_TENSOR.FFN_GATE_SHEXP, MODEL_TENSOR.FFN_UP_SHEXP, MODEL_TENSOR.FFN_DOWN_SHEXP)
        slots |= zip(kinds, shared_mlp(shared, experts.width), strict=True)
    return slots


_CLASSES = ("GraniteMoeForCausalLM", "GraniteMoeSharedForCausalLM")
FAMILIES = [
    Family(_CLASSES, ("granitemoe", "granitemoeshared"), _describe, {"num_experts_per_tok": 2}, TOKENIZERS),
    replace(
        GRANITE_4,
        describe=_describe_4,
        takes=lambda config: all(attending_layers(config)) and config.count("num_local_experts") > 0,
    ),
]
