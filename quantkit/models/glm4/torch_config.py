"""transformers' Glm4, which rotates adjacent pairs as the file does."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import Fill, TorchModel, unsupported, usual_model


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    if model.rope.neox:
        raise unsupported(file, "the text model of a GLM that also sees images")
    layer = {
        **{f"self_attn.{role}_proj": Fill(f"attn_{role}") for role in "qk"},
        "post_self_attn_layernorm": Fill("post_attention_norm"),
        "post_mlp_layernorm": Fill("post_ffw_norm"),
        "mlp.gate_up_proj": Fill("ffn_up"),
    }
    arguments = {"partial_rotary_factor": 2 * len(model.rope.frequencies) / model.key_size}
    return usual_model(file, model, "glm4", any_heads=True).but(arguments, layer)
