"""Granite MoE: Mixtral with four multipliers, fused matrices and perhaps a shared expert."""

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.llama.checkpoint import llama_layout
from quantkit.models.mapping.decoder import read_decoder
from quantkit.models.mapping.experts import add_experts
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Part, Slot, TensorMap


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    multipliers = {
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }
    model = read_decoder(config, handles=(*multipliers, "num_local_experts"))
    for key, add in multipliers.items():
        add(config.get(key, float, 1.0))

    moe = "block_sparse_moe"
    slots = add_experts(config, writer, "num_local_experts", "intermediate_size").stacked(
        router=(f"{moe}.router.layer.weight", f"{moe}.router.weight"),
        gate_and_up=(f"{moe}.input_linear.weight", f"{moe}.experts.gate_up_proj"),
        down=(f"{moe}.output_linear.weight", f"{moe}.experts.down_proj"),
    )
    if shared := config.count("shared_intermediate_size"):
        writer.add_expert_shared_feed_forward_length(shared)
        inward, both = (shared, model.width), ("shared_mlp.input_linear.weight", (2 * shared, model.width))
        slots[MODEL_TENSOR.FFN_GATE_SHEXP] = Slot(inward, Part(*both, 0))
        slots[MODEL_TENSOR.FFN_UP_SHEXP] = Slot(inward, Part(*both, shared))
        slots[MODEL_TENSOR.FFN_DOWN_SHEXP] = Slot(inward[::-1], "shared_mlp.output_linear.weight")
    return llama_layout(config, writer, model, slots)


FAMILIES = [
    Family(
        ("GraniteMoeForCausalLM", "GraniteMoeSharedForCausalLM"),
        ("granitemoe", "granitemoeshared"),
        _describe,
        {"num_experts_per_tok": 2},
        "refact",
    )
]
