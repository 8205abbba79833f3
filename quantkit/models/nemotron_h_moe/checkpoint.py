"""Nemotron 3, whose experts have no gate and may work at less than the model's width."""

from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.experts import add_choice, add_experts
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import EXPERT, Presence, Slot, TensorMap
from quantkit.models.nemotron_h.checkpoint import DENSE, EXPERTS, NEMOTRON_H, block_kinds, nemotron_layout


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral({"mlp_bias": (False,)})
    if DENSE in block_kinds(config):
        raise config.unsupported("dense layers among layers of experts")
    experts = add_experts(config, writer, "n_routed_experts", "moe_intermediate_size")
    add_choice(config, writer, experts)
    shared, width = config.get("moe_shared_expert_intermediate_size", int), experts.width
    writer.add_expert_shared_feed_forward_length(shared)
    writer.add_expert_shared_count(config.get("n_shared_experts", int, 1))
    latent = config.count("moe_latent_size")

    def stack(name: str, *shape: int) -> Slot:
        return Slot(
            (experts.count, *shape), (f"mixer.experts.{EXPERT}.{name}.weight", f"mixer.experts.{name}")
        )

    slots = experts.choice_bias("mixer.gate.e_score_correction_bias", Presence.REQUIRED) | {
        MODEL_TENSOR.FFN_GATE_INP: Slot((experts.count, width), "mixer.gate.weight"),
        MODEL_TENSOR.FFN_UP_EXP: stack("up_proj", experts.hidden, latent or width),
        MODEL_TENSOR.FFN_DOWN_EXP: stack("down_proj", latent or width, experts.hidden),
        MODEL_TENSOR.FFN_UP_SHEXP: Slot((shared, width), "mixer.shared_experts.up_proj.weight"),
        MODEL_TENSOR.FFN_DOWN_SHEXP: Slot((width, shared), "mixer.shared_experts.down_proj.weight"),
    }
    if latent:
        writer.add_moe_latent_size(latent)
        slots[MODEL_TENSOR.MOE_LATENT_DOWN] = Slot((latent, width), "mixer.fc1_latent_proj.weight")
        slots[MODEL_TENSOR.MOE_LATENT_UP] = Slot((width, latent), "mixer.fc2_latent_proj.weight")
    return nemotron_layout(config, writer, experts.hidden, slots)


FAMILIES = [replace(NEMOTRON_H, describe=_describe, takes=lambda config: EXPERTS in block_kinds(config))]
