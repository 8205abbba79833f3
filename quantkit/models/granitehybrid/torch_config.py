"""transformers' GraniteMoeHybrid."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.granite import torch_config as granite
from quantkit.models.mapping.torch_model import (
    TorchModel,
    mamba2_fills,
    unsupported,
)
from quantkit.models.mixers import Mamba2


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    mamba = model.mixer
    assert isinstance(mamba, Mamba2)
    if mamba.inner_width % model.width:
        raise unsupported(file, "Mamba-2 layers whose width is no multiple of the model's")
    arguments = {
        "mamba_expand": mamba.inner_width // model.width,
        "mamba_n_heads": mamba.heads,
        "mamba_n_groups": mamba.groups,
        "mamba_d_state": mamba.state_size,
        "mamba_d_conv": mamba.taps,
    }
    return granite.describe(file, model).but(arguments, mamba2_fills("mamba"))
