"""Qwen3.5 and later with experts, beside a shared one that has a gate of its own."""

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import (
    Decoder,
    read_decoder,
)
from quantkit.models.mapping.experts import add_experts
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slot, Slots, TensorMap
from quantkit.models.qwen35.checkpoint import DEFAULTS, draft_blocks, qwen35_layout


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    return qwen35_layout(config, writer, *read_with_experts(config, writer))


def read_with_experts(config: Settings, writer: GGUFWriter) -> tuple[Decoder, Slots]:
    experts = add_experts(config, writer, "num_experts", "moe_intermediate_size")
    shared = config.get("shared_expert_intermediate_size", int)
    writer.add_expert_shared_feed_forward_length(shared)
    config = config.with_defaults({"intermediate_size": experts.hidden})
    model = read_decoder(config, handles=("use_qk_norm", "num_local_experts"))
    gate = Slot((model.width,), "mlp.shared_expert_gate.weight", source_shape=(1, model.width))
    return model, experts.routed() | experts.shared(shared, "mlp.shared_expert") | {
        MODEL_TENSOR.FFN_GATE_INP_SHEXP: gate
    }


_CLASSES = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
_DEFAULTS = DEFAULTS | {"num_experts_per_tok": 8}
FAMILIES = [
    Family(_CLASSES, ("qwen3_5_moe_text", "qwen3_5_moe"), _describe, _DEFAULTS, shown_by=draft_blocks)
]
