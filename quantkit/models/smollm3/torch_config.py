"""transformers' SmolLM3."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import TorchModel, usual_model


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    rotates = [int(model.rope_and_window(index)[0] is model.rope) for index in range(model.layer_count)]
    return usual_model(file, model, "smollm3").but({"no_rope_layers": rotates})
