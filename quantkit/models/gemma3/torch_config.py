"""The text model of transformers' Gemma3."""

from dataclasses import replace

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import (
    Fill,
    TorchModel,
    stated_key,
    usual_model,
)


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    blocks = [model.rope_and_window(index) for index in range(model.layer_count)]
    kinds = ["sliding_attention" if window else "full_attention" for _, window in blocks]
    arguments = {
        "layer_types": kinds,
        "sliding_window": stated_key(file, "attention.sliding_window", stated_key(file, "context_length")),
        "query_pre_attn_scalar": round(model.score_scale**-2),
        "final_logit_softcapping": stated_key(file, "final_logit_softcapping"),
    }
    norms = {
        "post_attention_layernorm": Fill("post_attention_norm"),
        "pre_feedforward_layernorm": Fill("ffn_norm"),
        "post_feedforward_layernorm": Fill("post_ffw_norm"),
    }
    built = usual_model(file, model, "gemma3_text").but(arguments, norms)
    return replace(
        built.with_centred_norms("input_layernorm", "self_attn.q_norm", "self_attn.k_norm", *norms),
        rotations={f"{kind}_": rope for kind, (rope, _) in zip(kinds, blocks, strict=True)},
        embedding_scale=model.width**0.5,
    )
