"""The architectures of `tiny_mixtures.py` against transformers, by converting checkpoints that it saves."""

import json

import numpy as np
import pytest

import quantkit
from quantkit.reference.decode import decode
from tests.convert.checkpoints import byte_level_tokenizer, edit_json, write_json
from tests.mixture_runs import exact_logits
from tests.runtime.common import some_tokens
from tests.torch.test_transformers import converted, logits_of, torch

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {
    "vocab_size": 288,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "moe_intermediate_size": 32,
    "num_experts_per_tok": 2,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 1),
}
INDEXED = {"n_routed_experts": 4, "q_lora_rank": 32, "index_n_heads": 24, "index_head_dim": 16}
BALANCED = {"hc_sinkhorn_iters": 3, "hc_eps": 0.01, "swiglu_limit": 0.8}
GLM = {
    **INDEXED,
    "intermediate_size": 48,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "index_topk": 9,
    "indexer_types": ["full", "full", "shared"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
}
YARN = {
    "type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 32,
    "beta_slow": 1,
}
# As DeepSeek states them. transformers saves other keys.
DEEPSEEK = {
    **INDEXED,
    **BALANCED,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "compress_ratios": [0, 4, 128, 0],
    "num_hash_layers": 1,
    "rope_theta": 50.0,
    "compress_rope_theta": 200.0,
    "rope_scaling": YARN,
    "sliding_window": 5,
    "o_groups": 2,
    "o_lora_rank": 32,
    "index_topk": 3,
}
QWEN = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.25},
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 4,
    "shared_expert_intermediate_size": 32,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 16,
    "ple_layer_ids": [2],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 3,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
GLM_NEXT = {
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "linear_attn_config": {
        "num_heads": 4,
        "head_dim": 16,
        "short_conv_kernel_size": 3,
        "gate_lower_bound": -2.0,
    },
    "index_kpool": 3,
}
CHECKPOINTS = {
    "deepseek4": ("deepseek_v4", DEEPSEEK, 256),
    "qwen4exp": ("qwen4_exp_text", QWEN, 40),
    "glm5-next": ("glm5_next", GLM | BALANCED | GLM_NEXT, 40),
    "glm-dsa": ("glm_moe_dsa", GLM | {"qk_rope_head_dim": 8}, 40),
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}


def saved(folder, name):
    """Writes a random model's checkpoint, and gives some tokens and its logits."""
    model_type, settings, count = CHECKPOINTS[name]
    arguments, kind = json.loads(json.dumps(SIZES | settings)), transformers.AutoModelForCausalLM
    if name == "glm5-next":
        arguments = {"text_config": arguments, "vision_config": VISION | {"projection_intermediate_size": 32}}
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(
        transformers.AutoConfig.for_model(model_type, **arguments), attn_implementation="eager"
    )
    torch.manual_seed(0)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.random_(4)
        elif key.endswith("layer_multipliers"):  # only the checkpoint can tell
            tensor += 2
        elif tensor.is_floating_point() and tensor.ndim > 1:
            tensor.normal_(0, 1 if "embed" in key else tensor.shape[-1] ** -0.5)
        elif tensor.is_floating_point():
            tensor.uniform_(*((-2, 0) if key.endswith(("A_log", "dt_bias")) else (0.2, 1.2)))
    model.save_pretrained(folder)
    write_json(folder / "tokenizer.json", byte_level_tokenizer())
    tokens = some_tokens(count, vocabulary=270)
    tokens[9] = tokens[20] = tokens[21] = SIZES["eos_token_id"]
    with torch.no_grad():
        return tokens, logits_of(model.eval(), tokens)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_converted_checkpoint_gives_transformers_logits(name, tmp_path):
    tokens, want = saved(tmp_path, name)
    assert want.std() > 0.5
    np.testing.assert_allclose(exact_logits(path := converted(tmp_path), tokens), want, rtol=0, atol=2e-4)
    assert quantkit.open(path).architecture == name


def values_of(tensor):
    return decode(tensor.data, tensor.ggml_type)


def test_deepseeks_own_settings_and_types(tmp_path):
    """FP8 and MXFP4 beside `.scale`, and tensors that the text does not need."""
    saved(tmp_path, "deepseek4")
    plain = converted(tmp_path).rename(tmp_path / "plain.gguf")
    weights = safetensors.load_file(tmp_path / "model.safetensors")
    weights = {name.removeprefix("model."): weight for name, weight in weights.items()}
    levels, want = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), {}
    for name in [name for name in weights if ".experts." in name]:
        rows, columns = weights[name].shape
        codes, powers = torch.randint(16, (rows, columns)), torch.randint(120, 130, (rows, columns // 32))
        weights[name] = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
        weights[name.replace("weight", "scale")] = powers.to(torch.uint8).view(torch.float8_e8m0fnu)
        want[name] = torch.cat([levels, -levels])[codes] * 2.0 ** (powers.repeat_interleave(32, 1) - 127)
    codes = weights["layers.0.attn.wq_b.weight"] = weights["layers.0.attn.wq_b.weight"].to(
        torch.float8_e4m3fn
    )
    weights["layers.0.attn.wq_b.scale"] = torch.tensor([[0.5], [4]]).to(torch.float8_e8m0fnu)
    weights |= {name: torch.ones(4) for name in ("mtp.0.norm.weight", "layers.0.ffn.gate.bias")}
    safetensors.save_file(weights, tmp_path / "model.safetensors")
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [64, 64]}
    stated = {
        "architectures": ["DeepseekV4ForCausalLM"],
        "expert_dtype": "fp4",
        "quantization_config": scheme,
    }
    write_json(tmp_path / "config.json", SIZES | DEEPSEEK | stated)
    got, usual = quantkit.open(converted(tmp_path)), quantkit.open(plain)
    assert [
        key for key, value in usual.metadata.items() if "deepseek4." in key and got.metadata[key] != value
    ] == []
    down = got.tensors["blk.2.ffn_down_exps.weight"]
    assert (down.type, got.tensors["blk.0.ffn_gate_tid2eid.weight"].type) == ("MXFP4", "I32")
    np.testing.assert_array_equal(values_of(down)[3], want["layers.2.ffn.experts.3.w2.weight"])
    scaled = codes.float() * torch.tensor([0.5, 4]).repeat_interleave(64)[:, None]
    np.testing.assert_array_equal(values_of(got.tensors["blk.0.attn_q_b.weight"]), scaled)


def test_the_shards_of_qwens_table_may_share_an_fp8_scale(tmp_path):
    saved(tmp_path, "qwen4exp")
    weights = safetensors.load_file(tmp_path / "model.safetensors")
    shards = {name: weight.to(torch.float8_e4m3fn) for name, weight in weights.items() if ".shard_" in name}
    scale = {min(shards).replace("shard_0.weight", "weight_scale"): torch.tensor([0.375])}
    safetensors.save_file(weights | shards | scale, tmp_path / "model.safetensors")
    edit_json(
        tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}
    )
    table = quantkit.open(converted(tmp_path)).tensors["per_layer_token_embd.weight"]
    assert len(shards) == 3
    np.testing.assert_array_equal(
        values_of(table), torch.cat([shards[name].float() for name in sorted(shards)]) * 0.375
    )
