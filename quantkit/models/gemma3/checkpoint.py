"""Gemma 3, and the text part of its checkpoints that also see images."""

import math

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import NO_BIASES, Decoder, plus_one, read_decoder
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slots, TensorMap

_USUAL_PERIOD = 6
_BLOCKS_OF_27B = 62
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES | {"hidden_activation": ("gelu_pytorch_tanh",)})
    model = read_decoder(config, handles=("hidden_act", "final_logit_softcapping", "sliding_window"))
    model.add_to(writer)
    if cap := config.get("final_logit_softcapping", float, None):
        writer.add_final_logit_softcapping(cap)
    _add_windows(config, writer, model.blocks)
    _add_ropes(config, writer, model.key_size)

    outer = model.outer()
    outer[MODEL_TENSOR.OUTPUT_NORM] = plus_one(model.norm("norm"))
    block = _norms(config, model) | model.attention() | model.feed_forward()
    vision = ("vision_tower.", "multi_modal_projector.")
    return TensorMap(model.blocks, model.vocab_size, outer, lambda _: block, unused=vision)


def _norms(config: Settings, model: Decoder) -> Slots:
    # No key holds the scale of the scores, so any other than the one that readers assume goes into Q's norm.
    assumed = model.width // model.heads if model.blocks == _BLOCKS_OF_27B else model.key_size
    correction = math.sqrt(assumed / config.get("query_pre_attn_scalar", float))
    return {
        MODEL_TENSOR.ATTN_NORM: plus_one(model.norm("input_layernorm")),
        MODEL_TENSOR.ATTN_Q_NORM: plus_one(model.norm("self_attn.q_norm", model.key_size), correction),
        MODEL_TENSOR.ATTN_K_NORM: plus_one(model.norm("self_attn.k_norm", model.key_size)),
        MODEL_TENSOR.ATTN_POST_NORM: plus_one(model.norm("post_attention_layernorm")),
        MODEL_TENSOR.FFN_NORM: plus_one(model.norm("pre_feedforward_layernorm")),
        MODEL_TENSOR.FFN_POST_NORM: plus_one(model.norm("post_feedforward_layernorm")),
    }


def _add_windows(config: Settings, writer: GGUFWriter, blocks: int) -> None:
    period = config.get("sliding_window_pattern", int, _USUAL_PERIOD)
    if (kinds := config.get("layer_types", list, None)) is not None:
        period = kinds.index(_GLOBAL) + 1 if _GLOBAL in kinds else max(blocks + 1, _USUAL_PERIOD)
        regular = [_LOCAL if (block + 1) % period else _GLOBAL for block in range(len(kinds))]
        if kinds != regular or len(kinds) != blocks:
            raise config.unsupported("layer_types in which full attention does not come at even steps")
    if period > 1:
        writer.add_sliding_window(config.get("sliding_window", int))
        if period != _USUAL_PERIOD:
            writer.add_sliding_window_pattern(period)


def _add_ropes(config: Settings, writer: GGUFWriter, head_size: int) -> None:
    """Only the global blocks are scaled."""
    parameters = config.section("rope_parameters")
    parameters.require_neutral(dict.fromkeys(parameters.values.keys() - {_LOCAL, _GLOBAL}, ()))
    add_rope(config.changed({"rope_parameters": parameters.get(_GLOBAL, dict, {})}), writer, head_size)
    local = parameters.section(_LOCAL)
    local.require_neutral({"rope_type": ("default",), "type": ("default",)})
    base = config.get("rope_local_base_freq", float, 10000.0)
    writer.add_rope_freq_base_swa(local.get("rope_theta", float, base))


# The larger models' config.json lists only what differs from these.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
FAMILIES = [
    Family(
        ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
        ("gemma3_text", "gemma3"),
        _describe,
        _DEFAULTS,
    )
]
