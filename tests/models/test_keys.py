"""A key is used, known to be harmless, or refused by name."""

import gguf
import numpy as np
import pytest

import quantkit
from quantkit.graph.rope import Rope, Scaling
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from tests.commands import run_cli
from tests.runtime.common import some_tokens
from tests.tiny_models import CASES, YARN

SMALL = {"embedding_length": 32, "feed_forward_length": 32}
PLAIN = dict.fromkeys(YARN)
OLLAMA = {"rope.freq_base": None, "rope.freq_base_swa": None}


@pytest.fixture
def write(tmp_path_factory):
    def written(name, keys=None, **options):
        path = tmp_path_factory.mktemp("keys") / "model.gguf"
        return CASES[name].but(SMALL | (keys or {})).write(path, **options)

    return written


def logits(path, **options):
    return quantkit.load(path, backend="reference", **options).logits(some_tokens(20))


def stating(name, keys):
    return {f"{CASES[name].architecture}.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "key", ["{}.not_yet_invented", "{}.attention.causal", "prism.hadamard.unknown", "adapter.lora.alpha"]
)
def test_every_architecture_refuses(write, name, key):
    key = key.format(CASES[name].architecture)
    with pytest.raises(quantkit.Error, match=f"sets {key} to"):
        quantkit.load(write(name, metadata={key: False if "causal" in key else 1}))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "attention.sliding_window", 16),
        ("llama", "attention.rope_pattern", [True, False]),
        ("llama", "attention.max_alibi_bias", 8.0),
        ("llama", "final_logit_softcapping", 30.0),
        ("llama", "logit_scale", 4.0),
        ("llama", "hidden_activation", "gelu"),
        ("llama", "rope.scaling.yarn_ext_factor", 0.5),
        ("llama", "rope.scaling.yarn_attn_factor", 2.0),
        ("qwen3", "classifier_free_guidance", True),
        ("qwen3moe", "expert_gating_func", 2),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "rope.dimension_count_swa", 32),
        ("gemma3", "rope.global.freq_base", 5e5),  # beside another rope.freq_base
        ("deepseek2", "attention.scale", 0.5),
        ("qwen35", "decision.type", "openjev"),
        ("granitehybrid", "ssm.dt_b_c_rms", True),
        ("nemotron_h", "hidden_activation", "silu"),
        ("nemotron_h_moe", "expert_gating_func", 1),
    ],
)
def test_what_would_change_the_logits_is_refused(write, name, key, value):
    with pytest.raises(quantkit.Error, match=f"sets {name}.{key} to"):
        quantkit.load(write(name, metadata=stating(name, {key: value})))


def test_a_refusal_is_one_line_and_the_file_can_still_be_inspected(write):
    path = write("llama", metadata={"prism.hadamard.block_size": 32})
    result = run_cli("run", path, "-p", "hi")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "prism.hadamard.block_size" in result.stderr.splitlines()[-1]
    assert run_cli("inspect", path).exit_code == 0


def test_an_adapter_is_not_a_model(write):
    with pytest.raises(quantkit.Error, match="is a LoRA adapter"):
        quantkit.load(write("llama", {"context_length": None}, metadata={"general.type": "adapter"}))


# What the converters of llama.cpp and Ollama write for published models, beyond the cases' own keys.
ORDINARY = {
    "llama": {
        "vocab_size": 512,
        "expert_count": 0,
        "expert_used_count": 0,
        "tensor_data_layout": "Meta AI original pth",
        "attention.head_dim": 64,
        "attention.layer_norm_epsilon": 1e-5,
        "attention.causal": True,
        "attention.sliding_window": 512,
        "attention.rope_pattern": [True, True],
        "rope.scaling.finetuned": True,
    },
    "llama-experts": {"expert_gating_func": 1, "expert_group_count": 1, "expert_group_used_count": 1},
    "qwen2": {"rope.dimension_sections": [8, 12, 12, 0], "rope.freq_base_swa": 1e4},
    "qwen3": {"pooling_type": 3, "rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * np.log(8).item())},
    "qwen3moe": {"expert_shared_feed_forward_length": 0, "norm_top_k_prob": True},
    "gemma3": {"rope.local.freq_base": 30.0, "attn_logit_softcapping": 0.0},
    "granitemoe": {"vocab_size": 512, "deepstack_mapping": [0, 1]},
    "bailingmoe2": {"nextn_predict_layers": 0, "vocab_size": 512},
    "deepseek2": {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0},
    "deepseek2-older": {"expert_group_count": 1, "expert_group_used_count": 1, "expert_gating_func": 1},
    "granite": {
        "expert_count": 0,
        "expert_used_count": 0,
        "expert_shared_feed_forward_length": 2048,
        "rope.scaling.finetuned": True,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 2048,
    },
    "granitehybrid": {"vocab_size": 512, "rope.dimension_count": 64, "rope.scaling.type": "none"},
    "qwen35": {"attention.recurrent_layers": [True, False], "nextn_predict_layers": 0},
    "qwen35moe": {"rope.dimension_sections": [11, 11, 10, 0]},
    "lfm2": {"vocab_size": 512, "attention.layer_norm_epsilon": 1e-5},
    "nemotron_h": {"rope.dimension_count": 112, "attention.layer_norm_rms_epsilon": None},
    "nemotron_h_moe": {"expert_shared_count": 1, "expert_group_count": 1, "expert_group_used_count": 1},
}
ELSEWHERE = {"general.type": "model", "general.license": "mit", "quantize.imatrix.file": "a", "mine.x": 1}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_keys_change_nothing(write, name):
    path = write(name, metadata=stating(name, ORDINARY[name]) | ELSEWHERE)
    np.testing.assert_array_equal(logits(path), logits(write(name)))


def test_a_file_that_llama_cpp_saved_has_its_defaults_for_other_architectures(write):
    saved = {"ssm.inner_size": 0, "wkv.head_size": 0, "final_logit_softcapping": 30.0, "token_shift_count": 2}
    np.testing.assert_array_equal(logits(write("llama", saved)), logits(write("llama")))
    with pytest.raises(quantkit.Error, match=r"attention\.causal"):
        quantkit.load(write("llama", saved | {"attention.causal": False}))


def test_a_list_of_recurrent_layers_outranks_the_interval(write):
    listed = {"attention.recurrent_layers": [True, False], "full_attention_interval": 4}
    path = write("qwen35", metadata=stating("qwen35", listed))
    np.testing.assert_array_equal(logits(path), logits(write("qwen35")))


def test_rope_options_are_said_to_do_nothing_without_rope(write, caplog):
    path = write("nemotron_h")
    np.testing.assert_array_equal(logits(path, rope_scaling="yarn", rope_scale=4), logits(path))
    assert "has no RoPE" in caplog.text


def test_a_key_that_an_option_overrides_is_not_refused(write):
    path = write("llama", {"rope.scaling.yarn_beta_fast": 8.0})
    got = logits(path, rope_scaling="none", rope_freq_base=50)
    np.testing.assert_array_equal(got, logits(write("llama", PLAIN | {"rope.freq_base": 50.0})))


def test_ollamas_rope_bases(write):
    path = write("gemma3", OLLAMA | {"rope.global.freq_base": 100.0, "rope.local.freq_base": 30.0})
    np.testing.assert_array_equal(logits(path), logits(write("gemma3")))
    assert np.abs(logits(path) - logits(write("gemma3", OLLAMA))).max() > 0.1


def test_ollamas_gemma_with_an_image_encoder_gets_the_keys_that_it_lacks(write):
    long, epsilon = PLAIN | {"context_length": 131_072}, "attention.layer_norm_rms_epsilon"
    lacking = long | OLLAMA | {epsilon: None, "mm.tokens_per_image": 256, "vision.block_count": 1}
    encoder = dict.fromkeys(["v.post_layernorm.weight", "mm.mm_soft_emb_norm.weight"], np.ones(4, np.float32))
    whole = long | OLLAMA | {epsilon: 1e-6, "rope.freq_base": 1e6, "rope.scaling.factor": 8.0}
    got, want = logits(write("gemma3", lacking, tensors=encoder)), logits(write("gemma3", whole))
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_ollamas_key_for_weights_that_are_not_normalised(write):
    engine = Engine(quantkit.open(write("qwen3moe", {"norm_top_k_prob": False})), Settings(device="cpu"))
    assert not engine.architecture.mixture.router.normalise


def test_the_ramp_of_yarn_follows_the_file(write):
    keys = {"rope.scaling.yarn_beta_fast": 1.0, "rope.scaling.yarn_beta_slow": 1.0}  # as in Kimi K2
    rope = Engine(quantkit.open(write("llama", keys)), Settings(device="cpu")).architecture.rope
    plain = 100.0 ** (-np.arange(32) / 32)
    # Pair 16 turns 64 / (2 pi sqrt(100)) = 1.02 times in the original context, and pair 17 less than once.
    np.testing.assert_allclose(rope.frequencies, np.concatenate([plain[:17], plain[17:] / 8]))
    exact = Rope.scaled(100.0, np.ones(32, np.float32), Scaling("yarn", 8, 64, 4, 1, truncate=False), 1)
    low, high = (32 * np.log(64 / (2 * np.pi * turns)) / np.log(100) for turns in (4, 1))
    assert exact.frequencies[10] / plain[10] == pytest.approx(1 - (10 - low) / (high - low) * 7 / 8)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("not_yet_invented", 1),
        ("normalizer.lowercase", True),
        ("remove_extra_whitespaces", True),
        ("metaspace.prepend_scheme", "always"),
    ],
)
def test_tokenizer_keys_are_refused(write, key, value):
    result = run_cli("tokenize", write("llama", metadata={f"tokenizer.ggml.{key}": value}), "-p", "Hi")
    assert result.exit_code == 1
    assert f"sets tokenizer.ggml.{key} to" in result.stderr


def test_tokenizer_keys_are_used_or_harmless(write):
    keys = {
        "normalizer.nfc": True,
        "eos_token_ids": gguf.GGUFValue([2, 300], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32),
        "normalizer.lowercase": False,
        "clean_spaces": True,
        "add_sep_token": False,
        "add_padding_token": False,
        "cls_token_id": 1,
    }
    path = write("llama", metadata={f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    tokenizer = quantkit.load(path, backend="reference").tokenizer
    assert tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")
    assert 300 in tokenizer.stop_ids


def test_how_added_tokens_match(write):
    flags = {"lstrip": [1], "rstrip": [2], "single_word": [0]}
    path = write("llama", metadata={f"quantkit.tokenizer.{flag}_tokens": ids for flag, ids in flags.items()})
    encode, (a, space) = quantkit.load(path, backend="reference").tokenizer.encode, (3 + 97, 3 + 32)
    assert encode("a \n<|im_start|> <|im_end|>\u3000 a") == [a, 1, space, 2, a]
    assert encode("<|endoftext|> ") == [0, space]
    assert 0 not in encode("a<|endoftext|> <|endoftext|>é")


def test_a_word_that_is_a_token_can_skip_the_merges(write):
    def ids(ignored):
        keys = {"quantkit.tokenizer.ignore_merges": ignored, "tokenizer.ggml.merges": ["x y"]}
        return quantkit.load(write("llama", metadata=keys), backend="reference").tokenizer.encode("et")

    assert (len(ids(True)), len(ids(False))) == (1, 2)
