"""LFM2 with experts."""

from gguf import ExpertGatingFuncType, GGUFWriter

from quantkit.models.lfm2.checkpoint import DEFAULTS, lfm2_layout
from quantkit.models.mapping.experts import add_experts
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Presence, TensorMap


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    # This architecture's readers take none of these from a key.
    config.require_neutral(
        {"use_expert_bias": (True,), "norm_topk_prob": (True,), "routed_scaling_factor": (1,)}
    )
    experts = add_experts(config, writer, "num_experts", "moe_intermediate_size")
    dense_blocks = config.count("num_dense_layers")
    writer.add_leading_dense_block_count(dense_blocks)
    writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)
    sparse = experts.routed("feed_forward", "w1 w3 w2")
    sparse |= experts.choice_bias("feed_forward.expert_bias", Presence.REQUIRED)
    return lfm2_layout(config, writer, sparse, dense_blocks)


_DEFAULTS = DEFAULTS | {"num_dense_layers": 2, "num_experts_per_tok": 4}
FAMILIES = [Family(("Lfm2MoeForCausalLM",), ("lfm2_moe",), _describe, _DEFAULTS, ("lfm2",), ships_code=True)]
