"""GLM-5 to 5.2, without the draft head: DeepSeek V3's layout, and an indexer."""

from dataclasses import replace

from gguf import GGUFWriter

from quantkit.models.deepseek2.checkpoint import describe_v3
from quantkit.models.mapping.draft_head import KEEPS_HEAD
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, TensorMap
from quantkit.models.mapping.sparse import add_glm_indexers, leading_count


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral({"indexer_rope_interleave": (True,)})
    dense = leading_count(config, "first_k_dense_replace", "dense", "sparse")
    plain = describe_v3(config.changed({"first_k_dense_replace": dense, KEEPS_HEAD: False}), writer)
    indexers = add_glm_indexers(config, writer)
    return replace(plain, block=lambda index: plain.block(index) | indexers[index])


DEFAULTS = {
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "rms_norm_eps": 1e-5,
    "num_nextn_predict_layers": 1,
}
FAMILIES = [Family(("GlmMoeDsaForCausalLM",), ("glm_moe_dsa",), _describe, DEFAULTS, ("glm4",))]
