"""The text model of transformers' Qwen3_5."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.recurrent import DeltaSizes
from quantkit.models.mapping.torch_model import (
    Fill,
    TorchModel,
    decay_logarithm,
    layer_types,
    unsupported,
    usual_model,
)
from quantkit.models.mixers import DeltaNet


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    return tiled_model(file, model, "qwen3_5_text")


def tiled_model(file: GGUFFile, model: Decoder, model_type: str) -> TorchModel:
    """It puts the value heads back in the checkpoint's order."""
    delta = delta_sizes(file, model)
    heads, values = delta.tiled(1), delta.tiled(delta.size)
    channels = delta.tiled(delta.size, start=delta.channels - delta.values)
    layer = {
        "linear_attn.in_proj_qkv": Fill("attn_qkv", channels),
        "linear_attn.in_proj_z": Fill("attn_gate", values),
        "linear_attn.in_proj_b": Fill("ssm_beta", heads),
        "linear_attn.in_proj_a": Fill("ssm_alpha", heads),
        "linear_attn.conv1d": Fill("ssm_conv1d", channels),
        "linear_attn.dt_bias": Fill("ssm_dt.bias", heads),
        "linear_attn.A_log": Fill("ssm_a", heads, adjust=decay_logarithm),
        "linear_attn.out_proj": Fill("ssm_out", columns=values),
    }
    return hybrid_model(file, model, model_type).but({}, layer)


def hybrid_model(file: GGUFFile, model: Decoder, model_type: str) -> TorchModel:
    """All but what depends on the order of the value heads."""
    delta = delta_sizes(file, model)
    arguments = {
        "layer_types": layer_types(model),
        "partial_rotary_factor": 2 * len(model.rope.frequencies) / model.key_size,
        "linear_conv_kernel_dim": delta.taps,
        "linear_key_head_dim": delta.size,
        "linear_value_head_dim": delta.size,
        "linear_num_key_heads": delta.key_heads,
        "linear_num_value_heads": delta.heads,
    }
    built = usual_model(file, model, model_type, any_heads=True)
    return built.but(arguments, {"linear_attn.norm": Fill("ssm_norm")}).with_centred_norms(
        "input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"
    )


def delta_sizes(file: GGUFFile, model: Decoder) -> DeltaSizes:
    net = model.mixer
    assert isinstance(net, DeltaNet)
    if net.inner_width != net.heads * net.state_size or model.key_size != model.value_size:
        raise unsupported(file, "keys and values of different sizes")
    return DeltaSizes(net.groups, net.heads, net.state_size, net.taps)
