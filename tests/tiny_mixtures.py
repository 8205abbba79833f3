"""Tiny models with residual streams or sparse attention, whose indexers choose only a few blocks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tests import tiny_parts as parts
from tests.tiny_models import CASES, YARN, Tiny
from tests.tiny_parts import Block, Shapes, Uniform

END = 2
_STREAMS = 4


@dataclass(frozen=True)
class _Mixture(Tiny):
    def write(self, path: Path, **options: Any) -> Path:
        rng, own, vocab = np.random.default_rng(1), dict[str, Any](), options.get("vocab", 512)
        for index in range(self.keys.get("hash_layer_count", 0)):  # a few rows name an expert twice
            table = rng.random((vocab, self.keys["expert_count"])).argsort()[
                :, : self.keys["expert_used_count"]
            ]
            table[::7, 1] = table[::7, 0]
            own[f"blk.{index}.ffn_gate_tid2eid.weight"] = table.astype(np.int32)
        if self.architecture == "qwen4exp":
            own["output_norm.weight"] = None
        return super().write(path, tensors=own | options.pop("tensors", {}), **options)


def _mixing(block: Block, name: str, count: int, scales: int) -> Shapes:
    deviation = (3 / (_STREAMS * block.width)) ** 0.5
    return {
        f"{name}_fn.weight": Uniform((count, _STREAMS * block.width), -deviation, deviation),
        f"{name}_base.weight": Uniform((count,), -1, 1),
        f"{name}_scale.weight": Uniform((scales,), 0.5, 2),
    }


def _balanced_streams(block: Block) -> Shapes:
    count = _STREAMS * (_STREAMS + 2)
    return _mixing(block, "hc_attn", count, 3) | _mixing(block, "hc_ffn", count, 3)


def _gating(block: Block, name: str) -> Shapes:
    wide, rank = _STREAMS * block.width, block["hyper_connection.low_rank"]
    return {
        f"{name}_norm": (wide,),
        f"{name}_down": (rank, wide),
        f"{name}_up": (wide, rank),
    }


def _gated_streams(block: Block) -> Shapes:
    injections = dict.fromkeys(("hc_attn_inject", "hc_ffn_inject"), (_STREAMS, _STREAMS * block.width))
    return _gating(block, "hc_attn") | _gating(block, "hc_ffn") | injections


def _index_sizes(block: Block) -> tuple[int, int]:
    return block["attention.indexer.head_count"], block["attention.indexer.key_length"]


def _compressor(block: Block, role: str, ratio: int, size: int) -> Shapes:
    width = size * (2 if ratio == 4 else 1)
    shapes: Shapes = {"kv": (width, block.width), "gate": (width, block.width), "norm": (size,)}
    shapes["ape.weight"] = Uniform((ratio, width), -1, 1)
    return {f"{role}_compressor_{name}": shape for name, shape in shapes.items()}


def _compressed_attention(block: Block) -> Shapes:
    heads, size, rank = (block[f"attention.{key}"] for key in ("head_count", "key_length", "q_lora_rank"))
    groups, ratio = block["attention.output_group_count"], block["attention.compress_ratios"]
    narrow = groups * block["attention.output_lora_rank"]
    found: Shapes = {
        "attn_sinks.weight": Uniform((heads,), -1, 3),
        "attn_q_a": (rank, block.width),
        "attn_q_a_norm": (rank,),
        "attn_q_b": (heads * size, rank),
        "attn_kv": (size, block.width),
        "attn_kv_a_norm": (size,),
        "attn_output_a": (narrow, heads * size // groups),
        "attn_output_b": (block.width, narrow),
    }
    found |= _compressor(block, "attn", ratio, size) if ratio else {}
    if ratio == 4:
        heads, size = _index_sizes(block)
        found |= _compressor(block, "indexer", ratio, size)
        found |= {"indexer.proj": (heads, block.width), "indexer.attn_q_b": (heads * size, rank)}
    if block.index >= block["hash_layer_count"]:
        found["exp_probs_b.bias"] = (block["expert_count"],)
    return found


def _qwen_indexer(block: Block) -> Shapes:
    heads, size = _index_sizes(block)
    shapes: Shapes = {
        "q_proj": (heads * size, block.width),
        "k_proj": (size, block.width),
        "q_norm": (size,),
        "k_norm": (size,),
    }
    return {f"indexer.{name}": shape for name, shape in shapes.items() if block.attends}


def _table(block: Block) -> Shapes:
    return {"per_layer_token_embd.weight": Uniform((448, block["embedding_length_per_layer_input"]), -2, 2)}


def _ngrams(block: Block) -> Shapes:
    wide = _STREAMS * block.width
    shapes: Shapes = {
        "key": (wide, block.width),
        "value": (block.width, block.width),
        "conv1d.weight": Uniform((wide, 4), -1, 1),
    }
    shapes |= dict.fromkeys(("norm_key", "norm_query", "norm_conv"), (wide,))
    return {f"ple_{name}": shape for name, shape in shapes.items() if block.index in block.keys["ple.layers"]}


def _channel_delta_net(block: Block) -> Shapes:
    heads, size = block["attention.head_count"], block["kda.head_dim"]
    inner = heads * size
    found: Shapes = {
        "attn_output": (block.width, inner),
        "ssm_beta": (heads, block.width),
        "ssm_norm": (size,),
    }
    found |= {"ssm_a": Uniform((heads,), -2, -0.5), "ssm_dt.bias": Uniform((inner,), -5, 0)}
    for role in "qkv":
        found[f"attn_{role}"] = (inner, block.width)
        found[f"ssm_conv1d_{role}.weight"] = Uniform((1, inner, 1, block["ssm.conv_kernel"]), -1, 1)
    for role in "fg":
        found |= {f"ssm_{role}_a": (size, block.width), f"ssm_{role}_b": (inner, size)}
    return found


def _glm_mixer(block: Block) -> Shapes:
    if not block.attends:
        return _channel_delta_net(block)
    (heads, size), found = _index_sizes(block), parts.latent_attention(block)
    if not block["attention.indexer.types"]:
        return found
    shapes: Shapes = {
        ".attn_k": (size, block.width),
        ".k_norm": (size,),
        ".k_norm.bias": (size,),
        ".proj": (heads, block.width),
    }
    shapes[".attn_q_b"] = (heads * size, block["attention.q_lora_rank"])
    if ratio := block.get("attention.indexer.kpool"):
        shapes |= {
            "_compressor_gate": (size, block.width),
            "_compressor_ape.weight": Uniform((ratio, size), -1, 1),
        }
    return found | {f"indexer{name}": shape for name, shape in shapes.items()}


def _long_integers(*values: int) -> gguf.GGUFValue:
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
    "hyper_connection.low_rank": 32,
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
        outer=[lambda block: _mixing(block, "output_hc", _STREAMS, 1)],
    ),
    "qwen4exp": _Mixture(
        "qwen4exp",
        _QWEN,
        _QWEN_BLOCK,
        outer=[lambda block: _gating(block, "output_hc") | _table(block)],
        head_gain=2,
    ),
    "glm5-next": _Mixture("glm5-next", _GLM_NEXT, (*_USUAL, _balanced_streams, _glm_mixer)),
    "glm-dsa": _Mixture("glm-dsa", _GLM_DSA, (*_USUAL, _glm_mixer)),
}
SHORT = MIXTURES | {"deepseek4": MIXTURES["deepseek4"].but({"attention.compress_ratios": [0, 4, 8]})}
"""For a few dozen tokens. llama.cpp knows only the ratios of the real models."""
