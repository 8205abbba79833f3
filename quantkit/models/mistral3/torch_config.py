"""transformers' Ministral3."""

from dataclasses import replace

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import TorchModel, stated_key, unsupported, usual_model
from quantkit.models.mistral3.graph import Mistral3


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    assert isinstance(model, Mistral3)
    if model.mixture:
        raise unsupported(file, "experts")
    # The frequencies are replaced later. This model type takes its other two settings only with YaRN.
    rope = {
        "rope_type": "yarn",
        "factor": stated_key(file, "context_length") / model.period,
        "rope_theta": 1e6,
    }
    growth = {"llama_4_scaling_beta": model.growth, "original_max_position_embeddings": model.period}
    built = usual_model(file, model, "ministral3").but({"rope_parameters": rope | growth})
    if stated_key(file, "rope.scaling.type") != "yarn":
        return replace(built, rope_arguments=growth | {"rope_type": "yarn", "factor": 1.0})
    if multiplier := stated_key(file, "rope.scaling.yarn_log_multiplier"):
        return replace(built, rope_arguments=growth | {"mscale": 1.0, "mscale_all_dim": multiplier})
    return replace(built, rope_arguments=growth)
