"""The configurations and tensors of the tiny checkpoints with recurrent layers, for `families.py`."""

_SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 288,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}


def named(class_name, model_type, **settings):
    return {"architectures": [class_name], "model_type": model_type, **settings}


_DELTA = _SIZES | {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,  # three to a key head, so that the reordering is not its own inverse
}
_M_ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
_QWEN35 = _DELTA | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "full_attention_interval": 2,
    "rope_parameters": _M_ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
_DENSE, _DRAFTS = {"intermediate_size": 96}, {"mtp_num_hidden_layers": 1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = _EXPERTS | {"shared_expert_intermediate_size": 64}
_VISION = {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8, "out_hidden_size": 64}
_LFM2 = _SIZES | {"num_hidden_layers": 3, "norm_eps": 1e-5, "rope_theta": 500.0, "conv_L_cache": 3}
_LFM2 |= {"layer_types": ["conv", "full_attention", "conv"], "tie_word_embeddings": True}
_MULTIPLIERS = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.6}
_GRANITE = _SIZES | _DENSE | _MULTIPLIERS | {"logits_scaling": 1.5, "rms_norm_eps": 1e-5, "rope_theta": 500.0}
_GRANITE |= {"num_hidden_layers": 3}
_GRANITE_4 = named("GraniteMoeHybridForCausalLM", "granitemoehybrid", **_GRANITE) | {
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 96,
    "mamba_expand": 2,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_n_groups": 2,
    "mamba_d_state": 16,
    "mamba_d_conv": 4,
}
_ALL_ATTEND = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
_GRANITE_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 32}
_NEMOTRON = named("NemotronHForCausalLM", "nemotron_h", **_SIZES, **_DENSE) | {
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "M-*M-",
    "head_dim": 32,
    "layer_norm_epsilon": 1e-5,
    "norm_eps": 1e-5,
    "mamba_num_heads": 12,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 16,
    "conv_kernel": 4,
    "time_step_limit": [0.0, float("inf")],
}
_NEMOTRON_MOE = _NEMOTRON | {
    "hybrid_override_pattern": "ME*ME",
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 32,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "n_group": 1,
    "topk_group": 1,
}
HYBRIDS = {
    "qwen35": named("Qwen3_5ForCausalLM", "qwen3_5_text", **_QWEN35, **_DENSE),
    "qwen35-vision-drafts": named(
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        text_config=_QWEN35 | _DENSE | _DRAFTS | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
        vision_config=_VISION,
        tie_word_embeddings=True,
    ),
    "qwen35moe-vision-drafts": named(
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe",
        text_config=_QWEN35 | _QWEN_EXPERTS | _DRAFTS | {"model_type": "qwen3_5_moe_text"},
        vision_config=_VISION,
    ),
    "qwen3next": named("Qwen3NextForCausalLM", "qwen3_next", **_DELTA, **_DENSE, **_QWEN_EXPERTS)
    | {"rope_theta": 500.0, "partial_rotary_factor": 0.25},
    "lfm2": named("Lfm2ForCausalLM", "lfm2", **_LFM2, block_ff_dim=120, block_auto_adjust_ff_dim=True)
    | {"block_ffn_dim_multiplier": 1.0, "block_multiple_of": 32},
    "lfm2moe": named("Lfm2MoeForCausalLM", "lfm2_moe", **_LFM2, **_DENSE, **_EXPERTS, num_dense_layers=1),
    "granite": named("GraniteForCausalLM", "granite", **_GRANITE),
    "granite-4": _GRANITE_4 | _ALL_ATTEND | {"tie_word_embeddings": True},
    "granitemoe-4": _GRANITE_4 | _ALL_ATTEND | _GRANITE_EXPERTS,
    "granitehybrid": _GRANITE_4,
    "granitehybrid-experts": _GRANITE_4 | _GRANITE_EXPERTS,
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON_MOE,
    "nemotron_h_moe-latent": _NEMOTRON_MOE | {"moe_latent_size": 32, "n_group": 4, "topk_group": 2},
}


def _within(module, shapes):
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _mlp(hidden, width=64, names=("gate_proj", "up_proj", "down_proj")):
    return _weights(**dict.fromkeys(names[:-1], (hidden, width)), **{names[-1]: (width, hidden)})


def _each_expert(count, shapes):
    return {f"experts.{expert}.{name}": shape for expert in range(count) for name, shape in shapes.items()}


def _attention(head, output="o_proj", gates=0):
    keys = (2 * head, 64)
    return _weights(q_proj=((4 + gates) * head, 64), k_proj=keys, v_proj=keys, **{output: (64, 4 * head)})


def _mamba(heads):
    inner, channels = 16 * heads, 16 * heads + 2 * 2 * 16
    shapes = _weights(
        in_proj=(inner + channels + heads, 64), conv1d=(channels, 1, 4), norm=(inner,), out_proj=(64, inner)
    )
    return shapes | {"conv1d.bias": (channels,)} | dict.fromkeys(("dt_bias", "A_log", "D"), (heads,))


def _qwen_block(config, attends):
    shapes = _weights(input_layernorm=(64,), post_attention_layernorm=(64,))
    if attends:
        shapes |= _within("self_attn", _attention(32, gates=4) | _weights(q_norm=(32,), k_norm=(32,)))
    else:
        inward = {"qkv": 160, "z": 96, "b": 6, "a": 6}
        inward = {"qkvz": 256, "ba": 12} if config["model_type"] == "qwen3_next" else inward
        mixer = {f"in_proj_{role}.weight": (rows, 64) for role, rows in inward.items()}
        mixer |= _weights(conv1d=(160, 1, 4), norm=(16,), out_proj=(64, 96)) | {
            "dt_bias": (6,),
            "A_log": (6,),
        }
        shapes |= _within("linear_attn", mixer)
    if "num_experts" not in config:
        return shapes | _within("mlp", _mlp(96))
    experts = _each_expert(4, _mlp(32))
    if config["model_type"] == "qwen3_5_moe_text":
        experts = {"experts.gate_up_proj": (4, 64, 64), "experts.down_proj": (4, 64, 32)}
    shared = _within("shared_expert", _mlp(64)) | _weights(gate=(4, 64), shared_expert_gate=(1, 64))
    return shapes | _within("mlp", experts | shared)


def _lfm2_block(config, layer):
    shapes, names = _weights(operator_norm=(64,), ffn_norm=(64,)), ("w1", "w3", "w2")
    if config["layer_types"][layer] == "conv":
        shapes |= _within("conv", _weights(in_proj=(192, 64), conv=(64, 1, 3), out_proj=(64, 64)))
    else:
        shapes |= _within(
            "self_attn", _attention(16, "out_proj") | _weights(q_layernorm=(16,), k_layernorm=(16,))
        )
    sparse = _each_expert(4, _mlp(32, names=names)) | {"gate.weight": (4, 64), "expert_bias": (4,)}
    is_dense = layer < config.get("num_dense_layers", 3)
    return shapes | _within("feed_forward", _mlp(96, names=names) if is_dense else sparse)


def _granite_block(config, layer):
    shapes = _weights(input_layernorm=(64,), post_attention_layernorm=(64,))
    if config["model_type"] == "granite":
        return shapes | _within("self_attn", _attention(16)) | _within("mlp", _mlp(96))
    is_mamba, shared = config["layer_types"][layer] == "mamba", config["shared_intermediate_size"]
    shapes |= _within("mamba", _mamba(8)) if is_mamba else _within("self_attn", _attention(16))
    if config["num_local_experts"]:
        experts = _weights(input_linear=(4, 192, 64), output_linear=(4, 64, 96))
        shapes |= _within("block_sparse_moe", experts | {"router.layer.weight": (4, 64)})
    return shapes | _within("shared_mlp", _weights(input_linear=(2 * shared, 64), output_linear=(64, shared)))


def _nemotron_block(config, layer):
    names, latent = ("up_proj", "down_proj"), config.get("moe_latent_size")
    sparse = _each_expert(8, _mlp(96, latent or 64, names)) | _within("shared_experts", _mlp(32, 64, names))
    sparse |= {"gate.weight": (8, 64), "gate.e_score_correction_bias": (8,)}
    sparse |= _weights(fc1_latent_proj=(latent, 64), fc2_latent_proj=(64, latent)) if latent else {}
    mixers = {"M": _mamba(12), "*": _attention(32), "-": _mlp(96, 64, names), "E": sparse}
    return _weights(norm=(64,)) | _within("mixer", mixers[config["hybrid_override_pattern"][layer]])


def hybrid_shapes(outer):
    config = outer.get("text_config", outer)
    kind, body, embedding, norm = config["model_type"], "model", "embed_tokens", "norm"
    layers, shapes = range(config["num_hidden_layers"]), {}
    if kind.startswith("qwen"):
        interval = config.get("full_attention_interval", 4)
        blocks = [_qwen_block(config, (layer + 1) % interval == 0) for layer in layers]
        if config.get("mtp_num_hidden_layers") or kind == "qwen3_next":
            head = _weights(fc=(64, 128), norm=(64,), pre_fc_norm_embedding=(64,), pre_fc_norm_hidden=(64,))
            shapes |= _within("mtp", head | _within("layers.0", _qwen_block(config, True)))
        if config is not outer:
            body, shapes["model.visual.merger.norm.weight"] = "model.language_model", (8,)
    elif kind.startswith("lfm2"):
        blocks, norm = [_lfm2_block(config, layer) for layer in layers], "embedding_norm"
    elif kind == "nemotron_h":
        blocks = [_nemotron_block(config, layer) for layer in layers]
        body, embedding, norm = "backbone", "embeddings", "norm_f"
    else:
        blocks = [_granite_block(config, layer) for layer in layers]
    shapes |= _within(body, _weights(**{embedding: (288, 64), norm: (64,)}))
    for layer, block in enumerate(blocks):
        shapes |= _within(f"{body}.layers.{layer}", block)
    return shapes if config["tie_word_embeddings"] else shapes | {"lm_head.weight": (288, 64)}
