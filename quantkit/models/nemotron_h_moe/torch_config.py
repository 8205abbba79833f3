"""transformers' NemotronH, with experts."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import (
    Fill,
    TorchModel,
    mlp_fills,
    unsupported,
)
from quantkit.models.nemotron_h import torch_config as nemotron_h


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    mixtures = set(filter(None, map(model.mixture_of, range(model.layer_count))))
    if len(mixtures) != 1:
        raise unsupported(file, "layers of different sizes")
    (mixture,) = mixtures
    router = mixture.router
    arguments = {
        "n_routed_experts": router.experts,
        "num_experts_per_tok": router.used,
        "moe_intermediate_size": mixture.width,
        "moe_shared_expert_intermediate_size": mixture.shared_width,
        "moe_latent_size": mixture.latent_width or None,
        "n_group": router.groups,
        "topk_group": router.groups_used,
        "norm_topk_prob": router.normalise,
        "routed_scaling_factor": router.scale,
    }
    layer = {
        "mixer.gate": Fill("ffn_gate_inp"),
        "mixer.gate.e_score_correction_bias": Fill("exp_probs_b.bias"),
        "mixer.experts": Fill("ffn_up_exps ffn_down_exps"),
        "mixer.fc1_latent_proj": Fill("ffn_latent_down"),
        "mixer.fc2_latent_proj": Fill("ffn_latent_up"),
        **mlp_fills("mixer.shared_experts", "_shexp"),
    }
    return nemotron_h.describe(file, model).but(arguments, layer)
