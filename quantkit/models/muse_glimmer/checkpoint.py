"""The text part of Muse Glimmer."""

import numpy as np
from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import (
    NO_BIASES,
    Neutral,
    block_count,
    local_layers,
    plus_one,
    read_decoder,
)
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slot, TensorMap
from quantkit.models.muse_glimmer.graph import MuseGlimmer

_VISION = ("vision_tower.", "vision_adapter.", "vision_projection.", "perception_emb_norm.")


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    neutral: Neutral = {"hidden_activation": ("silu",), "post_norm_eps": (MuseGlimmer.post_norm_epsilon,)}
    config.require_neutral(NO_BIASES | neutral)
    model = read_decoder(config, handles=("use_qk_norm", "sliding_window", "final_logit_softcapping"))
    model.add_to(writer)
    add_rope(config, writer, model.key_size).require_neutral({"rope_type": ("default",)})
    usual = [(model.blocks - 1 - index) % 4 > 0 for index in range(block_count(config))]
    is_local = local_layers(config, usual.__getitem__)
    if list(map(bool, config.get("layer_rope_theta", list, usual))) != is_local:
        raise config.unsupported("RoPE in other layers than the windowed ones")
    writer.add_sliding_window(config.get("sliding_window", int))
    writer.add_sliding_window_pattern(is_local)
    writer.add_logit_scale(config.get("output_multiplier", float))
    writer.add_final_logit_softcapping(config.get("final_logit_softcapping", float))

    block = {kind: plus_one(norm) for kind, norm in model.four_norms().items()}
    block |= model.attention(adjacent_pairs=True) | model.feed_forward()
    block[MODEL_TENSOR.ATTN_GATE] = Slot(
        (model.heads * model.key_size, model.width), "self_attn.gate_proj.weight"
    )
    ones = np.ones(model.key_size, np.float32)  # the checkpoint's norms of Q and K have no weights
    gains = {
        MODEL_TENSOR.ATTN_Q_NORM: ones * config.get("qk_scale_factor", float),
        MODEL_TENSOR.ATTN_K_NORM: ones,
    }
    return TensorMap(model.blocks, model.vocab_size, model.outer(), lambda _: block, gains, _VISION)


_DEFAULTS = {
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "sliding_window": 2048,
    "final_logit_softcapping": 20.0,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
}
FAMILIES = [Family(("MuseGlimmerForConditionalGeneration",), ("muse_glimmer",), _describe, _DEFAULTS)]
