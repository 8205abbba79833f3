import json
import tracemalloc

import numpy as np
import pytest

import quantkit
from quantkit.convert.checkpoint import Checkpoint, outlined
from quantkit.quantizer import source
from quantkit.quantizer.recipes import RECIPES
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.text.tokenizer import Tokenizer
from tests.convert.checkpoints import edit_json, write_json
from tests.convert.families import FAMILIES, FP8, TOKENS, save_tensors, write_family
from tests.convert.oracles import RECORD, fingerprint, sample
from tests.runtime.common import F16_CACHE_ERROR
from tests.text.test_pretokenizers import BYTES, LING, split, tokenizer_json

RECORDED = json.loads(RECORD.read_text(encoding="utf-8"))
IN_TRANSFORMERS = [name for name in FAMILIES if f"{name} logits" in RECORDED]


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model"


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_llama_cpp_computes_transformers_logits(name, model, convert, llama_cpp):
    write_family(model, name)
    got = sample(llama_cpp.logits(convert(model).path, TOKENS))
    limit = 1e-2 if "gemma" in name else 2e-4  # llama.cpp's GELU is a table of F16 values
    np.testing.assert_allclose(got, RECORDED[f"{name} logits"], atol=limit, rtol=0)


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_quantkit_computes_transformers_logits(name, model, convert):
    write_family(model, name)
    got = sample(quantkit.load(convert(model).path, backend="reference", context=64).logits(TOKENS))
    np.testing.assert_allclose(got, RECORDED[f"{name} logits"], atol=F16_CACHE_ERROR, rtol=0)


@pytest.mark.parametrize("name", ["ling", "ling-predictor"])
def test_llama_cpp_and_quantkit_agree_on_ling(name, model, convert, llama_cpp):
    write_family(model, name)
    path = convert(model).path
    got = quantkit.load(path, backend="reference", context=64).logits(TOKENS)
    np.testing.assert_allclose(got, llama_cpp.logits(path, TOKENS), atol=F16_CACHE_ERROR, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_file_has_the_keys_and_bytes_of_llama_cpps_converter(name, model, convert):
    write_family(model, name)
    keys, checksums = fingerprint(convert(model, "F16").path)
    want_keys, want_checksums = RECORDED[f"{name} keys"], RECORDED[f"{name} tensors"]
    assert {key: keys.get(key) for key in want_keys} == want_keys
    differing = {
        kind for kind in checksums | want_checksums if checksums.get(kind) != want_checksums.get(kind)
    }
    # llama.cpp's converter drops an unusual scale of the scores; quantkit folds it into this norm.
    assert differing == ({"attn_q_norm.weight"} if name == "gemma3-unusual" else set())


@pytest.mark.parametrize("name", FAMILIES)
def test_the_header_is_known_without_the_weights(name, model, convert):
    write_family(model, name)
    file = convert(model, "Q4_0")
    (model / "model.safetensors").unlink()
    header = outlined(Checkpoint(model, "model"), "Q4_0")
    assert header.metadata.fields == file.metadata.fields
    assert list(map(repr, header.tensors.values())) == list(map(repr, file.tensors.values()))


@pytest.mark.parametrize("name", ["granitemoe-shared", "deepseek-v3-fp8", "qwen35-fp8", "nemotron_h"])
def test_the_size_of_the_pieces_does_not_change_the_file(name, model, convert, monkeypatch):
    write_family(model, name)
    want = convert(model, "Q8_0").path.read_bytes()
    monkeypatch.setattr(source, "PIECE_VALUES", 7 * 64)
    assert convert(model, "Q8_0").path.read_bytes() == want


@pytest.mark.parametrize("name", ["granitemoe", "qwen35moe-vision-drafts", "deepseek-v3"])
def test_no_piece_spans_two_experts_or_heads(name, model):
    """The quantizer weighs a piece by the inputs of one."""
    write_family(model, name)
    opened = Checkpoint(model, "model").source()
    stacks = [tensor for tensor in opened.header.tensors.values() if len(tensor.shape) == 3]
    assert stacks
    for tensor in stacks:
        for piece in opened.pieces(tensor.name):
            assert piece.rows[0] // tensor.shape[1] == piece.rows[-1] // tensor.shape[1]


def test_experts_are_stacked_without_holding_them_all(model, tmp_path):
    weights = write_family(model, "qwen3moe", num_hidden_layers=1, num_experts=64, moe_intermediate_size=256)
    stack = 64 * weights["model.layers.0.mlp.experts.0.up_proj.weight"].nbytes
    checkpoint = Checkpoint(model, "model")
    tracemalloc.start()
    try:
        checkpoint.convert(tmp_path / "out.gguf", RECIPES["F32"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < stack / 4


@pytest.mark.parametrize("name", ["qwen3moe", "qwen3moe-fp8"])
def test_experts_that_are_already_stacked_give_the_same_file(name, model, convert):
    weights = write_family(model, name)
    want = convert(model).path.read_bytes()
    for module in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        for suffix in ("", "_scale_inv") if "fp8" in name else ("",):
            gate, up, down = (
                np.stack([weights.pop(f"{module}.{n}.{part}_proj.weight{suffix}") for n in range(12)])
                for part in ("gate", "up", "down")
            )
            weights[f"{module}.gate_up_proj{suffix}"] = np.concatenate([gate, up], axis=1)
            weights[f"{module}.down_proj{suffix}"] = down
    save_tensors(model / "model.safetensors", weights)
    assert convert(model).path.read_bytes() == want


def test_fp8_scales_may_be_bare_exponents(model, convert):
    weights = write_family(model, "qwen3moe-fp8")
    rng, files = np.random.default_rng(0), []
    powers = {name: rng.integers(-12, -8, w.shape) for name, w in weights.items() if "scale" in name}
    for store in (lambda p: (2.0**p).astype(np.float32), lambda p: (127 + p).astype(np.uint8)):
        save_tensors(model / "model.safetensors", weights | {name: store(p) for name, p in powers.items()})
        files.append(convert(model).path.read_bytes())
    assert files[0] == files[1]


def test_gemma_as_newer_transformers_saves_it(model, convert):
    weights = write_family(model, "gemma3-vision")
    want = convert(model).path.read_bytes()
    text = dict(FAMILIES["gemma3-vision"]["text_config"])
    text["layer_types"] = ["sliding_attention"] * 5 + ["full_attention"]
    text["rope_parameters"] = {
        "full_attention": text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")},
        "sliding_attention": {"rope_type": "default", "rope_theta": text.pop("rope_local_base_freq")},
    }
    edit_json(model / "config.json", text_config=text)
    renamed = {"model." + name.replace(".model.", "."): values for name, values in weights.items()}
    save_tensors(model / "model.safetensors", renamed)
    assert convert(model).path.read_bytes() == want


def test_the_largest_gemma_needs_no_correction_of_its_scores(model, convert):
    weights = write_family(model, "gemma3", num_hidden_layers=62, query_pre_attn_scalar=64 // 4)
    got = convert(model).tensors["blk.61.attn_q_norm.weight"].data.view(np.float32)
    np.testing.assert_array_equal(got, weights["model.layers.61.self_attn.q_norm.weight"] + 1)


def test_a_reply_ends_at_the_tokens_named_outside_the_text_config(model, convert):
    write_family(model, "gemma3-vision", eos_token_id=[1, 3])
    assert Tokenizer(convert(model)).stop_ids >= {1, 3}


def test_lings_splitting_rule_gets_its_own_name(model, convert):
    write_family(model, "ling")
    assert convert(model).metadata["tokenizer.ggml.pre"] == "gpt-2"
    edit_json(model / "tokenizer.json", pre_tokenizer=tokenizer_json(split(LING), BYTES)["pre_tokenizer"])
    assert convert(model).metadata["tokenizer.ggml.pre"] == "bailingmoe2"


def test_lings_tied_embedding_is_also_its_output(model, convert):
    write_family(model, "ling", tie_word_embeddings=True)
    found = convert(model).tensors
    np.testing.assert_array_equal(found["output.weight"].data, found["token_embd.weight"].data)


@pytest.mark.parametrize("name", ["deepseek-v2", "deepseek-v3", "ling"])
def test_publishers_that_ship_code_are_not_refused_for_it(name, model, convert):
    write_family(model, name, auto_map={"AutoModelForCausalLM": "modeling.Model"})
    assert "Warning" not in convert(model).stderr


@pytest.mark.parametrize(("method", "groups"), [("greedy", 1), ("group_limited_greedy", 4)])
def test_the_groups_of_deepseek_v2(method, groups, model, convert):
    write_family(model, "deepseek-v2", topk_method=method, n_group=4, topk_group=2)
    file = convert(model)
    assert file.metadata["deepseek2.expert_group_count"] == groups
    assert ("by their best two" in file.stderr) == (groups > 1)
    assert Engine(quantkit.open(model), Settings()).architecture.mixture.router.groups_by_best


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "cannot use 5 of 4 experts"),
        ("qwen2", {"head_dim": 32}, "head_dim = 32"),
        ("qwen2", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "'llama3'"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"layer_types": ["full_attention"] + ["sliding_attention"] * 5}, "layer_types"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_type": "yarn"}}}, "'yarn'"),
        ("deepseek-v3", {"n_group": 5}, "from 2 of 5 groups"),
        ("deepseek-v3", {"scoring_func": "tanh"}, "scoring_func = 'tanh'"),
        ("deepseek-v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek-v3", {"rope_scaling": {"type": "yarn", "factor": 4}}, "mscale_all_dim"),
        ("deepseek-v3", {"first_k_dense_replace": -1}, "first_k_dense_replace"),
        ("deepseek-v3", {"architectures": ["DeepseekV32ForCausalLM"]}, "'DeepseekV32ForCausalLM'"),
        ("deepseek-v3", {"quantization_config": {"quant_method": "hqq"}}, "with hqq"),
        ("deepseek-v3", {"quantization_config": FP8 | {"fmt": "e5m2"}}, "'e5m2'"),
        ("deepseek-v3", {"quantization_config": FP8 | {"weight_block_size": [0, 1]}}, "weight_block_size"),
        ("deepseek-v3", {"quantization": {"bits": 4, "group_size": 64}}, "with MLX"),
        ("ling", {"use_qkv_bias": True}, "use_qkv_bias"),
        ("ling", {"partial_rotary_factor": 2}, "cannot be rotated"),
        ("ling", {"architectures": ["BailingMoeForCausalLM"]}, "'BailingMoeForCausalLM'"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_before_the_weights_are_needed(name, changes, words, model, refusal):
    model.mkdir()
    write_json(model / "config.json", FAMILIES[name] | changes)
    assert words in refusal(model)


@pytest.mark.parametrize(
    ("lost", "changes", "words"),
    [
        ("experts.7.up_proj", {}, "blk.1.ffn_up_exps.weight (layers.1.mlp.experts.7.up_proj.weight)"),
        ("experts.7.up_proj.weight_scale_inv", {}, "has no _scale_inv tensor"),
        ("e_score_correction_bias", {}, "lacks the tensor for blk.1.exp_probs_b.bias"),
        (None, {"n_routed_experts": 8}, "has shape [12, 64], but config.json implies [8, 64]"),
        (None, {"num_nextn_predict_layers": 0}, "'model.layers.2."),
        (None, {"quantization_config": FP8 | {"weight_block_size": [128, 128]}}, "_scale_inv' has shape"),
        (None, {"quantization_config": None}, "has type 'F8_E4M3'"),
    ],
)
def test_weights_that_do_not_fit_are_named(lost, changes, words, model, refusal):
    weights = write_family(model, "deepseek-v3-fp8")
    save_tensors(model / "model.safetensors", {n: w for n, w in weights.items() if not lost or lost not in n})
    edit_json(model / "config.json", **changes)
    assert words in refusal(model)
