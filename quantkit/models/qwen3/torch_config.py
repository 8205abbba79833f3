"""transformers' Qwen3."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import (
    TorchModel,
    usual_model,
)


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    return usual_model(file, model, "qwen3")
