"""transformers' Phi3, with the table of frequencies that the file's whole context takes."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import Fill, TorchModel, stated_key, usual_model


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    arguments = {
        "partial_rotary_factor": 2 * len(model.rope.frequencies) / model.key_size,
        "sliding_window": stated_key(file, "attention.sliding_window"),
        "original_max_position_embeddings": stated_key(file, "context_length"),
    }
    layer = {"self_attn.qkv_proj": Fill("attn_q attn_k attn_v"), "mlp.gate_up_proj": Fill("ffn_up")}
    return usual_model(file, model, "phi3", any_heads=True).but(arguments, layer)
