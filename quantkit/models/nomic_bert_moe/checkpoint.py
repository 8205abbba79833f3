"""nomic-embed-text-v2-moe, which only Nomic's own code describes."""

import logging
from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.bert.checkpoint import affine
from quantkit.models.mapping.decoder import Neutral
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Part, Slot, Slots, TensorMap
from quantkit.models.nomic_bert.checkpoint import BIASES, CLASSES, MODEL_TYPES, PERIOD, encoder_of
from quantkit.models.nomic_bert_moe.graph import EXPERTS_BIAS

_NEUTRAL: Neutral = {
    **dict.fromkeys(BIASES, (True,)),
    **dict.fromkeys(("moe_normalize_expert_weights", "expert_choice_router", "num_shared_experts"), (False,)),
    "activation_function": ("gelu",),
    "ffn_div": (1,),
}


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(_NEUTRAL)
    model, layout = encoder_of(config, writer)
    width, hidden = model.width, model.hidden
    period, count = config.get(PERIOD, int), config.get("num_experts", int)
    writer.add_moe_every_n_layers(period)
    writer.add_expert_count(count)
    writer.add_expert_used_count(config.get("moe_top_k", int))
    usual = layout.block(0) | {
        MODEL_TENSOR.ATTN_QKV: affine("attn.Wqkv", 3 * width, width),
        MODEL_TENSOR.ATTN_OUT: affine("attn.out_proj", width, width),
    }
    dense: Slots = {
        MODEL_TENSOR.FFN_UP: affine("mlp.fc1", hidden, width),
        MODEL_TENSOR.FFN_DOWN: affine("mlp.fc2", width, hidden),
    }
    stacked = count * hidden, width
    down = Part("mlp.experts.mlp.w2", stacked, 0, transposed=True)
    experts: Slots = {
        MODEL_TENSOR.FFN_GATE_INP: Slot((count, width), "mlp.router.layer.weight"),
        MODEL_TENSOR.FFN_UP_EXP: Slot((count, hidden, width), "mlp.experts.mlp.w1", source_shape=stacked),
        MODEL_TENSOR.FFN_DOWN_EXP: Slot((count, width, hidden), down),
        f"blk.{{bid}}.{EXPERTS_BIAS}": Slot((width,), "mlp.experts.bias", suffix="bias"),
    }
    logging.getLogger("quantkit").warning(
        f"{config.path.parent} has a bias after its experts. quantkit keeps it, so llama.cpp will not load "
        "the file."
    )
    return replace(layout, block=lambda index: usual | (experts if index % period == 1 else dense))


FAMILIES = [Family(CLASSES, MODEL_TYPES, _describe, ships_code=True)]
