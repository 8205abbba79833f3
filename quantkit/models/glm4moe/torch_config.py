"""transformers' Glm4Moe."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import TorchModel, deepseek_routing, usual_model


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    arguments, layer = deepseek_routing(file, model)
    assert model.mixture
    mixture, router = model.mixture, model.mixture.router
    arguments |= {
        "partial_rotary_factor": 2 * len(model.rope.frequencies) / model.key_size,
        "use_qk_norm": model.qk_norm,
        "first_k_dense_replace": mixture.first_layer,
        "n_routed_experts": router.experts,
        "n_shared_experts": mixture.shared_width // mixture.width,
        "n_group": router.groups,
        "topk_group": router.groups_used,
        "norm_topk_prob": router.normalise,
        "routed_scaling_factor": router.scale,
    }
    return usual_model(file, model, "glm4_moe", any_heads=True).but(arguments, layer)
