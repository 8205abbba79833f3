"""The decoders of `tiny_decoders.py` against transformers: its checkpoints in the runtime, and back."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import quantkit
from quantkit.models import architectures
from quantkit.reference.decode import decode
from tests.convert.checkpoints import byte_level_tokenizer, edit_json, write_json
from tests.runtime.common import F16_CACHE_ERROR
from tests.tiny_decoders import DECODERS
from tests.torch.test_transformers import TOKENS, converted, load, logits_of, torch

transformers = pytest.importorskip("transformers")

IDS = [token % 270 for token in TOKENS]
SIZES = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 1),
}
KINDS = ["sliding_attention", "full_attention"]
WINDOWS = {"sliding_window": 7, "layer_types": KINDS}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 16.0, "original_max_position_embeddings": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
GEMMA4 = {**WINDOWS, "global_head_dim": 32, "final_logit_softcapping": 4.0}
SMALL_GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": [*KINDS, KINDS[0], *KINDS],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 288,
}
LARGE_GEMMA4 = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 48,
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [1, 2, 3, 4, 5, 6]}
LAGUNA_ROPES = {
    "full_attention": YARN | {"partial_rotary_factor": 0.5, "attention_factor": 1.0, "beta_fast": 2},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
VISION = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def ropes(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, **parameters}}


CHECKPOINTS = {
    "gemma2": ("gemma2", {**WINDOWS, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9}),
    "gemma4": ("gemma4_text", GEMMA4 | SMALL_GEMMA4),
    "gemma4-experts": ("gemma4_text", GEMMA4 | LARGE_GEMMA4),
    "gpt-oss": (
        "gpt_oss",
        {**WINDOWS, **ropes(**YARN, truncate=False), "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "mistral3": ("ministral3", ropes(**YARN, mscale=1.0, mscale_all_dim=0.7, llama_4_scaling_beta=0.4)),
    "phi3": (
        "phi3",
        {
            **ropes(**LONG_ROPE, partial_rotary_factor=0.75),
            "original_max_position_embeddings": 16,
            "sliding_window": 9,
        },
    ),
    "qwen2vl": ("qwen2_5_vl", ropes(mrope_section=[2, 3, 3])),
    "qwen3vl": ("qwen3_vl", ropes(mrope_section=[3, 3, 2])),
    "qwen3vlmoe": ("qwen3_vl_moe", ropes(mrope_section=[3, 3, 2]) | EXPERTS),
    "glm4": ("glm4", {}),
    "glm4moe": (
        "glm4_moe",
        {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
        | {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 1.5},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, **ropes()}),
    "laguna": (
        "laguna",
        {**WINDOWS, **EXPERTS, "num_attention_heads_per_layer": [6, 4], "rope_parameters": LAGUNA_ROPES}
        | {"shared_expert_intermediate_size": 32, "moe_routed_scaling_factor": 1.5},
    ),
    "muse-glimmer": (
        "muse_glimmer",
        {**WINDOWS, **ropes(), "output_multiplier": 0.7, "qk_scale_factor": 1.5},
    ),
}


def saved(folder, model_type, settings):
    """Writes a random model's checkpoint, and gives its logits."""
    arguments, kind = SIZES | settings, transformers.AutoModelForCausalLM
    if model_type.endswith(("vl", "vl_moe", "glimmer")):
        arguments, kind = (
            {"text_config": arguments, "vision_config": VISION},
            transformers.AutoModelForImageTextToText,
        )
        arguments |= {"out_hidden_size": 128, "projector_hidden_size": 32}
        arguments["vision_config"] = VISION | {"num_attention_heads": 2, "out_hidden_size": 64}
    model = kind.from_config(
        transformers.AutoConfig.for_model(model_type, **arguments), attn_implementation="eager"
    )
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1 and "bias" not in name:
            tensor.normal_(0, 64**-0.5)
        else:
            tensor.uniform_(0.2, 0.7 if "q_norm" in name or "bias" in name else 1.2)
    model.save_pretrained(folder)
    write_json(folder / "tokenizer.json", byte_level_tokenizer())
    with torch.no_grad():
        return logits_of(model.eval(), IDS)


def runtimes_logits(folder):
    return quantkit.load(converted(folder), backend="reference", context=256).logits(IDS)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_converted_checkpoint_gives_transformers_logits(name, tmp_path):
    want = saved(tmp_path, *CHECKPOINTS[name])
    assert want.std() > 0.5
    np.testing.assert_allclose(runtimes_logits(tmp_path), want, rtol=0, atol=F16_CACHE_ERROR / 2)
    assert quantkit.open(tmp_path / "m.gguf").architecture == name.removesuffix("-experts")


def test_qwen3vls_experts_may_be_stored_either_way_round(tmp_path):
    want, path = saved(tmp_path, *CHECKPOINTS["qwen3vlmoe"]), tmp_path / "model.safetensors"
    save_file(
        {n: w.swapaxes(1, 2).copy() if ".experts." in n else w for n, w in load_file(path).items()}, path
    )
    np.testing.assert_allclose(runtimes_logits(tmp_path), want, rtol=0, atol=F16_CACHE_ERROR / 2)


def test_gemma4_may_state_its_sizes_as_its_publisher_does(tmp_path):
    want = saved(tmp_path, *CHECKPOINTS["gemma4-experts"])
    assert json.loads((tmp_path / "config.json").read_bytes())["per_layer_config"]
    edit_json(
        tmp_path / "config.json", per_layer_config=None, global_head_dim=32, num_global_key_value_heads=1
    )
    np.testing.assert_allclose(runtimes_logits(tmp_path), want, rtol=0, atol=F16_CACHE_ERROR / 2)


def test_mxfp4_experts_keep_the_values_that_transformers_reads(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    saved(tmp_path, *CHECKPOINTS["gpt-oss"])
    weights, rng, want = load_file(tmp_path / "model.safetensors"), np.random.default_rng(0), {}
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, columns, rows = weights.pop(name).shape
        blocks = weights[f"{name}_blocks"] = rng.integers(
            0, 256, (experts, rows, columns // 32, 16), np.uint8
        )
        scales = weights[f"{name}_scales"] = rng.integers(115, 130, blocks.shape[:-1], np.uint8)
        values = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32)
        stem, values = f"blk.{name.split('.')[2]}.ffn_{{}}_exps.weight", values.numpy().swapaxes(1, 2)
        parts = {"down": values} if "down" in name else {"gate": values[:, ::2], "up": values[:, 1::2]}
        want |= {stem.format(role): part for role, part in parts.items()}
    save_file(weights, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    for recipe in ("BF16", "Q4_K_M"):
        (tmp_path / "m.gguf").unlink(missing_ok=True)
        tensors = quantkit.open(converted(tmp_path, recipe)).tensors
        for name, values in want.items():
            assert tensors[name].type == "MXFP4"
            np.testing.assert_array_equal(decode(tensors[name].data, tensors[name].ggml_type), values)


@pytest.mark.parametrize(
    "name", [n for n, case in DECODERS.items() if case.architecture in architectures("torch_config")]
)
def test_a_file_gives_the_runtimes_logits_in_transformers(name, tmp_path):
    path = DECODERS[name].write(tmp_path / "m.gguf")
    want = quantkit.load(path, backend="reference").logits(TOKENS[:24])
    np.testing.assert_allclose(logits_of(load(path), TOKENS[:24]), want, rtol=0, atol=F16_CACHE_ERROR)
