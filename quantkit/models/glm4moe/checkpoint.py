"""GLM-4.5 to 4.7."""

from dataclasses import replace

from gguf import GGUFWriter

from quantkit.models.mapping.decoder import read_decoder, stated
from quantkit.models.mapping.draft_head import head_if_stored, keeps_head, with_head
from quantkit.models.mapping.experts import add_experts, add_routing
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Presence, Slots, TensorMap


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    model = read_decoder(config, handles=("use_qk_norm", "num_local_experts"))
    replace(model, blocks=model.blocks + keeps_head(config)).add_to(writer)
    add_rope(config, writer, model.key_size, may_be_partial=True)
    experts = add_experts(config, writer, "n_routed_experts", "moe_intermediate_size")
    add_routing(config.changed({"scoring_func": "sigmoid"}), writer, experts, "scoring_func")
    writer.add_expert_shared_count(shared_count := config.get("n_shared_experts", int))
    sparse = experts.routed() | experts.shared(shared_count * experts.hidden)
    sparse |= experts.choice_bias("mlp.gate.e_score_correction_bias", Presence.REQUIRED)
    common = model.norms_around_attention() | model.attention(stated(config, "attention_bias"))
    if config.get("use_qk_norm", bool, False):
        common |= model.head_norms()
    dense_blocks = config.count("first_k_dense_replace")

    def block(index: int) -> Slots:
        return common | (model.feed_forward() if index < dense_blocks else sparse)

    return with_head(config, writer, model, block)


_DEFAULTS = {
    "max_position_embeddings": 131072,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
}
FAMILIES = [
    Family(("Glm4MoeForCausalLM",), ("glm4_moe",), _describe, _DEFAULTS, ("glm4",), shown_by=head_if_stored)
]
