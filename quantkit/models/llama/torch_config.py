"""transformers' Llama, or with experts its Mixtral."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import (
    TorchModel,
    plain_experts,
    usual_model,
)


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    if model.mixture:
        return usual_model(file, model, "mixtral").but(plain_experts(file, model, "num_local_experts"))
    return usual_model(file, model, "llama")
