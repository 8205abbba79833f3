"""The text model of transformers' Gemma4."""

from dataclasses import replace
from typing import Any

from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder
from quantkit.models.gemma4.graph import Gemma4
from quantkit.models.mapping.torch_model import (
    FOUR_NORMS,
    GATED_EXPERTS,
    Fill,
    TorchModel,
    plain_experts,
    unsupported,
    usual_model,
    with_windows,
)
from quantkit.reference.formulas import GELU_GATED

_LAYER = FOUR_NORMS | {
    "layer_scalar": Fill("layer_output_scale.weight"),
    "per_layer_input_gate": Fill("inp_gate"),
    "per_layer_projection": Fill("proj"),
    "post_per_layer_input_norm": Fill("post_norm"),
    "router.proj": Fill("ffn_gate_inp"),
    "router.scale": Fill("ffn_gate_inp.scale"),
    "router.per_expert_scale": Fill("ffn_down_exps.scale"),
    "experts": replace(GATED_EXPERTS, activation=GELU_GATED),
    "pre_feedforward_layernorm_2": Fill("pre_ffw_norm_2"),
    **{f"post_feedforward_layernorm_{n}": Fill(f"post_ffw_norm_{n}") for n in (1, 2)},
}
_BODY = {
    "embed_tokens_per_layer": Fill("per_layer_token_embd"),
    "per_layer_model_projection": Fill("per_layer_model_proj"),
    "per_layer_projection_norm": Fill("per_layer_proj_norm"),
}


def describe(file: GGUFFile, model: Decoder) -> TorchModel:
    assert isinstance(model, Gemma4)
    layers, is_local = range(model.layer_count), model.windows.is_local
    lacks_values = [f"blk.{n}.attn_v.weight" not in file.tensors for n in layers if n not in model.sources]
    if is_local[-1] or len(set(model.heads)) > 1 or not model.scales_output:
        raise unsupported(file, "a layout of blocks")
    if any(lacks_values) and lacks_values != [not flag for flag in is_local[: len(lacks_values)]]:
        raise unsupported(file, "a layout of attention's matrices")
    size = model.per_layer.size if model.per_layer else 0
    own = [{"head_dim": model.head_sizes[n], "num_key_value_heads": model.kv_heads[n]} for n in layers]
    arguments: dict[str, Any] = {
        **own[0],
        "per_layer_config": {index: sizes for index, sizes in enumerate(own) if sizes != own[0]},
        "intermediate_size": model.ffn_widths[0],
        "use_double_wide_mlp": model.ffn_widths[-1] == 2 * model.ffn_widths[0],
        "attention_k_eq_v": any(lacks_values),
        "num_kv_shared_layers": len(model.sources),
        "hidden_size_per_layer_input": size,
        "vocab_size_per_layer_input": model.vocabulary,
        "final_logit_softcapping": model.logit_cap or None,
    }
    if mixture := model.mixture:
        arguments |= {
            "enable_moe_block": True,
            "num_experts": mixture.router.experts,
            "top_k_experts": plain_experts(file, model, "")["num_experts_per_tok"],
            "moe_intermediate_size": mixture.width,
        }
    built = with_windows(usual_model(file, model, "gemma4_text", any_sizes=True), model).but(
        arguments, _LAYER
    )
    built = replace(built, rope_arguments={"rope_type": "proportional"})
    scales = {"embed_tokens_per_layer": size**0.5} if size else {}
    return replace(
        built, body=built.body | _BODY, embedding_scale=model.width**0.5, other_embedding_scales=scales
    )
