"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini."""

import math

import numpy as np
from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import NO_BIASES, read_decoder
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, TensorMap

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_TABLES = {MODEL_TENSOR.ROPE_FACTORS_LONG: "long_factor", MODEL_TENSOR.ROPE_FACTORS_SHORT: "short_factor"}


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES | {"lm_head_bias": (False,)})
    model = read_decoder(config, handles=("sliding_window",))
    if model.heads * model.key_size != model.width:  # llama.cpp takes the one for the other
        raise config.unsupported(f"head_dim = {model.key_size}")
    model.add_to(writer)
    writer.add_sliding_window(config.count("sliding_window"))
    rope = add_rope(config, writer, model.key_size, also=("longrope",), may_be_partial=True)
    if rope.get("rope_type", str) == "yarn":  # transformers takes it for an early name of LongRoPE
        raise rope.unsupported("RoPE scaling of type 'yarn'")
    tables = {}
    if rope.get("rope_type", str) == "longrope":
        original = rope.get(_ORIGINAL_CONTEXT, int)
        stretch = max(1.0, rope.get("factor", float, model.context / original))
        magnitude = math.sqrt(1 + math.log(stretch) / math.log(max(2, original)))
        writer.add_rope_scaling_orig_ctx_len(original)
        writer.add_rope_scaling_attn_factors(rope.get("attention_factor", float, magnitude))
        pairs = int(model.key_size * rope.get("partial_rotary_factor", float, 1.0)) // 2
        for kind, key in _TABLES.items():
            divisors = rope.get(key, list)
            if len(divisors) != pairs or not all(type(n) in (int, float) and 0 < n < 3e38 for n in divisors):
                raise rope.damaged(f"{key!r} should be {pairs} positive numbers")
            tables[kind] = np.array(divisors, np.float32)
    block = model.norms() | model.fused_qkv("self_attn.qkv_proj") | model.fused_feed_forward()
    return TensorMap(model.blocks, model.vocab_size, model.outer(), lambda _: block, tables)


_DEFAULTS = {"max_position_embeddings": 4096, _ORIGINAL_CONTEXT: 4096, "rms_norm_eps": 1e-5}
FAMILIES = [Family(("Phi3ForCausalLM",), ("phi3",), _describe, _DEFAULTS, ships_code=True)]
