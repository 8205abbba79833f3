"""The keys, tensor names and shapes of large published models, over data that takes no room on disk.

The gguf package writes them. Types follow llama-quantize's recipes, and the tokens are made up.
"""

import math
import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

import gguf
import numpy as np

from tests.tiny_models import tokenizer_metadata

Shapes = dict[str, tuple[int, ...]]

IQ2_M = {
    "token_embd*": "IQ3_S",
    "output.*": "Q5_K",
    "*attn_output*": "IQ3_S",
    "blk.[0-6].ffn_down*": "IQ3_S",
    "*": "IQ2_S",
}
Q4_K_M = {
    "output.*": "Q6_K",
    "*attn_qkv*": "Q5_K",
    "blk.[0147].ffn_down*": "Q6_K",
    "blk.1[036789].ffn_down*": "Q6_K",
    "*": "Q4_K",
}


def write_deepseek_r1(folder: Path, recipe: str = "IQ2_M", types: Mapping[str, str] = IQ2_M) -> Path:
    """In the older layout, as it was first published, and in six shards. Gives the first."""
    keys = {
        "block_count": 61,
        "context_length": 163840,
        "embedding_length": 7168,
        "feed_forward_length": 18432,
        "attention.head_count": 128,
        "attention.head_count_kv": 128,
        "attention.q_lora_rank": 1536,
        "attention.kv_lora_rank": 512,
        "attention.key_length": 192,
        "leading_dense_block_count": 3,
        "expert_feed_forward_length": 2048,
        "rope.freq_base": 10000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 40.0,
        "rope.scaling.original_context_length": 4096,
        "rope.scaling.yarn_log_multiplier": 0.1,
    }
    attention: Shapes = {
        "attn_q_a": (1536, 7168),
        "attn_q_a_norm": (1536,),
        "attn_q_b": (128 * 192, 1536),
        "attn_kv_a_mqa": (576, 7168),
        "attn_kv_a_norm": (512,),
        "attn_kv_b": (128 * 256, 512),
        "attn_output": (7168, 128 * 128),
    }
    shapes = _shapes(attention, layers=61, dense=3, width=7168, ffn=18432, expert=2048, vocabulary=129280)
    return write_sparse(folder / f"DeepSeek-R1-{recipe}.gguf", "deepseek2", keys, shapes, types, shards=6)


def write_ling_mini(folder: Path) -> Path:
    """Ling-mini-2.0 in Q4_K_M."""
    keys = {
        "block_count": 20,
        "context_length": 32768,
        "embedding_length": 2048,
        "feed_forward_length": 5120,
        "attention.head_count": 16,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "leading_dense_block_count": 1,
        "expert_feed_forward_length": 512,
        "expert_shared_feed_forward_length": 512,
        "expert_group_count": 8,
        "expert_group_used_count": 4,
        "rope.freq_base": 600000.0,
        "rope.scaling.type": "none",
    }
    attention: Shapes = {
        "attn_qkv": (3072, 2048),
        "attn_q_norm": (128,),
        "attn_k_norm": (128,),
        "attn_output": (2048, 2048),
    }
    shapes = _shapes(attention, layers=20, dense=1, width=2048, ffn=5120, expert=512, vocabulary=157184)
    return write_sparse(folder / "Ling-mini-2.0-Q4_K_M.gguf", "bailingmoe2", keys, shapes, Q4_K_M, shards=1)


def write_qwen3_30b(folder: Path) -> Path:
    """Qwen3-30B-A3B in Q4_K_M."""
    unused = ("expert_shared_count", "expert_weights_scale", "expert_weights_norm", "expert_gating_func")
    keys = dict.fromkeys([*unused, "rope.dimension_count"]) | {
        "block_count": 48,
        "context_length": 40960,
        "embedding_length": 2048,
        "feed_forward_length": 6144,
        "attention.head_count": 32,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "expert_feed_forward_length": 768,
        "expert_count": 128,
        "rope.freq_base": 1e6,
    }
    block: Shapes = {"attn_q": (4096, 2048), "attn_k": (512, 2048), "attn_v": (512, 2048)}
    block |= {"attn_q_norm": (128,), "attn_k_norm": (128,), "attn_output": (2048, 4096)}
    block |= {"attn_norm": (2048,), "ffn_norm": (2048,), "ffn_gate_inp": (128, 2048)}
    block |= {f"ffn_{role}_exps": (128, 768, 2048) for role in ("gate", "up")}
    block["ffn_down_exps"] = (128, 2048, 768)
    shapes = _shapes({}, layers=0, dense=0, width=2048, ffn=0, expert=0, vocabulary=151936)
    shapes |= {f"blk.{layer}.{name}.weight": shape for layer in range(48) for name, shape in block.items()}
    finer = [layer for layer in range(48) if not 6 <= layer < 42 or layer % 3 == 2]
    types = {f"blk.{layer}.{name}*": "Q6_K" for layer in finer for name in ("attn_v", "ffn_down")}
    types |= {"output.*": "Q6_K", "*": "Q4_K"}
    return write_sparse(folder / "Qwen3-30B-A3B-Q4_K_M.gguf", "qwen3moe", keys, shapes, types, shards=1)


_COMMON_KEYS = {
    "attention.value_length": 128,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.dimension_count": 64,
    "expert_count": 256,
    "expert_used_count": 8,
    "expert_shared_count": 1,
    "expert_weights_scale": 2.5,
    "expert_weights_norm": True,
    "expert_gating_func": 2,
}


def _shapes(
    attention: Shapes, *, layers: int, dense: int, width: int, ffn: int, expert: int, vocabulary: int
) -> Shapes:
    def mlp(suffix: str, inner: int, *count: int) -> Shapes:
        sizes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"ffn_{role}{suffix}": (*count, *shape) for role, shape in sizes.items()}

    shapes: Shapes = {"token_embd.weight": (vocabulary, width), "output.weight": (vocabulary, width)}
    shapes["output_norm.weight"] = (width,)
    for layer in range(layers):
        block: Shapes = {"attn_norm": (width,), **attention, "ffn_norm": (width,)}
        if layer < dense:
            block |= mlp("", ffn)
        else:
            block |= {"ffn_gate_inp": (256, width)} | mlp("_exps", expert, 256) | mlp("_shexp", expert)
            shapes[f"blk.{layer}.exp_probs_b.bias"] = (256,)
        shapes |= {f"blk.{layer}.{name}.weight": shape for name, shape in block.items()}
    return shapes


def write_sparse(
    path: Path,
    architecture: str,
    keys: Mapping[str, object],
    shapes: Shapes,
    types: Mapping[str, str],
    shards: int,
) -> Path:
    per_shard = -(-len(shapes) // shards) if shards > 1 else 0
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=per_shard)
    stated = {f"{architecture}.{k}": v for k, v in {**_COMMON_KEYS, **keys}.items() if v is not None}
    for key, value in (stated | tokenizer_metadata(shapes["token_embd.weight"][0])).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, shape in shapes.items():
        is_plain = len(shape) == 1 or "gate_inp" in name
        type_name = "F32" if is_plain else next(t for glob, t in types.items() if fnmatchcase(name, glob))
        stored = gguf.GGMLQuantizationType[type_name]
        in_bytes = gguf.quant_shape_to_byte_shape(shape, stored)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    files = writer.format_shard_names(path)
    for file, tensors in zip(files, writer.tensors, strict=True):
        sizes = [file.stat().st_size, *(tensor.nbytes for tensor in tensors.values())]
        os.truncate(file, sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))
    return files[0]
