"""transformers' Granite, GraniteMoe or GraniteMoeShared; for what those lack, its GraniteMoeHybrid."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import (
    GATED_EXPERTS,
    Fill,
    TorchModel,
    layer_types,
    plain_experts,
    stated_key,
    unsupported,
    usual_model,
)


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    mixture = model.mixture
    arguments = {
        "attention_multiplier": model.score_scale,
        "embedding_multiplier": stated_key(file, "embedding_scale", 1.0),
        "residual_multiplier": model.residual_scale,
        "logits_scaling": stated_key(file, "logit_scale", 1.0),
    }
    # Without experts, the hybrid's shared one is the whole feed-forward part.
    shared, suffix = (mixture.shared_width, "_shexp") if mixture else (model.ffn_widths[0], "")
    layer = {
        "block_sparse_moe.router": Fill("ffn_gate_inp"),
        "block_sparse_moe.experts": GATED_EXPERTS,
        "shared_mlp.input_linear": Fill(f"ffn_gate{suffix} ffn_up{suffix}"),
        "shared_mlp.output_linear": Fill(f"ffn_down{suffix}"),
    }
    model_type = "granite"
    if mixture:
        arguments |= plain_experts(file, model, "num_local_experts")
        model_type = "granitemoeshared" if shared else "granitemoe"
    if model.recurrent_layers or not model.has_rope:
        if not shared:
            raise unsupported(file, "experts without a shared one")
        model_type = "granitemoehybrid"
        arguments = {
            "num_local_experts": 0,
            "mamba_n_heads": 1,
            "layer_types": layer_types(model),
        } | arguments
        arguments["position_embedding_type"] = "rope" if model.has_rope else "nope"
    if shared and model_type != "granite":
        arguments["shared_intermediate_size"] = shared
    return usual_model(file, model, model_type).but(arguments, layer)
