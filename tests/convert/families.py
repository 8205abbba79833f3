"""A tiny random checkpoint of each family, under the tensor names that its publisher uses."""

import json

import numpy as np

from tests.convert.checkpoints import TEMPLATE, byte_level_tokenizer, write_json
from tests.convert.hybrids import HYBRIDS, hybrid_shapes, named

TOKENS = np.random.default_rng(0).integers(5, 264, 48)
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 288,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}


_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN3_MOE = named("Qwen3MoeForCausalLM", "qwen3_moe", **_SIZES, head_dim=32, norm_topk_prob=True) | {
    "num_experts": 12,  # so that names sort otherwise than numbers
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
_GEMMA = _SIZES | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "num_hidden_layers": 6}
_GEMMA |= {"rope_local_base_freq": 50.0, "tie_word_embeddings": True, "vocab_size": 265}
_GRANITE = _SIZES | _EXPERTS | {"attention_multiplier": 0.4, "embedding_multiplier": 3.0}
_GRANITE |= {"residual_multiplier": 0.6, "logits_scaling": 1.5, "tie_word_embeddings": True}
_DEEPSEEK = _SIZES | {
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
    "rope_scaling": _YARN | {"beta_fast": 32, "beta_slow": 1, "mscale": 0.707, "mscale_all_dim": 0.707},
}
_V2 = named(
    "DeepseekV2ForCausalLM", "deepseek_v2", **_DEEPSEEK, topk_method="greedy", n_group=1, topk_group=1
)
_V3 = named("DeepseekV3ForCausalLM", "deepseek_v3", **_DEEPSEEK, topk_method="noaux_tc") | {
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "n_group": 4,
    "topk_group": 2,
    "num_nextn_predict_layers": 1,
}
_LING = named("BailingMoeV2ForCausalLM", "bailing_moe", **_SIZES, head_dim=16, use_qk_norm=True) | {
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "num_shared_experts": 1,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "score_function": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "n_group": 4,
    "topk_group": 2,
}
FAMILIES = {
    "mixtral": named("MixtralForCausalLM", "mixtral", **_SIZES, **_EXPERTS),
    "qwen2": named("Qwen2ForCausalLM", "qwen2", **_SIZES, sliding_window=16, rope_scaling=_YARN),
    "qwen3": named("Qwen3ForCausalLM", "qwen3", **_SIZES, head_dim=32) | {"tie_word_embeddings": True},
    "qwen3moe": _QWEN3_MOE,
    "qwen3moe-fp8": _QWEN3_MOE | {"quantization_config": FP8},
    "gemma3": named("Gemma3ForCausalLM", "gemma3_text", **_GEMMA, final_logit_softcapping=5.0),
    "gemma3-unusual": named("Gemma3ForCausalLM", "gemma3_text", **_GEMMA)
    | {"query_pre_attn_scalar": 12, "layer_types": ["sliding_attention", "full_attention"] * 3},
    "gemma3-vision": named(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        text_config=_GEMMA
        | {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        vision_config={"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "image_size": 256},
    ),
    "granitemoe": named("GraniteMoeForCausalLM", "granitemoe", **_GRANITE),
    "granitemoe-shared": named(
        "GraniteMoeSharedForCausalLM", "granitemoeshared", **_GRANITE, shared_intermediate_size=32
    ),
    "deepseek-v2": _V2 | {"first_k_dense_replace": 0},
    "deepseek-v2-lite": _V2 | {"q_lora_rank": None},
    "deepseek-v3": _V3,
    "deepseek-v3-fp8": _V3 | {"quantization_config": FP8},
    "ling": _LING | {"rope_scaling": _YARN},
    "ling-predictor": _LING | {"num_nextn_predict_layers": 1},
    **HYBRIDS,
    "qwen35-fp8": HYBRIDS["qwen35"] | {"quantization_config": FP8},
    "qwen3next-fp8": HYBRIDS["qwen3next"] | {"quantization_config": FP8},
}
_HYBRID_TYPES = {config["model_type"] for config in HYBRIDS.values()}


def _mlp(module, hidden, width, names=("gate_proj", "up_proj", "down_proj")):
    shapes = [(hidden, width), (hidden, width), (width, hidden)]
    return {f"{module}.{name}.weight": shape for name, shape in zip(names, shapes, strict=True)}


def _attention(config):
    kind, width, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim", width // heads)
    queries, keys = heads * head, config["num_key_value_heads"] * head
    if kind == "bailing_moe":
        shapes = {"query_key_value": (queries + 2 * keys, width), "dense": (width, queries)}
        shapes |= {"query_layernorm": (head,), "key_layernorm": (head,)}
        return {f"attention.{name}.weight": shape for name, shape in shapes.items()}
    if kind.startswith("deepseek"):
        rank, latent, values = config["q_lora_rank"], config["kv_lora_rank"], config["v_head_dim"]
        plain, rotated = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        queries = heads * (plain + rotated)
        shapes = {"q_a_proj": (rank, width), "q_a_layernorm": (rank,), "q_b_proj": (queries, rank)}
        shapes = shapes if rank else {"q_proj": (queries, width)}
        shapes |= {"kv_a_proj_with_mqa": (latent + rotated, width), "kv_a_layernorm": (latent,)}
        shapes |= {"kv_b_proj": (heads * (plain + values), latent), "o_proj": (width, heads * values)}
    else:
        shapes = {"q_proj": (queries, width), "k_proj": (keys, width), "v_proj": (keys, width)}
        shapes["o_proj"] = (width, queries)
    if kind.startswith(("qwen3", "gemma3")):
        shapes |= {"q_norm": (head,), "k_norm": (head,)}
    biases = {
        f"self_attn.{letter}_proj.bias": shapes[f"{letter}_proj"][:1] for letter in "qkv" if kind == "qwen2"
    }
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()} | biases


def _feed_forward(config, layer):
    kind, width = config["model_type"], config["hidden_size"]
    count = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts")
    if not count or layer < config.get("first_k_dense_replace", 0):
        return _mlp("mlp", config["intermediate_size"], width)
    hidden = config.get("moe_intermediate_size", config["intermediate_size"])
    if kind.startswith("granite"):
        shapes = {
            "block_sparse_moe.router.layer.weight": (count, width),
            "block_sparse_moe.input_linear.weight": (count, 2 * hidden, width),
            "block_sparse_moe.output_linear.weight": (count, width, hidden),
        }
        if shared := config.get("shared_intermediate_size"):
            shapes["shared_mlp.input_linear.weight"] = (2 * shared, width)
            shapes["shared_mlp.output_linear.weight"] = (width, shared)
        return shapes
    module, *names = ("block_sparse_moe", ("w1", "w3", "w2")) if kind == "mixtral" else ("mlp",)
    shapes = {f"{module}.gate.weight": (count, width)}
    for expert in range(count):
        shapes |= _mlp(f"{module}.experts.{expert}", hidden, width, *names)
    if shared := config.get(
        "moe_shared_expert_intermediate_size", hidden * config.get("n_shared_experts", 0)
    ):
        shapes |= _mlp("mlp.shared_experts", shared, width)
    if bias := {"deepseek_v3": "e_score_correction_bias", "bailing_moe": "expert_bias"}.get(kind):
        shapes[f"mlp.gate.{bias}"] = (count,)
    return shapes


def _shapes(config):
    if config["model_type"] in _HYBRID_TYPES:
        return hybrid_shapes(config)
    if "text_config" in config:
        text = {f"language_model.{name}": shape for name, shape in _shapes(config["text_config"]).items()}
        return text | {"multi_modal_projector.mm_input_projection_weight": (8, 64)}
    kind, width = config["model_type"], config["hidden_size"]
    table = (config["vocab_size"], width)
    embedding = "word_embeddings" if kind == "bailing_moe" else "embed_tokens"
    shapes = {f"model.{embedding}.weight": table, "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    for layer in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        block = _attention(config) | _feed_forward(config, layer)
        norms = ["input_layernorm", "post_attention_layernorm"]
        if kind == "gemma3_text":
            norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
        if layer >= config["num_hidden_layers"]:
            norms += ["enorm", "hnorm", "final_layernorm" if kind == "bailing_moe" else "shared_head.norm"]
            block["eh_proj.weight"] = (width, 2 * width)
        block |= {f"{name}.weight": (width,) for name in norms}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    return shapes


def family_weights(config):
    """FP8 matrices are uint8. RandomState's numbers, unlike Generator's, are the same in every NumPy."""
    rng, weights = np.random.RandomState(0), {}
    for name, shape in _shapes(config).items():
        if "quantization_config" in config and "_proj" in name:
            signs = 128 * rng.randint(0, 2, shape)
            weights[name] = (signs + rng.randint(0, 127, shape)).astype(np.uint8)  # every code but NaN
            blocks = -(-np.array(shape) // config["quantization_config"]["weight_block_size"])
            weights[f"{name}_scale_inv"] = rng.uniform(0.5, 1.5, blocks) / 100 / shape[-1] ** 0.5
        elif "norm" in name:
            is_centred = config["model_type"].startswith(("gemma", "qwen3_5", "qwen3_next"))
            weights[name] = rng.uniform(0.5, 1.5, shape) - (is_centred and "linear_attn" not in name)
        elif name.endswith("A_log"):  # from states that last a token or two to those that last the whole text
            weights[name] = rng.uniform(-4, 0.5, shape)
        else:
            weights[name] = rng.normal(0, shape[-1] ** -0.5 * (1 if "layers" in name else 2), shape)
    return {name: w if w.dtype == np.uint8 else w.astype(np.float32) for name, w in weights.items()}


def save_tensors(path, weights):
    """The safetensors package cannot write FP8 from NumPy."""
    entries, start = {}, 0
    for name, values in weights.items():
        dtype = "F32" if values.dtype == np.float32 else "F8_E8M0" if "scale" in name else "F8_E4M3"
        entries[name] = {
            "dtype": dtype,
            "shape": values.shape,
            "data_offsets": [start, start + values.nbytes],
        }
        start += values.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    data = b"".join(values.tobytes() for values in weights.values())
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def write_family(folder, name, **changes):
    """Return the weights. `changes` go into config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    config = FAMILIES[name] | changes
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", byte_level_tokenizer())
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", {**names, "chat_template": TEMPLATE})
    weights = family_weights(config)
    save_tensors(folder / "model.safetensors", weights)
    return weights
