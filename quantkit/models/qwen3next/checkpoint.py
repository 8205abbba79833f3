"""Qwen3-Next."""

from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.draft_head import KEEPS_HEAD
from quantkit.models.mapping.recurrent import DeltaSizes, convolution
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slot, TensorMap
from quantkit.models.qwen35.checkpoint import DEFAULTS, hybrid_layout
from quantkit.models.qwen35moe.checkpoint import read_with_experts


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    model, feed_forward = read_with_experts(config, writer)
    add_rope(config, writer, model.key_size, may_be_partial=True)
    delta, width = DeltaSizes.read(config), model.width
    delta.add_to(writer)
    q, k, v, z = delta.by_role()
    joined = Slot((), "linear_attn.in_proj_qkvz.weight", source_shape=(delta.channels + delta.values, width))
    mixer = {
        MODEL_TENSOR.ATTN_QKV: replace(joined, shape=(delta.channels, width), rows=q + k + v),
        MODEL_TENSOR.ATTN_GATE: replace(joined, shape=(delta.values, width), rows=z),
        MODEL_TENSOR.SSM_BETA_ALPHA: Slot((2 * delta.heads, width), "linear_attn.in_proj_ba.weight"),
        MODEL_TENSOR.SSM_CONV1D: convolution("linear_attn.conv1d", delta.channels, delta.taps),
    }
    drafts = config.get(KEEPS_HEAD, bool, False)
    return hybrid_layout(config, writer, model, mixer | delta.slots(width), feed_forward, drafts)


FAMILIES = [
    Family(("Qwen3NextForCausalLM",), ("qwen3_next",), _describe, DEFAULTS | {"num_experts_per_tok": 10})
]
