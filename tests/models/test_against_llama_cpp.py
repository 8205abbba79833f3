"""Every architecture gives libllama's logits, and stops doing so when a feature is taken away."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.graph import Ops
from quantkit.graph.rope import Rope
from quantkit.graph.weights import Weights
from quantkit.models import architecture_of, architectures
from tests.embed.models import EMBEDDERS
from tests.embed.models import MODELS as ENCODERS
from tests.kernels.harness import nmse
from tests.runtime.common import F16_CACHE_ERROR, INT8_MODEL_NMSE
from tests.runtime.routing import decisive_tokens
from tests.tiny_decoders import DECODERS
from tests.tiny_mixtures import MIXTURES
from tests.tiny_models import CASES, HYBRIDS, MIXED_TYPES, YARN

BACKENDS = ("reference", "cpu")
# With 256 unrotated values in a head, every row of every matrix can take a K or IQ type.
MODELS = {**CASES, "deepseek2": CASES["deepseek2"].but({"attention.key_length_mla": 256 + 32})}
# More of a head turns, so that YaRN in one gated layer stands clear of quantization.
MODELS["qwen35"] = CASES["qwen35"].but({"rope.dimension_count": 48, "rope.dimension_sections": [8, 8, 8, 0]})
# IQ2_M is slower to make, and tests the kernels for types more than the architecture.
RECIPES = {name: "Q4_K_M" if name in (*HYBRIDS, "granite") else "IQ2_M" for name in MODELS}
WITH_ROPE = [name for name, case in MODELS.items() if case.keys.get("rope.scaling.finetuned", True)]


@dataclass
class Oracle:
    path: Path
    tokens: list[int]
    logits: np.ndarray
    is_quantized: bool

    def first(self, count):
        return replace(self, tokens=self.tokens[:count], logits=self.logits[:count])

    def error(self, backend, **options):
        """As a multiple of what rounding explains."""
        got = quantkit.load(self.path, backend=backend, **options).logits(self.tokens)
        if self.is_quantized:  # both sides round activations, each in its own way
            return nmse(got, self.logits) / INT8_MODEL_NMSE
        return np.abs(got - self.logits).max() / F16_CACHE_ERROR


def ask_llama_cpp(llama_cpp, path, count, *, is_quantized=False, **options):
    tokens = decisive_tokens(path, count, margin=0.1 if is_quantized else 0.02, **options)
    return Oracle(path, tokens, llama_cpp.logits(path, tokens, **options), is_quantized)


@pytest.fixture(scope="module")
def oracle(llama_cpp, llama_quantize, tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")

    @cache
    def make(name, recipe):
        path = folder / f"{name}-{recipe}.gguf"
        if recipe == "F32":
            return ask_llama_cpp(llama_cpp, MODELS[name].write(path), 80)  # past YaRN's original context
        llama_quantize(make(name, "F32").path, path, RECIPES[name])
        return ask_llama_cpp(llama_cpp, path, 40, is_quantized=True)

    return make


def test_the_cases_cover_every_architecture(tmp_path):
    """Each of those tables is compared, case by case, with libllama."""
    cases = [*MODELS.values(), *DECODERS.values(), *MIXTURES.values(), *(ENCODERS[n] for n in EMBEDDERS)]
    path = CASES["llama"].write(tmp_path / "model.gguf", metadata={"general.architecture": "other"})
    with pytest.raises(quantkit.Error) as refusal:
        architecture_of(quantkit.open(path))
    offered = str(refusal.value).split("of architecture ")[-1].rstrip(".").split(", ")
    assert set(offered) == set(architectures()) == {case.architecture for case in cases}


def test_the_manual_says_of_each_whether_a_real_model_has_run():
    manual = (Path(__file__).parents[2] / "docs/architectures.md").read_text("utf-8")
    rows = [line.strip("|").split("|") for line in manual.split("\n\n")[2].splitlines()[2:]]
    listed = [name.strip(" `") for row in rows if row[3].strip() for name in row[0].split(",")]
    assert sorted(listed) == architectures()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("recipe", ["F32", "quantized"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_match(oracle, name, recipe, backend):
    assert oracle(name, recipe).logits.std() > 1.5
    assert oracle(name, recipe).error(backend) < 1


@pytest.mark.parametrize("name", [name for name in MODELS if RECIPES[name] == "IQ2_M"])
def test_iq2_m_is_a_mix_with_iq_types(oracle, name):
    tensors = quantkit.open(oracle(name, "quantized").path).tensors.values()
    matrices = [tensor for tensor in tensors if len(tensor.shape) > 1]
    assert all(tensor.shape[-1] % 256 == 0 for tensor in matrices)
    assert {"IQ2_S", "IQ3_S", "Q5_K"} <= {tensor.type for tensor in matrices}
    assert all(tensor.type.startswith("IQ") for tensor in matrices if "_exps" in tensor.name)


@pytest.mark.parametrize("recipe", ["F32", "quantized"])
@pytest.mark.parametrize("name", WITH_ROPE)
def test_without_yarn_they_differ(oracle, name, recipe):
    assert oracle(name, recipe).error("cpu", rope_scaling="none") > 5


@pytest.mark.parametrize("recipe", ["F32", "quantized"])
@pytest.mark.parametrize("name", ["bailingmoe2", "deepseek2", "lfm2moe", "nemotron_h_moe"])
def test_without_the_routing_bias_they_differ(oracle, monkeypatch, name, recipe):
    wanted, experts = oracle(name, recipe), Ops.experts
    monkeypatch.setattr(
        Ops, "experts", lambda ops, x, logits, _, *rest, **more: experts(ops, x, logits, None, *rest, **more)
    )
    assert wanted.error("cpu") > 5


# A model, an operation, and a wrong one that is given the right one.
MISTAKES = {
    "heads-in-order": ("qwen35", "delta_rule", lambda f, *a, tiled, **k: f(*a, tiled=False, **k)),
    "heads-tiled": ("qwen3next", "delta_rule", lambda f, *a, tiled, **k: f(*a, tiled=True, **k)),
    "no-decay": ("qwen35", "delta_rule", lambda f, o, q, k, v, g, b, **r: f(o, q, k, v, g * 0.0, b, **r)),
    "q-for-k": ("qwen35", "delta_rule", lambda f, o, q, k, *a, **r: f(o, k, q, *a, **r)),
    "no-silu": ("qwen35", "causal_conv", lambda f, *a, silu, **k: f(*a, silu=False, **k)),
    "no-softplus": ("qwen35", "softplus", lambda f, o, x: o.sigmoid(x)),
    "gates-after-all-queries": ("qwen35", "split", lambda f, o, x, widths, heads=1: f(o, x, widths)),
    "silu": ("lfm2", "causal_conv", lambda f, *a, silu, **k: f(*a, silu=True, **k)),
    "b-for-c": ("granitehybrid", "mamba2", lambda f, o, x, b, c, *a, **k: f(o, x, c, b, *a, **k)),
    "one-group": ("granitehybrid", "mamba2", lambda f, *a, groups, **k: f(*a, groups=1, **k)),
    "one-norm": ("granitehybrid", "rms_norm", lambda f, *a, **k: replace(f(*a, **k), groups=1)),
    "rope": ("granitehybrid", "attention", lambda f, *a, rope, **k: f(*a, rope=Rope(np.ones(32), 1), **k)),
    "silu-for-relu": ("nemotron_h", "relu_squared", lambda f, o, x: o.silu(x)),
}


@pytest.mark.parametrize(("name", "operation", "wrong"), MISTAKES.values(), ids=MISTAKES)
def test_with_a_mistake_they_differ(oracle, monkeypatch, name, operation, wrong):
    wanted, right = oracle(name, "F32").first(24), getattr(Ops, operation)
    monkeypatch.setattr(Ops, operation, lambda *args, **options: wrong(right, *args, **options))
    assert wanted.error("reference") > 5


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        *(("qwen35moe", f"0.ssm_{role}") for role in ("a", "dt.bias", "conv1d.weight", "norm.weight")),
        *(("nemotron_h", f"0.ssm_{role}") for role in ("a", "d", "dt.bias", "conv1d.bias", "norm.weight")),
        ("qwen35moe", "0.ssm_beta.weight"),
        ("qwen35moe", "1.ffn_gate_inp_shexp.weight"),
        ("lfm2", "0.shortconv.conv.weight"),
    ],
)
def test_with_a_small_tensor_reversed_they_differ(oracle, monkeypatch, name, tensor):
    wanted, read = oracle(name, "F32").first(24), Weights.read

    def reversing(weights, asked):
        weight = read(weights, asked)
        if asked != f"blk.{tensor}":
            return weight
        return replace(weight, data=np.flip(weight.data.view(np.float32)).copy().view(np.uint8))

    monkeypatch.setattr(Weights, "read", reversing)
    assert wanted.error("reference") > 5


@pytest.mark.parametrize("name", ["granitemoe", "bailingmoe2", "deepseek2", "deepseek2-older"])
def test_gate_up_and_down_may_each_have_a_type(llama_cpp, tmp_path, name):
    path = CASES[name].write(tmp_path / "model.gguf", types=MIXED_TYPES)
    wanted = ask_llama_cpp(llama_cpp, path, 24, is_quantized=True)
    assert all(wanted.error(backend) < 1 for backend in BACKENDS)


NO_YARN = dict.fromkeys(YARN)
LINEAR = {**NO_YARN, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
NARROW = {
    "embedding_length": 32,
    "feed_forward_length": 32,
    "attention.head_count": 2,
    "attention.key_length": 8,
    "attention.value_length": 8,
}
VARIANTS = {
    "mixtral-one-expert-used": ("llama-experts", {"expert_used_count": 1}),
    "gemma3-linear": ("gemma3", LINEAR),
    "gemma3-no-window": ("gemma3", {"attention.sliding_window": None}),
    "gemma3-usual-local-base": ("gemma3", {"rope.freq_base_swa": None}),
    "gemma3-no-cap": ("gemma3", {"final_logit_softcapping": None}),
    "gemma3-usual-period": ("gemma3", {**NARROW, "block_count": 7, "attention.sliding_window_pattern": None}),
    "granite-no-shared-expert": ("granitemoe", {"expert_shared_feed_forward_length": None}),
    "granite-only-logit-scale": (
        "granitemoe",
        dict.fromkeys(["embedding_scale", "residual_scale", "attention.scale"]),
    ),
    "ling-next-token-block": ("bailingmoe2", {"block_count": 3, "nextn_predict_layers": 1}),
    "ling-softmax": ("bailingmoe2", {"expert_gating_func": 1, "expert_weights_norm": False}),
    "ling-no-groups": ("bailingmoe2", {"expert_group_count": 1, "expert_group_used_count": 1}),
    "ling-shared-width": ("bailingmoe2", {"expert_shared_feed_forward_length": 64, "expert_shared_count": 2}),
    "deepseek-no-yarn": ("deepseek2", NO_YARN),
    "deepseek-no-log-multiplier": ("deepseek2", {"rope.scaling.yarn_log_multiplier": None}),
    "deepseek-attn-factor": ("deepseek2", {"rope.scaling.attn_factor": 1.1}),
    "deepseek-newer-lite": ("deepseek2", {"attention.q_lora_rank": 0, "leading_dense_block_count": None}),
    "deepseek-older-query-rank": ("deepseek2-older", {"attention.q_lora_rank": 96}),
    "deepseek-dense": (
        "deepseek2",
        {
            "leading_dense_block_count": 2,
            "expert_count": None,
            "expert_used_count": None,
            "expert_shared_count": 0,
            "expert_group_count": None,
            "expert_group_used_count": None,
        },
    ),
    "granite-no-rope": ("granite", {"rope.scaling.finetuned": False}),
    "granite-experts": ("granite", {"expert_count": 4, "expert_used_count": 2}),
    "granitehybrid-rope": ("granitehybrid", {"rope.scaling.finetuned": None}),
    "granitehybrid-dense": (
        "granitehybrid",
        {"expert_count": 0, "expert_used_count": 0, "logit_scale": None, "ssm.group_count": 1},
    ),
    "qwen35-equal-heads": ("qwen35", {"ssm.group_count": 4}),
    "qwen35-draft-head": ("qwen35", {"block_count": 3, "nextn_predict_layers": 1}),
    "lfm2-window": ("lfm2", {"attention.sliding_window": 7}),
    "nemotron-full-width": ("nemotron_h_moe", {"moe_latent_size": None, "expert_weights_norm": False}),
}


@pytest.mark.parametrize(("name", "keys"), VARIANTS.values(), ids=VARIANTS)
def test_other_keys_match(llama_cpp, tmp_path, name, keys):
    path = CASES[name].but(keys).write(tmp_path / "model.gguf")
    assert ask_llama_cpp(llama_cpp, path, 20).error("reference") < 1


@pytest.mark.parametrize(
    ("name", "keys", "implied"),
    [
        ("qwen3moe", {"feed_forward_length": 512}, ["expert_feed_forward_length"]),
        (
            "qwen35moe",
            {"feed_forward_length": 512, "expert_shared_feed_forward_length": 512},
            ["expert_feed_forward_length", "expert_shared_feed_forward_length"],
        ),
        ("qwen35", {"block_count": 4, "full_attention_interval": 4}, ["full_attention_interval"]),
    ],
)
def test_implied_keys_match(llama_cpp, tmp_path, name, keys, implied):
    absent = {f"{name}.{key}": None for key in implied}
    path = CASES[name].but(keys).write(tmp_path / "model.gguf", metadata=absent)
    assert ask_llama_cpp(llama_cpp, path, 20).error("reference") < 1


def test_gemma3_of_62_layers_scales_its_scores_by_the_width(llama_cpp, tmp_path):
    # Small branches keep the rounding of 62 KV caches from swamping the comparison.
    norms = [f"blk.{layer}.post_{part}_norm.weight" for layer in range(62) for part in ("attention", "ffw")]
    gains = dict.fromkeys(norms, np.full(32, 0.1, np.float32))
    path = CASES["gemma3"].but({**NARROW, "block_count": 62}).write(tmp_path / "model.gguf", tensors=gains)
    assert ask_llama_cpp(llama_cpp, path, 10).error("reference") < 1


@pytest.mark.parametrize("name", ["gemma3", "bailingmoe2", "deepseek2"])
def test_yarn_from_options_matches(llama_cpp, tmp_path, name):
    options = {"rope_scaling": "yarn", "rope_scale": 4.0, "yarn_orig_ctx": 128}
    path = CASES[name].but(NO_YARN).write(tmp_path / "model.gguf")
    wanted = ask_llama_cpp(llama_cpp, path, 20, **options)
    assert wanted.error("reference", **options) < 1
    assert wanted.error("reference") > 5
