"""transformers' Qwen3Next."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import (
    Fill,
    TorchModel,
    decay_logarithm,
)
from quantkit.models.qwen35.torch_config import delta_sizes, hybrid_model
from quantkit.models.qwen35moe.torch_config import with_experts


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    q, k, v, z = delta_sizes(file, model).by_role()
    is_joined = any(name.endswith(".ssm_in.weight") for name in file.tensors)  # as in the first files
    layer = {
        "linear_attn.in_proj_qkvz": Fill("ssm_in")
        if is_joined
        else Fill("attn_qkv attn_gate", q + k + v + z),
        "linear_attn.in_proj_ba": Fill("ssm_ba"),
        "linear_attn.conv1d": Fill("ssm_conv1d"),
        "linear_attn.dt_bias": Fill("ssm_dt.bias"),
        "linear_attn.A_log": Fill("ssm_a", adjust=decay_logarithm),
        "linear_attn.out_proj": Fill("ssm_out"),
    }
    return with_experts(file, model, hybrid_model(file, model, "qwen3_next").but({}, layer))
