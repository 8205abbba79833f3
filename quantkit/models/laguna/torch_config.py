"""transformers' Laguna."""

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import (
    Fill,
    TorchModel,
    deepseek_routing,
    unsupported,
    usual_model,
    with_windows,
)


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    arguments, layer = deepseek_routing(file, model)
    assert model.mixture
    router, layers = model.mixture.router, range(model.layer_count)
    by_head = {model.gate_width(index) == model.heads[index] for index in layers}
    if router.groups > 1 or not router.normalise or len(by_head) > 1 or len(set(model.kv_heads)) > 1:
        raise unsupported(file, "a kind of routing, or layers with different gates or KV heads")
    arguments |= {
        "num_attention_heads_per_layer": model.heads[: model.layer_count],
        "gating": "per-head" if True in by_head else "per-element",
        "mlp_layer_types": ["sparse" if model.mixture_of(index) else "dense" for index in layers],
        "num_experts": router.experts,
        "shared_expert_intermediate_size": model.mixture.shared_width,
        "moe_routed_scaling_factor": router.scale,
    }
    built = usual_model(file, model, "laguna", any_heads=True, any_sizes=True)
    return with_windows(built, model).but(arguments, layer | {"self_attn.g_proj": Fill("attn_gate")})
