"""transformers' Qwen3Moe."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import (
    TorchModel,
    plain_experts,
    usual_model,
)


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    assert model.mixture
    own = {"moe_intermediate_size": model.mixture.width, "norm_topk_prob": model.mixture.router.normalise}
    experts = plain_experts(file, model, "num_experts", always_normalises=False)
    return usual_model(file, model, "qwen3_moe").but(experts | own)
