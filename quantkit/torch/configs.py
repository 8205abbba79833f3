"""The transformers configuration of a GGUF model, from what the runtime has read of its metadata."""

from collections.abc import Callable
from typing import Any

from quantkit.errors import UnsupportedError
from quantkit.format import GGUFFile
from quantkit.models.decoder import Decoder

_Described = tuple[str, dict[str, Any]]
"""A model_type and its arguments."""


def describe(file: GGUFFile, model: Decoder) -> _Described:
    if file.architecture not in _FAMILIES:
        raise _unsupported(file, f"the architecture {file.architecture}")
    layers = model.layer_count
    if any(
        len(set(counts[:layers])) > 1 or not counts[0]
        for counts in (model.heads, model.kv_heads, model.ffn_widths)
    ):
        raise _unsupported(file, "layers of different sizes")
    is_plain = 2 * len(model.rope.frequencies) == model.key_size == model.value_size
    if not is_plain and file.architecture != "deepseek2":
        raise _unsupported(file, "partly rotated heads, or keys and values of different sizes")
    router = model.mixture and model.mixture.router
    if router and file.architecture != "deepseek2" and (router.scale != 1 or router.groups > 1):
        raise _unsupported(file, "a kind of expert layer")
    model_type, own = _FAMILIES[file.architecture](file, model)
    return model_type, {
        "vocab_size": model.vocabulary,
        "hidden_size": model.width,
        "intermediate_size": model.ffn_widths[0],
        "num_hidden_layers": layers,
        "num_attention_heads": model.heads[0],
        "num_key_value_heads": model.kv_heads[0],
        "head_dim": 2 * len(model.rope.frequencies),
        "max_position_embeddings": _key(file, "context_length"),
        "rms_norm_eps": model.epsilon,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **own,
    }


def _key(file: GGUFFile, name: str, default: Any = None) -> Any:
    return file.metadata.get(f"{file.architecture}.{name}") or default


def _unsupported(file: GGUFFile, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{file.path} has {what}, for which transformers has no model. Use quantkit.load."
    )


def _experts(model: Decoder, count_key: str = "num_local_experts") -> dict[str, Any]:
    assert model.mixture
    return {count_key: model.mixture.router.experts, "num_experts_per_tok": model.mixture.router.used}


def _llama(file: GGUFFile, model: Decoder) -> _Described:
    return ("mixtral", _experts(model)) if model.mixture else ("llama", {})


def _qwen3moe(file: GGUFFile, model: Decoder) -> _Described:
    assert model.mixture
    own = {"moe_intermediate_size": model.mixture.width, "norm_topk_prob": model.mixture.router.normalise}
    return "qwen3_moe", _experts(model, "num_experts") | own


def _gemma3(file: GGUFFile, model: Decoder) -> _Described:
    windows = [model.rope_and_window(layer)[1] for layer in range(model.layer_count)]
    return "gemma3_text", {
        "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
        "sliding_window": _key(file, "attention.sliding_window", _key(file, "context_length")),
        "query_pre_attn_scalar": round(model.score_scale**-2),
        "final_logit_softcapping": _key(file, "final_logit_softcapping"),
    }


def _granitemoe(file: GGUFFile, model: Decoder) -> _Described:
    assert model.mixture
    own = _experts(model) | {
        "attention_multiplier": model.score_scale,
        "embedding_multiplier": _key(file, "embedding_scale", 1.0),
        "residual_multiplier": model.residual_scale,
        "logits_scaling": _key(file, "logit_scale"),
    }
    if shared := model.mixture.shared_width:
        return "granitemoeshared", own | {"shared_intermediate_size": shared}
    return "granitemoe", own


def _deepseek2(file: GGUFFile, model: Decoder) -> _Described:
    assert model.mixture
    mixture, router, rotated = model.mixture, model.mixture.router, 2 * len(model.rope.frequencies)
    if not mixture.shared_width or (not router.sigmoid and (router.normalise or mixture.biased)):
        raise _unsupported(file, "a kind of expert layer")
    own = _experts(model, "n_routed_experts") | {
        "num_key_value_heads": model.heads[0],
        "moe_intermediate_size": mixture.width,
        "n_shared_experts": mixture.shared_width // mixture.width,
        "first_k_dense_replace": mixture.first_layer,
        "n_group": router.groups,
        "topk_group": router.groups_used,
        "norm_topk_prob": router.normalise,
        "routed_scaling_factor": router.scale,
        "q_lora_rank": _key(file, "attention.q_lora_rank"),
        "kv_lora_rank": _key(file, "attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": model.key_size - rotated,
        "v_head_dim": model.value_size,
    }
    if router.sigmoid:
        return "deepseek_v3", own
    return "deepseek_v2", own | {"topk_method": "group_limited_greedy" if router.groups > 1 else "greedy"}


_FAMILIES: dict[str, Callable[[GGUFFile, Decoder], _Described]] = {
    "llama": _llama,
    "qwen2": lambda file, model: ("qwen2", {}),
    "qwen3": lambda file, model: ("qwen3", {}),
    "qwen3moe": _qwen3moe,
    "gemma3": _gemma3,
    "granitemoe": _granitemoe,
    "deepseek2": _deepseek2,
}
