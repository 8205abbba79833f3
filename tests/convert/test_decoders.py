"""Spark, which transformers lacks, and what the other recent decoders refuse. tests/torch has the rest."""

import numpy as np
import pytest

import quantkit
from quantkit.convert.checkpoint import Checkpoint
from quantkit.quantizer.recipes import RECIPES
from quantkit.reference.decode import decode
from tests.convert.checkpoints import CONFIG, byte_level_tokenizer, save_weights, write_json
from tests.runtime.common import some_tokens
from tests.tiny_decoders import DECODERS
from tests.tiny_models import YARN

SPARK = {
    "architectures": ["Spark2_5ForCausalLM"],
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 64,
    "vocab_size": 512,
    "rope_theta": None,
    "hidden_act": "gelu",
    "gate_attn_act_mode": "sigmoid",
    "headwise_attn_output_gate": True,
    "sliding_window": 13,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 30, "partial_rotary_factor": 1.0},
        "full_attention": {"rope_theta": 100, "partial_rotary_factor": 0.5},
    },
}
SPARK_NAMES = {
    "token_embd": "model.embedding",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_qkv": "self_attn.q_k_v_proj",
    "attn_gate": "self_attn.g_proj",
    "attn_output": "self_attn.out_proj",
    **{f"ffn_{role}": f"mlp.{role}_proj" for role in ("gate", "up", "down")},
}


def checkpoint(folder, config):
    write_json(folder / "config.json", {key: v for key, v in (CONFIG | config).items() if v is not None})
    write_json(folder / "tokenizer.json", byte_level_tokenizer())
    return Checkpoint(folder, "model")


def write_spark(folder):
    """Gives the GGUF file whose weights the checkpoint has."""
    path = DECODERS["spark2_5"].but(dict.fromkeys(YARN)).write(folder / "source.gguf")
    weights = {
        ".".join(SPARK_NAMES.get(part, part) for part in name.split(".")): decode(one.data, one.ggml_type)
        for name, one in quantkit.open(path).tensors.items()
    }
    save_weights(folder / "model.safetensors", weights)
    return path


def test_spark_converts_to_the_file_that_it_was_made_from(tmp_path):
    source = write_spark(tmp_path)
    checkpoint(tmp_path, SPARK).convert(tmp_path / "m.gguf", RECIPES["F32"])
    got, want = (
        quantkit.load(path, backend="reference").logits(some_tokens(20))
        for path in (tmp_path / "m.gguf", source)
    )
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("Gemma2ForCausalLM", {"layer_types": ["full_attention"] * 2}, "do not take turns"),
        ("Gemma4ForCausalLM", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("Gemma4ForCausalLM", {"num_kv_shared_layers": 1}, "without a cache"),
        ("Gemma4ForCausalLM", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("GptOssForCausalLM", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("Mistral3ForConditionalGeneration", {"text_config": {"model_type": "mistral4"}}, "mistral4"),
        (
            "Phi3ForCausalLM",
            {"head_dim": 8, "rope_scaling": {"type": "su", "long_factor": [1]}},
            "4 positive",
        ),
        ("SmolLM3ForCausalLM", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("LagunaForCausalLM", {"moe_router_logit_softcapping": 30.0}, "moe_router_logit_softcapping"),
        ("MuseGlimmerForConditionalGeneration", {"layer_rope_theta": [1e4, 1e4]}, "RoPE in other layers"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(tmp_path, name, config, message):
    with pytest.raises(quantkit.Error, match=message):
        checkpoint(tmp_path, {"architectures": [name], **config})
