"""The same model gives the same logits in each of the layouts that its files come in."""

from fnmatch import fnmatchcase
from functools import partial

import numpy as np
import pytest

import quantkit
from quantkit.reference.decode import decode
from tests.runtime.common import F16_CACHE_ERROR
from tests.runtime.routing import decisive_tokens
from tests.tiny_models import CASES


def stacked(tensors, whole, parts, suffixes=("weight", "bias")):
    """Each part's rows after those of the one before."""
    changes = {}
    for stem, suffix in ((f"blk.{layer}.", suffix) for layer in range(3) for suffix in suffixes):
        names = [f"{stem}{part}.{suffix}" for part in parts]
        if names[0] in tensors:
            joined = np.concatenate([tensors[name] for name in names], axis=-2 if suffix == "weight" else 0)
            changes |= {**dict.fromkeys(names), f"{stem}{whole}.{suffix}": joined}
    return changes


def scaled(tensors, pattern):
    """As NVFP4 files are: a factor for each matrix or expert, and one for the input that means nothing."""
    rng, changes = np.random.default_rng(0), {}
    for name, values in tensors.items():
        is_exempt = any(word in name for word in ("token_embd", "norm", "conv", "gate_inp", "latent"))
        if fnmatchcase(name, f"{pattern}.weight") and not is_exempt:
            factors, stem = (
                rng.uniform(2, 4, values.shape[:-2]).astype(np.float32),
                name.removesuffix("weight"),
            )
            changes[name] = values / factors[..., None, None]
            changes[stem + "scale"], changes[stem + "input_scale"] = (
                factors.reshape(-1),
                7 * factors.reshape(-1),
            )
    return changes


def by_key_head(tensors):
    """The first Qwen3-Next files, which have the checkpoint's own matrix."""
    q, k, v = np.split(tensors["blk.0.attn_qkv.weight"], [128, 256])
    heads = [part.reshape(2, -1, 256) for part in (q, k, v, tensors["blk.0.attn_gate.weight"])]
    whole = np.concatenate(heads, axis=1).reshape(-1, 256)
    return {"blk.0.attn_qkv.weight": None, "blk.0.attn_gate.weight": None, "blk.0.ssm_in.weight": whole}


qkv = partial(stacked, whole="attn_qkv", parts=("attn_q", "attn_k", "attn_v"))
qkv_gate = partial(stacked, whole="attn_qkv_gate", parts=("attn_qkv", "attn_gate"))
beta_alpha = partial(stacked, whole="ssm_beta_alpha", parts=("ssm_beta", "ssm_alpha"))
gate_up = partial(stacked, whole="ffn_gate_up_exps", parts=("ffn_gate_exps", "ffn_up_exps"))
block_scales, all_scales = partial(scaled, pattern="blk.*"), partial(scaled, pattern="*")

LAYOUTS = {
    "llama-fused-qkv": ("llama", qkv),
    "qwen2-fused-qkv": ("qwen2", qkv),
    "gemma3-fused-qkv": ("gemma3", qkv),
    "qwen35moe-fused": ("qwen35moe", gate_up),
    "deepseek2-fused-experts": ("deepseek2", gate_up),
    "qwen3next-first": ("qwen3next", by_key_head),
    "qwen35moe-scales": ("qwen35moe", block_scales),
    "nemotron-scales": ("nemotron_h_moe", block_scales),
}
# Build 9222, which conda-forge may still serve, lacks these.
RECENT_LAYOUTS = {
    "qwen2-biases-apart": ("qwen2", partial(qkv, suffixes=["weight"])),
    "qwen2-scales-before-biases": ("qwen2", all_scales),
    "qwen35-fused": ("qwen35", qkv_gate, beta_alpha, qkv),
    "qwen3next-fused-scales": ("qwen3next", gate_up, partial(scaled, pattern="*_exps")),
}


def write_both(folder, name, *steps):
    plain = CASES[name].write(folder / "plain.gguf")
    stored = quantkit.open(plain).tensors
    tensors = {name: decode(tensor.data, tensor.ggml_type) for name, tensor in stored.items()}
    for step in steps:
        changes = step({name: values for name, values in tensors.items() if values is not None})
        assert changes
        tensors |= changes
    return plain, CASES[name].write(folder / "other.gguf", tensors=tensors)


@pytest.mark.parametrize("layout", LAYOUTS | RECENT_LAYOUTS)
def test_another_layout_gives_the_same_logits(tmp_path, layout):
    plain, other = write_both(tmp_path, *(LAYOUTS | RECENT_LAYOUTS)[layout])
    tokens = decisive_tokens(plain, 12, 0.02)
    want = quantkit.load(plain, backend="reference").logits(tokens)
    for backend in ("reference", "cpu"):
        got = quantkit.load(other, backend=backend).logits(tokens)
        np.testing.assert_allclose(got, want, rtol=0, atol=F16_CACHE_ERROR)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_llama_cpp_reads_the_layout_so_too(llama_cpp, tmp_path, layout):
    _, other = write_both(tmp_path, *LAYOUTS[layout])
    tokens = decisive_tokens(other, 12, 0.02)
    got = quantkit.load(other, backend="reference").logits(tokens)
    np.testing.assert_allclose(got, llama_cpp.logits(other, tokens), rtol=0, atol=F16_CACHE_ERROR)


@pytest.mark.parametrize("is_stored", [True, False], ids=["stored", "left-out"])
@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "qwen3next", "nemotron_h_moe"])
def test_a_draft_head_changes_nothing(tmp_path, name, is_stored):
    plain = CASES[name].write(tmp_path / "plain.gguf")
    layers = quantkit.open(plain).metadata[f"{name}.block_count"]
    drafting = CASES[name].but({"block_count": layers + 1, "nextn_predict_layers": 1})
    other = drafting.write(tmp_path / "other.gguf")
    head = [tensor for tensor in quantkit.open(other).tensors if tensor.startswith(f"blk.{layers}.")]
    assert head
    if not is_stored:
        other = drafting.write(tmp_path / "trunk.gguf", tensors=dict.fromkeys(head))
    got, want = (quantkit.load(path, backend="reference").logits([5, 6, 7]) for path in (other, plain))
    np.testing.assert_array_equal(got, want)


def test_a_draft_head_alone_is_refused_as_that(tmp_path):
    case = CASES["qwen35"].but({"block_count": 3, "nextn_predict_layers": 1})
    names = quantkit.open(case.write(tmp_path / "whole.gguf")).tensors
    trunk = dict.fromkeys(name for name in names if name.startswith(("blk.0.", "blk.1.")))
    with pytest.raises(quantkit.Error, match="only a model's draft head"):
        quantkit.load(case.write(tmp_path / "mtp-model.gguf", tensors=trunk))


def test_nemotrons_layers_may_each_have_their_own_experts(tmp_path):
    """An expert that is never chosen may be pruned, and rows of zeros change no product."""
    case = CASES["nemotron_h_moe"].but({"block_count": 6})
    stored = quantkit.open(case.write(tmp_path / "model.gguf")).tensors
    bias, router, up, down = names = [
        f"blk.5.{name}"
        for name in ("exp_probs_b.bias", "ffn_gate_inp.weight", "ffn_up_exps.weight", "ffn_down_exps.weight")
    ]
    whole = {name: decode(stored[name].data, stored[name].ggml_type).copy() for name in names}
    whole[bias][3], whole[up][:, 128:] = -9, 0
    pruned = {bias: whole[bias][:3], router: whole[router][:3], up: whole[up][:3, :128].copy()}
    pruned[down] = whole[down][:3, :, :128].copy()

    def logits(name, tensors, **keys):
        path = case.but(keys).write(tmp_path / f"{name}.gguf", tensors=tensors)
        return quantkit.load(path, backend="reference").logits([5, 6, 7])

    own = {"expert_feed_forward_length": [0, 0, 256, 0, 0, 128], "expert_used_count": [0, 0, 2, 0, 0, 2]}
    want = logits("whole", whole)
    np.testing.assert_allclose(logits("pruned", pruned, **own), want, atol=1e-4)
    assert np.abs(logits("fewer", whole, expert_used_count=[0, 0, 2, 0, 0, 1]) - want).max() > 0.1
