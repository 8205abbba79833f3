"""The text part of Qwen3-VL with experts."""

from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import read_decoder
from quantkit.models.mapping.experts import add_experts
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Part, TensorMap
from quantkit.models.qwen3vl.checkpoint import DEFAULTS, qwen3vl_layout


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral({"norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)})
    model = read_decoder(config, handles=("use_qk_norm", "num_local_experts"))
    experts = add_experts(config, writer, "num_experts", "moe_intermediate_size")
    slots, count, width, hidden = experts.routed(), experts.count, experts.width, experts.hidden
    # The publisher's stacks have each matrix transposed. As in transformers, only the shape tells.
    for kind, name, shape, first in (
        (MODEL_TENSOR.FFN_GATE_EXP, "gate_up", (count, width, 2 * hidden), 0),
        (MODEL_TENSOR.FFN_UP_EXP, "gate_up", (count, width, 2 * hidden), hidden),
        (MODEL_TENSOR.FFN_DOWN_EXP, "down", (count, hidden, width), 0),
    ):
        turned = Part(f"mlp.experts.{name}_proj", shape, first, transposed=True, of_columns=True)
        slots[kind] = replace(slots[kind], source=(*slots[kind].sources, turned))
    return qwen3vl_layout(config, writer, model, slots)


_DEFAULTS = DEFAULTS | {"num_experts_per_tok": 4}
FAMILIES = [Family(("Qwen3VLMoeForConditionalGeneration",), ("qwen3_vl_moe",), _describe, _DEFAULTS)]
