"""Checkpoints under the names of Nomic's own code, made from files that are held against libllama."""

import numpy as np
import pytest

import quantkit
from tests.convert.checkpoints import save_weights, write_json
from tests.embed.checkpoints import write_modules, write_word_piece
from tests.embed.models import TEXTS, VOCAB, WIDTH, write_encoder
from tests.rewriting import values_of

_BIASES = ("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias")
_DENSE = {
    "architectures": ["NomicBertModel"],
    "model_type": "nomic_bert",
    "auto_map": {"AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"},
    **{"n_layer": 2, "n_embd": WIDTH, "n_inner": WIDTH, "n_head": 4, "n_positions": 8192},
    **{"vocab_size": VOCAB, "type_vocab_size": 2, "layer_norm_epsilon": 1e-5, "max_trained_positions": 320},
    **{"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None},
    **dict.fromkeys(["causal", "prenorm", "parallel_block", "rotary_emb_interleaved", *_BIASES], False),
    "activation_function": "swiglu",
}
_EXPERTS = {"moe_every_n_layers": 2, "num_experts": 4, "moe_top_k": 2, "moe_normalize_expert_weights": False}
CONFIGS = {
    "nomic-bert": _DENSE,
    "nomic-bert-moe": _DENSE | _EXPERTS | dict.fromkeys(_BIASES, True) | {"activation_function": "gelu"},
}
_NAMES = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "emb_ln",
    "blk": "encoder.layers",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "attn_output_norm": "norm1",
    "layer_output_norm": "norm2",
    "ffn_gate": "mlp.fc12",
    "ffn_down": "mlp.fc2",
    "ffn_gate_inp": "mlp.router.layer",
}
_MIXTURE = "encoder.layers.1.mlp.experts."


def checkpoint_of(source, experts_bias=0.0, **settings):
    name, values = quantkit.open(source).architecture, values_of(source)
    (folder := source.parent / "checkpoint").mkdir()
    weights, names = {}, _NAMES | {"ffn_up": "mlp.fc11" if name == "nomic-bert" else "mlp.fc1"}
    if name == "nomic-bert-moe":
        weights[_MIXTURE + "mlp.w1"] = np.vstack(values.pop("blk.1.ffn_up_exps.weight"))
        weights[_MIXTURE + "mlp.w2"] = np.vstack(
            values.pop("blk.1.ffn_down_exps.weight").swapaxes(1, 2).copy()
        )
        weights[_MIXTURE + "bias"] = np.zeros(WIDTH, np.float32) + experts_bias
    weights |= {".".join(names.get(part, part) for part in key.split(".")): v for key, v in values.items()}
    save_weights(folder / "model.safetensors", weights)
    write_json(folder / "config.json", CONFIGS[name] | settings)
    write_word_piece(folder)
    write_modules(folder, "mean_tokens")
    return f"{folder}:F32"


def vectors(model):
    return quantkit.load(model, backend="reference").embed(TEXTS[:3])


@pytest.mark.parametrize("name", CONFIGS)
def test_it_converts_to_the_file_that_it_was_made_from(name, tmp_path):
    source = write_encoder(tmp_path / "m.gguf", name)
    checkpoint = checkpoint_of(source)
    assert quantkit.open(checkpoint).architecture == name
    converted = values_of(quantkit.open(checkpoint).path)
    for key, want in values_of(source).items():
        np.testing.assert_array_equal(converted[key], want)
    # Adding the experts' bias, even of 0, changes the order of a sum.
    np.testing.assert_allclose(vectors(checkpoint), vectors(source), rtol=0, atol=1e-6)


def test_the_experts_bias_is_added_once_to_their_sum(tmp_path):
    """Experts that give nothing are then a dense part that gives only its bias."""
    name, bias = "nomic-bert-moe", np.random.default_rng(0).normal(size=WIDTH).astype(np.float32)
    silent = {"blk.1.ffn_down_exps.weight": np.zeros((4, WIDTH, WIDTH), np.float32)}
    source = write_encoder(tmp_path / "m.gguf", name, tensors=silent)
    dense = dict.fromkeys(f"blk.1.ffn_{role}.weight" for role in ("gate_inp", "up_exps", "down_exps"))
    dense |= {f"blk.1.ffn_{role}.weight": np.zeros((WIDTH, WIDTH), np.float32) for role in ("up", "down")}
    keys = {f"{name}.moe_every_n_layers": 1}
    want = write_encoder(
        tmp_path / "dense.gguf", name, metadata=keys, tensors=dense | {"blk.1.ffn_down.bias": bias}
    )
    np.testing.assert_allclose(vectors(checkpoint_of(source, bias)), vectors(want), atol=1e-6)
    assert np.abs(vectors(source) - vectors(want)).max() > 0.01


@pytest.mark.parametrize("key", ["moe_normalize_expert_weights", "expert_choice_router", "prenorm"])
def test_what_would_change_the_vectors_is_refused(key, tmp_path):
    with pytest.raises(quantkit.Error, match=key):
        vectors(checkpoint_of(write_encoder(tmp_path / "m.gguf", "nomic-bert-moe"), **{key: True}))
