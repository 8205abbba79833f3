"""Qwen3 with experts."""

from gguf import GGUFWriter

from quantkit.models.mapping.decoder import NO_BIASES, read_decoder
from quantkit.models.mapping.experts import add_experts
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, TensorMap
from quantkit.models.qwen2.checkpoint import DEFAULTS, qwen_layout


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES)
    config.require_neutral({"norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)})
    model = read_decoder(config, handles=("use_qk_norm", "num_local_experts"))
    experts = add_experts(config, writer, "num_experts", "moe_intermediate_size")
    return qwen_layout(config, writer, model, model.attention() | model.head_norms() | experts.routed())


_DEFAULTS = DEFAULTS | {"num_experts_per_tok": 8, "norm_topk_prob": False}
FAMILIES = [Family(("Qwen3MoeForCausalLM",), ("qwen3_moe",), _describe, _DEFAULTS)]
