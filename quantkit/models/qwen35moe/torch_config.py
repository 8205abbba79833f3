"""The text model of transformers' Qwen3_5Moe."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import (
    Fill,
    TorchModel,
    mlp_fills,
    plain_experts,
)
from quantkit.models.qwen35.torch_config import tiled_model


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    return with_experts(file, model, tiled_model(file, model, "qwen3_5_moe_text"))


def with_experts(file: GGUFFile, model: Decoder, built: TorchModel) -> TorchModel:
    assert model.mixture
    arguments = plain_experts(file, model, "num_experts") | {
        "moe_intermediate_size": model.mixture.width,
        "shared_expert_intermediate_size": model.mixture.shared_width,
    }
    shared = mlp_fills("mlp.shared_expert", "_shexp") | {"mlp.shared_expert_gate": Fill("ffn_gate_inp_shexp")}
    return built.but(arguments, shared)
