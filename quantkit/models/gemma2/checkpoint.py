"""Gemma 2."""

import math
from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.gemma2.graph import LAYERS_OF_27B
from quantkit.models.mapping.decoder import NO_BIASES, add_alternating_windows, plus_one, read_decoder
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, TensorMap

_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES | {"hidden_activation": ("gelu_pytorch_tanh",)})
    model = read_decoder(config, handles=("hidden_act", "sliding_window", *_CAPS))
    model.add_to(writer)
    add_rope(config, writer, model.key_size)
    add_alternating_windows(config, writer)
    writer.add_attn_logit_softcapping(config.get(_CAPS[0], float))
    writer.add_final_logit_softcapping(config.get(_CAPS[1], float))

    block = {kind: plus_one(norm) for kind, norm in model.four_norms().items()}
    block |= model.attention() | model.feed_forward()
    # No key holds the scale of the scores, so any other than the one that readers assume goes into Q.
    assumed = model.width // model.heads if model.blocks == LAYERS_OF_27B else model.key_size
    if (factor := math.sqrt(assumed / config.get("query_pre_attn_scalar", float))) != 1:
        block[MODEL_TENSOR.ATTN_Q] = replace(block[MODEL_TENSOR.ATTN_Q], adjust=lambda rows: rows * factor)
    outer = model.outer() | {MODEL_TENSOR.OUTPUT_NORM: plus_one(model.norm("norm"))}
    return TensorMap(model.blocks, model.vocab_size, outer, lambda _: block)


_DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
FAMILIES = [Family(("Gemma2ForCausalLM",), ("gemma2",), _describe, _DEFAULTS)]
