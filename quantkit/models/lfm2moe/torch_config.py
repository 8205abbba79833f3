"""transformers' Lfm2Moe."""

from dataclasses import replace

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.lfm2 import torch_config as lfm2
from quantkit.models.mapping.torch_model import (
    GATED_EXPERTS,
    Fill,
    TorchModel,
    plain_experts,
    unsupported,
)


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    mixture = model.mixture
    assert mixture
    if not mixture.router.sigmoid:
        raise unsupported(file, "a kind of expert layer")
    own = {"moe_intermediate_size": mixture.width, "num_dense_layers": mixture.first_layer}
    layer = {
        "feed_forward.gate": Fill("ffn_gate_inp"),
        "feed_forward.expert_bias": Fill("exp_probs_b.bias"),
        "feed_forward.experts": GATED_EXPERTS,
    }
    built = replace(lfm2.describe(file, model), model_type="lfm2_moe")
    return built.but(plain_experts(file, model, "num_experts") | own, layer)
