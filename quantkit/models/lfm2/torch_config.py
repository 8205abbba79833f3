"""transformers' Lfm2."""

from dataclasses import replace

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import (
    Fill,
    TorchModel,
    layer_types,
    stated_key,
    unsupported,
    usual_model,
)
from quantkit.models.mixers import ShortConv


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    assert isinstance(model.mixer, ShortConv)
    if stated_key(file, "attention.sliding_window"):
        raise unsupported(file, "a sliding window")
    arguments = {
        "layer_types": layer_types(model, "conv"),
        "norm_eps": model.epsilon,
        "conv_L_cache": model.mixer.taps,
        "block_auto_adjust_ff_dim": False,
    }
    layer = {
        "operator_norm": Fill("attn_norm"),
        "ffn_norm": Fill("ffn_norm"),
        "self_attn.out_proj": Fill("attn_output"),
        **{f"self_attn.{role}_layernorm": Fill(f"attn_{role}_norm") for role in "qk"},
        **{f"conv.{role}": Fill(f"shortconv.{role}") for role in ("in_proj", "conv", "out_proj")},
        "feed_forward.w1": Fill("ffn_gate"),
        "feed_forward.w3": Fill("ffn_up"),
        "feed_forward.w2": Fill("ffn_down"),
    }
    body = {"embed_tokens": Fill("token_embd"), "embedding_norm": Fill(model.output_norm)}
    return replace(usual_model(file, model, "lfm2").but(arguments, layer), body=body)
