"""Tiny models with residual streams or sparse attention, whose indexers choose only a few blocks."""

from dataclasses import dataclass, replace
from unittest import mock

import gguf
import numpy as np

import quantkit
from quantkit.kernels.backends import Choice
from quantkit.reference import sparse
from quantkit.runtime.cache.step import NO_SLOT, OneSequence, Span, pages_for, step_of
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.reference import experts
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan
from tests import tiny_parts as parts
from tests.tiny_models import CASES, YARN, Tiny
from tests.tiny_parts import Uniform

END = 2
_STREAMS, _RANK, _WIDTH = 4, 32, 256


@dataclass(frozen=True)
class _Mixture(Tiny):
    def write(self, path, *, vocab=512, tensors=None, **options):
        rng, own = np.random.default_rng(1), {}
        for index in range(self.keys.get("hash_layer_count", 0)):  # a few rows name an expert twice
            table = rng.random((vocab, self.keys["expert_count"])).argsort()[
                :, : self.keys["expert_used_count"]
            ]
            table[::7, 1] = table[::7, 0]
            own[f"blk.{index}.ffn_gate_tid2eid.weight"] = table.astype(np.int32)
        if self.architecture == "qwen4exp":
            own["output_norm.weight"] = None
        return super().write(path, vocab=vocab, tensors=own | (tensors or {}), **options)


def _mixing(name, count, scales):
    deviation = (3 / (_STREAMS * _WIDTH)) ** 0.5
    return {
        f"{name}_fn.weight": Uniform((count, _STREAMS * _WIDTH), -deviation, deviation),
        f"{name}_base.weight": Uniform((count,), -1, 1),
        f"{name}_scale.weight": Uniform((scales,), 0.5, 2),
    }


def _balanced_streams(block):
    count = _STREAMS * (_STREAMS + 2)
    return _mixing("hc_attn", count, 3) | _mixing("hc_ffn", count, 3)


def _gating(name):
    wide = _STREAMS * _WIDTH
    return {
        f"{name}_norm": (wide,),
        f"{name}_down": (_RANK, wide),
        f"{name}_up.weight": Uniform((wide, _RANK), -2, 2),
    }


def _gated_streams(block):
    injections = dict.fromkeys(("hc_attn_inject", "hc_ffn_inject"), (_STREAMS, _STREAMS * _WIDTH))
    return _gating("hc_attn") | _gating("hc_ffn") | injections


def _index_sizes(block):
    return block["attention.indexer.head_count"], block["attention.indexer.key_length"]


def _compressor(role, ratio, size):
    width = size * (2 if ratio == 4 else 1)
    shapes = {"kv": (width, _WIDTH), "gate": (width, _WIDTH), "norm": (size,)}
    shapes["ape.weight"] = Uniform((ratio, width), -1, 1)
    return {f"{role}_compressor_{name}": shape for name, shape in shapes.items()}


def _compressed_attention(block):
    heads, size, rank = (block[f"attention.{key}"] for key in ("head_count", "key_length", "q_lora_rank"))
    groups, ratio = block["attention.output_group_count"], block["attention.compress_ratios"]
    narrow = groups * block["attention.output_lora_rank"]
    found = {
        "attn_sinks.weight": Uniform((heads,), -1, 3),
        "attn_q_a": (rank, _WIDTH),
        "attn_q_a_norm": (rank,),
        "attn_q_b": (heads * size, rank),
        "attn_kv": (size, _WIDTH),
        "attn_kv_a_norm": (size,),
        "attn_output_a": (narrow, heads * size // groups),
        "attn_output_b.weight": Uniform((_WIDTH, narrow), -0.2, 0.2),
    }
    found |= _compressor("attn", ratio, size) if ratio else {}
    if ratio == 4:
        heads, size = _index_sizes(block)
        found |= _compressor("indexer", ratio, size)
        found |= {"indexer.proj": (heads, _WIDTH), "indexer.attn_q_b": (heads * size, rank)}
    if block.index >= block["hash_layer_count"]:
        found["exp_probs_b.bias"] = (block["expert_count"],)
    return found


def _qwen_indexer(block):
    heads, size = _index_sizes(block)
    shapes = {
        "q_proj": (heads * size, _WIDTH),
        "k_proj": (size, _WIDTH),
        "q_norm": (size,),
        "k_norm": (size,),
    }
    return {f"indexer.{name}": shape for name, shape in shapes.items() if block.attends}


def _ngrams(block):
    wide = _STREAMS * _WIDTH
    shapes = {"key": (wide, _WIDTH), "value": (_WIDTH, _WIDTH), "conv1d.weight": Uniform((wide, 4), -1, 1)}
    shapes |= dict.fromkeys(("norm_key", "norm_query", "norm_conv"), (wide,))
    return {f"ple_{name}": shape for name, shape in shapes.items() if block.index in block.keys["ple.layers"]}


def _channel_delta_net(block):
    heads, size = block["attention.head_count"], block["kda.head_dim"]
    inner = heads * size
    found = {"attn_output": (_WIDTH, inner), "ssm_beta": (heads, _WIDTH), "ssm_norm": (size,)}
    found |= {"ssm_a": Uniform((heads,), -2, -0.5), "ssm_dt.bias": Uniform((inner,), -5, 0)}
    for role in "qkv":
        found[f"attn_{role}"] = (inner, _WIDTH)
        found[f"ssm_conv1d_{role}.weight"] = Uniform((1, inner, 1, block["ssm.conv_kernel"]), -1, 1)
    for role in "fg":
        found |= {f"ssm_{role}_a": (size, _WIDTH), f"ssm_{role}_b": (inner, size)}
    return found


def _glm_mixer(block):
    if not block.attends:
        return _channel_delta_net(block)
    (heads, size), found = _index_sizes(block), parts.latent_attention(block)
    if not block["attention.indexer.types"]:
        return found
    shapes = {
        ".attn_k": (size, _WIDTH),
        ".k_norm": (size,),
        ".k_norm.bias": (size,),
        ".proj": (heads, _WIDTH),
    }
    shapes[".attn_q_b"] = (heads * size, block["attention.q_lora_rank"])
    if ratio := block.get("attention.indexer.kpool"):
        shapes |= {
            "_compressor_gate": (size, _WIDTH),
            "_compressor_ape.weight": Uniform((ratio, size), -1, 1),
        }
    return found | {f"indexer{name}": shape for name, shape in shapes.items()}


def _long_integers(*values):
    return gguf.GGUFValue(list(values), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)


# With fewer heads, many scores would be exactly 0.
_INDEXER = {"attention.indexer.head_count": 20, "attention.indexer.key_length": 64}
_BALANCED = {
    "hyper_connection.count": _STREAMS,
    "hyper_connection.sinkhorn_iterations": 3,
    "hyper_connection.epsilon": 1e-2,
    "swiglu_clamp_exp": [1.0, 1.5, 0.8],
    "swiglu_clamp_shexp": [1.2, 0.7, 1.0],
}
_ROUTED = {
    "block_count": 3,
    "attention.head_count_kv": 1,
    "attention.q_lora_rank": 256,
    "expert_count": 4,
    "expert_used_count": 2,
    "expert_feed_forward_length": 256,
    "expert_shared_count": 1,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.5,
}
_DEEPSEEK = {
    **_ROUTED,
    **_BALANCED,
    **_INDEXER,
    "feed_forward_length": None,
    "expert_gating_func": 4,
    "hash_layer_count": 1,
    "attention.head_count": 4,
    "attention.key_length": 128,  # llama.cpp divides by zero if it is that of the indexer
    "attention.value_length": 128,
    "rope.dimension_count": 32,
    "attention.sliding_window": 5,
    "attention.compress_ratios": [0, 4, 128, 0],
    "attention.compress_rope_freq_base": 300.0,
    "attention.output_group_count": 2,
    "attention.output_lora_rank": 128,
    "attention.indexer.top_k": 3,
}
_QWEN = {
    **CASES["qwen35moe"].keys,
    **_INDEXER,
    "hyper_connection.count": _STREAMS,
    "hyper_connection.low_rank": _RANK,
    "attention.compress_ratios": [0, 4],
    "attention.indexer.head_count": 6,
    "attention.indexer.top_k": 8,
    "embedding_length_per_layer_input": 64,
    "ple.layers": [0],
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 2,
    "ple.conv_kernel": 4,
    "ple.eos_token_id": END,
    "ple.layer_multipliers": _long_integers(23703573157769, 20109073645365, 8052911324071),
    "ple.head_offsets": _long_integers(0, 101, 204, 311),
    "ple.head_vocab_sizes": _long_integers(101, 103, 107, 109),
}
_GLM = {
    **_ROUTED,
    **_INDEXER,
    "leading_dense_block_count": 1,
    "expert_gating_func": parts.SIGMOID,
    "attention.head_count": 4,
    "attention.kv_lora_rank": 64,
    "attention.key_length_mla": 64,
    "attention.value_length_mla": 64,
    "attention.indexer.top_k": 9,
    "attention.indexer.types": [True, True, False],
}
_GLM_NEXT = {
    **_GLM,
    **_BALANCED,
    **dict.fromkeys(YARN),
    "rope.dimension_count": 0,
    "attention.head_count_kv": [0, 1, 1],
    "attention.layer_norm_epsilon": 1e-6,
    "attention.indexer.kpool": 3,
    "ssm.conv_kernel": 4,
    "kda.head_dim": 64,
    "kda.gate_lower_bound": -5.0,
}
_GLM_DSA = {
    **_GLM,
    **dict.fromkeys(YARN),
    "rope.dimension_count": 32,
    "attention.key_length": 96,
    "attention.key_length_mla": 96,
}
_USUAL = parts.norms("attn_norm", "ffn_norm"), parts.feed_forward()
_QWEN_BLOCK = (*CASES["qwen35moe"].block[1:], _gated_streams, _qwen_indexer, _ngrams)

MIXTURES = {
    "deepseek4": _Mixture(
        "deepseek4",
        _DEEPSEEK,
        (*_USUAL, _balanced_streams, _compressed_attention),
        outer=[lambda _: _mixing("output_hc", _STREAMS, 1)],
    ),
    "qwen4exp": _Mixture(
        "qwen4exp",
        _QWEN,
        _QWEN_BLOCK,
        outer=[lambda _: _gating("output_hc") | {"per_layer_token_embd.weight": Uniform((448, 64), -2, 2)}],
        head_gain=2,
    ),
    "glm5-next": _Mixture("glm5-next", _GLM_NEXT, (*_USUAL, _balanced_streams, _glm_mixer)),
    "glm-dsa": _Mixture("glm-dsa", _GLM_DSA, (*_USUAL, _glm_mixer)),
}
SHORT = MIXTURES | {"deepseek4": MIXTURES["deepseek4"].but({"attention.compress_ratios": [0, 4, 8]})}
"""For a few dozen tokens. llama.cpp knows only the ratios of the real models."""


def plan_of(path, capacity, *choices):
    """With a device for each of the equal parts of the layers."""
    engine = Engine(quantkit.open(path), Settings())
    layers = np.array_split(range(engine.architecture.layer_count), len(choices))
    devices = [engine.new_device(choice, capacity) for choice in choices]
    ranges = [range(own[0], own[-1] + 1) for own in layers]
    return Plan(engine.architecture, engine.ops, list(zip(devices, ranges, strict=True)))


def exact_logits(path, tokens):
    """Of the reference with a float32 cache, in which rounding turns no choice the other way."""
    pages = pages_for(len(tokens))
    plan = plan_of(path, Capacity(pages, key_type="f32", value_type="f32"), Choice("reference"))
    return plan.run(OneSequence(pages).step(tokens, 0, slice(None)))


def decisive_tokens(path, count, margin=0.03):
    """Seeded ids whose blocks and experts are chosen with room for rounding."""
    rng, gaps, tokens = np.random.default_rng(0), [], []
    best_blocks, route = sparse.best_blocks, experts.route

    def watched_blocks(q, factors, keys, top):
        if len(keys) > top:
            scores = np.sort(np.maximum(keys @ q.T, 0) @ factors)
            gaps.append((scores[-top] - scores[-top - 1]) / (scores.std() or 1))
        return best_blocks(q, factors, keys, top)

    def watched_route(router, logits, bias):
        nudges = rng.choice(np.float32([-margin, margin]), (32, router.experts)) * (logits != 0)
        chosen = np.sort(route(router, logits + nudges, bias)[0])
        gaps.append(0 if (chosen != chosen[0]).any() else 1)
        return route(router, logits, bias)

    plan = plan_of(path, Capacity(pages_for(count), state_slots=2), Choice("reference"))
    with (
        mock.patch.object(sparse, "best_blocks", watched_blocks),
        mock.patch.object(experts, "route", watched_route),
    ):
        for token in rng.integers(512, size=50 * count).tolist():
            gaps.clear()
            run = 1, (len(tokens) - 1) % 2 if tokens else NO_SLOT, len(tokens) % 2
            plan.run(step_of([Span([token], len(tokens), np.arange(pages_for(count)), [run], tokens)], []))
            tokens += [token] if min(gaps, default=1) > margin else []
            if len(tokens) == count:
                return tokens
    raise AssertionError(f"Too few tokens choose with a margin of {margin}")
