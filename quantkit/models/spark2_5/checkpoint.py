"""Spark-X2.5."""

from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import NO_BIASES, Neutral, layer_kinds, read_decoder
from quantkit.models.mapping.rope import GLOBAL, LOCAL, add_rope, ropes_by_kind
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slot, TensorMap

_NEUTRAL: Neutral = {
    "hidden_act": ("gelu",),
    "gate_attn_act_mode": ("sigmoid",),
    "headwise_attn_output_gate": (True,),
}


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES | _NEUTRAL)
    model = read_decoder(config, handles=("hidden_act", "sliding_window"))
    model.add_to(writer)
    writer.add_sliding_window(config.get("sliding_window", int))
    kinds = config.get("layer_types", list)
    writer.add_sliding_window_pattern(layer_kinds(config, kinds, {LOCAL: True, GLOBAL: False}))
    rope = add_rope(
        ropes_by_kind(config, writer, model.key_size), writer, model.key_size, may_be_partial=True
    )
    rope.require_neutral({"rope_type": ("default",)})  # readers would scale the windowed blocks too

    block = model.norms() | model.fused_qkv("self_attn.q_k_v_proj") | model.feed_forward()
    block[MODEL_TENSOR.ATTN_GATE] = Slot((model.heads, model.width), "self_attn.g_proj.weight")
    outer = model.outer()
    for slots, kind, name in (
        (block, MODEL_TENSOR.ATTN_OUT, "self_attn.out_proj.weight"),
        (outer, MODEL_TENSOR.TOKEN_EMBD, "embedding.weight"),
    ):
        slots[kind] = replace(slots[kind], source=(name, *slots[kind].sources))
    return TensorMap(model.blocks, model.vocab_size, outer, lambda _: block)


FAMILIES = [Family(("Spark2_5ForCausalLM",), ("spark2_5",), _describe, ships_code=True)]
