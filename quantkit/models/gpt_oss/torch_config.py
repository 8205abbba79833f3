"""transformers' GptOss."""

from dataclasses import replace

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.gpt_oss.graph import CLAMPED_GATED
from quantkit.models.mapping.torch_model import (
    GATED_EXPERTS,
    Fill,
    TorchModel,
    plain_experts,
    require_one_rope,
    usual_model,
    with_windows,
)


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    require_one_rope(file, model)
    assert model.mixture
    arguments = plain_experts(file, model, "num_local_experts") | {"intermediate_size": model.mixture.width}
    layer = {
        "self_attn.sinks": Fill("attn_sinks.weight"),
        "mlp.router": Fill("ffn_gate_inp"),
        "mlp.router.bias": Fill("ffn_gate_inp.bias"),
        "mlp.experts": replace(GATED_EXPERTS, activation=CLAMPED_GATED),
    }
    return with_windows(usual_model(file, model, "gpt_oss"), model, one_rope=True).but(arguments, layer)
