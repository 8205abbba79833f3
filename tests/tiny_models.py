"""Seeded random models, written by the gguf package so that they owe nothing to our writer."""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from quantkit.reference.samples import random_blocks
from quantkit.reference.types import GGMLType, type_named
from tests import tiny_parts as parts

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def write_llama(
    path: Path,
    *,
    seed: int = 0,
    layers: int = 2,
    width: int = 256,
    ffn: int = 512,
    heads: int = 8,
    kv_heads: int | Sequence[int] = 2,
    key_length: int | None = 64,
    rope_dimensions: int | None = None,
    rope_base: float = 100.0,
    rope_freqs: bool = False,
    biases: bool = False,
    tied_output: bool = False,
    vocab: int = 512,
    context_length: int = 512,
    types: str | Mapping[str, str] = "F32",
    metadata: Mapping[str, Any] | None = None,
    tensors: Mapping[str, NDArray[Any] | None] | None = None,
) -> Path:
    """Write a llama whose logits have a deviation near 2, and give back `path`.

    kv_heads         One count, or one per layer. A layer with 0 has no attention tensors at all.
    key_length       The size of a head, for keys and values. None leaves it to be width / heads.
    rope_dimensions  `rope.dimension_count`. None leaves it to be the size of a head.
    types            The matrices' type, or {glob of tensor names: type}: the first match, else F32.
    metadata         Keys to add or replace: plain values or `gguf.GGUFValue`. None removes a key.
    tensors          Arrays to add or replace. None removes a tensor.

    A tensor's values depend only on the seed and its own name, shape and type. llama.cpp's llama runs
    neither partial RoPE nor unequal `kv_heads`.
    """
    head_size = key_length or width // heads
    kv_counts = [kv_heads] * layers if isinstance(kv_heads, int) else list(kv_heads)
    if len(kv_counts) != layers:
        raise ValueError(f"kv_heads has {len(kv_counts)} entries for {layers} layers")
    patterns = {"*": types} if isinstance(types, str) else types
    weights = _Weights(seed, patterns)

    head_deviation = 2 / width**0.5
    weights.matrix("token_embd", vocab, width, head_deviation if tied_output else 1.0)
    weights.uniform("output_norm.weight", width, 0.5, 1.5)
    if not tied_output:
        weights.matrix("output", vocab, width, head_deviation)
    if rope_freqs:
        weights.uniform("rope_freqs.weight", (rope_dimensions or head_size) // 2, 1, 8)
    for layer, kv_count in enumerate(kv_counts):
        shapes = {"ffn_gate": (ffn, width), "ffn_up": (ffn, width), "ffn_down": (width, ffn)}
        weights.uniform(f"blk.{layer}.ffn_norm.weight", width, 0.5, 1.5)
        if kv_count:
            weights.uniform(f"blk.{layer}.attn_norm.weight", width, 0.5, 1.5)
            shapes["attn_q"] = (heads * head_size, width)
            shapes["attn_k"] = shapes["attn_v"] = (kv_count * head_size, width)
            shapes["attn_output"] = (width, heads * head_size)
        for name, (rows, columns) in shapes.items():
            weights.matrix(f"blk.{layer}.{name}", rows, columns, columns**-0.5)
            if biases:
                weights.uniform(f"blk.{layer}.{name}.bias", rows, -0.5, 0.5)

    keys = {
        "general.architecture": "llama",
        "general.name": "Random llama",
        "llama.block_count": layers,
        "llama.context_length": context_length,
        "llama.embedding_length": width,
        "llama.feed_forward_length": ffn,
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": kv_heads if isinstance(kv_heads, int) else kv_counts,
        "llama.attention.key_length": key_length,
        "llama.attention.value_length": key_length,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": float(rope_base),
        "llama.rope.dimension_count": rope_dimensions,
        **tokenizer_metadata(vocab),
    }
    replaced = {name: (array, None) for name, array in (tensors or {}).items()}
    _write(path, {**keys, **(metadata or {})}, {**weights.tensors, **replaced})
    return path


_TWO_NORMS = parts.norms("attn_norm", "ffn_norm")


@dataclass(frozen=True)
class Tiny:
    """A model of any architecture, in which every feature matters and the logits have a deviation near 2.

    `keys` lack the architecture's prefix, and decide the shapes of what the parts of `block` give.
    Rows of matrices are multiples of 256, except in attn_k_b, whose 128 is DeepSeek's own.
    """

    architecture: str
    keys: Mapping[str, Any] = field(default_factory=dict)
    block: Sequence[parts.Part] = (_TWO_NORMS, parts.attention(), parts.feed_forward())
    only_in: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Counts that are zero in some blocks, each with a pattern of 0 and 1 that repeats."""
    output_norm: str = "output_norm"
    small_embedding: bool = False
    """For a model that multiplies it by the root of the width."""
    outer: Sequence[parts.Part] = ()
    """Tensors outside the blocks, beside the usual. In their shapes, 0 stands for the vocabulary's size."""
    tied_output: bool = False
    head_gain: float = 1.0
    """For a model whose logits would otherwise be too small."""

    def but(self, keys: Mapping[str, Any]) -> "Tiny":
        """With other keys, and tensors to match. None removes a key."""
        return replace(self, keys={**self.keys, **keys})

    def write(
        self,
        path: Path,
        *,
        seed: int = 0,
        vocab: int = 512,
        types: str | Mapping[str, str] = "F32",
        metadata: Mapping[str, Any] | None = None,
        tensors: Mapping[str, NDArray[Any] | None] | None = None,
    ) -> Path:
        """The options are `write_llama`'s. Routers stay F32, as llama-quantize leaves them."""
        keys = {key: value for key, value in {**_USUAL_KEYS, **self.keys}.items() if value is not None}
        blocks = range(keys["block_count"])
        for key, pattern in self.only_in.items():
            if not isinstance(keys[key], list):
                keys[key] = [keys[key] * pattern[index % len(pattern)] for index in blocks]
        patterns = {"*ffn_gate_inp*": "F32", **({"*": types} if isinstance(types, str) else types)}
        weights, width = _Weights(seed, patterns), keys["embedding_length"]
        head_deviation = 2 * self.head_gain * keys.get("logit_scale", 1) / width**0.5
        deviation = width**-0.5 if self.small_embedding else 1.0
        weights.matrix("token_embd", vocab, width, head_deviation if self.tied_output else deviation)
        weights.uniform(f"{self.output_norm}.weight", width, 0.5, 1.5)
        if not self.tied_output:
            weights.matrix("output", vocab, width, head_deviation)
        for part in self.outer:
            for name, shape in part(parts.Block(keys, 0)).items():
                weights.add(name, tuple(n or vocab for n in shape) if isinstance(shape, tuple) else shape)
        for index, part in itertools.product(blocks, self.block):
            for name, shape in part(parts.Block(keys, index)).items():
                weights.add(f"blk.{index}.{name}", shape)
        stated = {
            "general.architecture": self.architecture,
            **{f"{self.architecture}.{key}": value for key, value in keys.items()},
            **tokenizer_metadata(vocab),
        }
        replaced = {name: (array, None) for name, array in (tensors or {}).items()}
        _write(path, {**stated, **(metadata or {})}, {**weights.tensors, **replaced})
        return path


YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 64}
_USUAL_KEYS = {
    "block_count": 2,
    "context_length": 512,
    "embedding_length": 256,
    "feed_forward_length": 256,
    "attention.head_count": 8,
    "attention.head_count_kv": 2,
    "attention.key_length": 64,
    "attention.value_length": 64,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 100.0,
    **YARN,
}
_HEADS_FILL_THE_WIDTH = {"attention.head_count": 4}  # llama.cpp requires it of some architectures
_FEW_EXPERTS = {"expert_count": 4, "expert_used_count": 2}
_GROUPED_EXPERTS = {
    "feed_forward_length": 512,
    "leading_dense_block_count": 1,
    "expert_feed_forward_length": 256,
    "expert_count": 9,
    "expert_used_count": 3,
    "expert_group_count": 3,
    "expert_group_used_count": 2,
    "expert_shared_count": 1,
    "expert_gating_func": parts.SIGMOID,
    "expert_weights_norm": True,
    "expert_weights_scale": 2.5,
}
_LATENT = {"attention.head_count": 4, "attention.kv_lora_rank": 256, "rope.dimension_count": 32}
_GEMMA = {
    "attention.sliding_window": 13,
    "attention.sliding_window_pattern": 2,
    "rope.freq_base_swa": 30.0,
    "final_logit_softcapping": 5.0,
}
_GRANITE = {
    "logit_scale": 6.0,
    "embedding_scale": 0.6,
    "residual_scale": 0.7,
    "attention.scale": 0.09,
}
_SHARED_EXPERT = {**_FEW_EXPERTS, "expert_shared_feed_forward_length": 256}
_DEEPSEEK_V3 = {
    **_LATENT,
    **_GROUPED_EXPERTS,
    "attention.head_count_kv": 1,
    "attention.q_lora_rank": 256,
    "attention.key_length": 256 + 32,
    "attention.value_length": 256,
    "attention.key_length_mla": 128 + 32,
    "attention.value_length_mla": 64,
    "rope.scaling.yarn_log_multiplier": 0.1,
}
_DEEPSEEK_V2_LITE = {
    **_LATENT,
    **_FEW_EXPERTS,
    "leading_dense_block_count": 1,
    "expert_feed_forward_length": 256,
    "expert_shared_count": 2,
    "attention.head_count_kv": 4,
    "attention.q_lora_rank": 0,
    "attention.key_length": 128 + 32,
    "rope.scaling.yarn_log_multiplier": 0.0707,
}
_DELTA_NET = {
    "full_attention_interval": 2,
    "rope.dimension_count": 32,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 64,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 256,
}
_QWEN35 = {**_DELTA_NET, "rope.dimension_sections": [6, 5, 5, 0]}
_QWEN_EXPERTS = {**_SHARED_EXPERT, "feed_forward_length": None, "expert_feed_forward_length": 256}
_MAMBA2 = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 64,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 8,
    "ssm.inner_size": 512,
}
_NO_ROPE = {**dict.fromkeys(YARN), "rope.scaling.finetuned": False}
_LFM2 = {**_HEADS_FILL_THE_WIDTH, "shortconv.l_cache": 3}
_LFM2_EXPERTS = {
    **_FEW_EXPERTS,
    "leading_dense_block_count": 1,
    "expert_feed_forward_length": 256,
    "expert_gating_func": parts.SIGMOID,
}
_NEMOTRON = {**_MAMBA2, **_NO_ROPE, "block_count": 3, "attention.layer_norm_epsilon": 1e-5}
_NEMOTRON_EXPERTS = {
    **_SHARED_EXPERT,
    "expert_feed_forward_length": 256,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.5,
    "moe_latent_size": 256,
}

_FFN = parts.feed_forward()
_QWEN3_BLOCK = (_TWO_NORMS, parts.attention(qk_norm=True), _FFN)
_LING_BLOCK = (
    _TWO_NORMS,
    parts.attention(qk_norm=True, fused=True),
    _FFN,
    parts.draft_head("layer_output_norm"),
)
_DEEPSEEK_BLOCK = (_TWO_NORMS, parts.latent_attention, _FFN)
_QWEN35_ATTENTION = (
    parts.norms("attn_norm", "post_attention_norm"),
    parts.attention(qk_norm=True, gated=True),
    parts.draft_head("nextn.shared_head_norm"),
)
_QWEN35_DELTA_NET = parts.delta_net("ssm_beta", "ssm_alpha")
_QWEN35_EXPERTS = parts.feed_forward(shared_gate=True)
_NEMOTRON_BLOCK = (
    parts.norms("attn_norm"),
    parts.mamba2(alone=True),
    parts.attention(),
    parts.feed_forward(gated=False, biased=True),
)
_EVERY_OTHER = {"attention.head_count_kv": (0, 1)}
_ONE_PART_EACH = {"attention.head_count_kv": (0, 1, 0), "feed_forward_length": (0, 0, 1)}
_LFM2_LAYOUT = (*_QWEN3_BLOCK, parts.short_conv), _EVERY_OTHER, "token_embd_norm"

CASES = {
    "llama": Tiny("llama"),
    "llama-experts": Tiny("llama", _FEW_EXPERTS),
    "qwen2": Tiny("qwen2", _HEADS_FILL_THE_WIDTH, (_TWO_NORMS, parts.attention(biased=True), _FFN)),
    "qwen3": Tiny("qwen3", {}, _QWEN3_BLOCK),
    "qwen3moe": Tiny(
        "qwen3moe",
        {**_FEW_EXPERTS, "feed_forward_length": 768, "expert_feed_forward_length": 256},
        _QWEN3_BLOCK,
    ),
    "gemma3": Tiny(
        "gemma3",
        _GEMMA,
        (*_QWEN3_BLOCK, parts.norms("post_attention_norm", "post_ffw_norm")),
        small_embedding=True,
    ),
    "granite": Tiny("granite", _GRANITE),
    "granitemoe": Tiny("granitemoe", {**_SHARED_EXPERT, **_GRANITE}),
    "bailingmoe2": Tiny(
        "bailingmoe2", {**_HEADS_FILL_THE_WIDTH, **_GROUPED_EXPERTS, "rope.dimension_count": 32}, _LING_BLOCK
    ),
    "deepseek2": Tiny("deepseek2", _DEEPSEEK_V3, _DEEPSEEK_BLOCK),
    "deepseek2-older": Tiny("deepseek2", _DEEPSEEK_V2_LITE, _DEEPSEEK_BLOCK),
    "qwen35": Tiny("qwen35", _QWEN35, (*_QWEN35_ATTENTION, _QWEN35_DELTA_NET, _FFN)),
    "qwen35moe": Tiny(
        "qwen35moe", {**_QWEN35, **_QWEN_EXPERTS}, (*_QWEN35_ATTENTION, _QWEN35_DELTA_NET, _QWEN35_EXPERTS)
    ),
    "qwen3next": Tiny(
        "qwen3next",
        {**_DELTA_NET, **_QWEN_EXPERTS},
        (*_QWEN35_ATTENTION, parts.delta_net("ssm_ba"), _QWEN35_EXPERTS),
    ),
    "lfm2": Tiny("lfm2", _LFM2, *_LFM2_LAYOUT),
    "lfm2moe": Tiny("lfm2moe", {**_LFM2, **_LFM2_EXPERTS}, *_LFM2_LAYOUT),
    "granitehybrid": Tiny(
        "granitehybrid",
        {**_GRANITE, **_SHARED_EXPERT, **_MAMBA2, **_NO_ROPE},
        (_TWO_NORMS, parts.mamba2(), parts.attention(), _FFN),
        _EVERY_OTHER,
    ),
    "nemotron_h": Tiny("nemotron_h", _NEMOTRON, _NEMOTRON_BLOCK, _ONE_PART_EACH),
    "nemotron_h_moe": Tiny(
        "nemotron_h_moe", {**_NEMOTRON, **_NEMOTRON_EXPERTS}, _NEMOTRON_BLOCK, _ONE_PART_EACH
    ),
}
"""Every architecture and both of DeepSeek's layouts. Those that have RoPE have YaRN."""

HYBRIDS = [name for name, case in CASES.items() if case.keys.keys() & {"ssm.state_size", "shortconv.l_cache"}]
"""The cases that keep recurrent state. Their first block is recurrent, and their second has attention."""

MIXED_TYPES = {
    "*attn_k_b*": "IQ4_NL",
    "*attn_v*": "Q4_K",
    "*ffn_gate*": "IQ2_S",
    "*ffn_up*": "Q4_K",
    "*ffn_down*": "IQ3_S",
    "*": "Q8_0",
}
"""`types` that suit every case, and differ within a layer's attention and within its experts."""


def tokenizer_metadata(vocab: int) -> dict[str, Any]:
    """Byte-level BPE with ChatML. Ids are the special tokens, the 256 bytes, then runs of letters."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    stand_ins = itertools.count(256)
    byte_tokens = [chr(byte if byte in shown else next(stand_ins)) for byte in range(256)]
    tokens = [*SPECIAL_TOKENS, *byte_tokens]
    merges = list(itertools.islice(_merges(space=byte_tokens[32]), vocab - len(tokens)))
    tokens += [left + right for left, right in merges]
    kinds = [gguf.TokenType.CONTROL if token in SPECIAL_TOKENS else gguf.TokenType.NORMAL for token in tokens]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in merges],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
    }


def _merges(space: str) -> Iterator[tuple[str, str]]:
    letters = "etaoinshrdlu"
    for length in itertools.count():
        for first, *middle, last in itertools.product(space + letters, *[letters] * (length + 1)):
            yield first + "".join(middle), last


class _Weights:
    def __init__(self, seed: int, types: Mapping[str, str]) -> None:
        self._seed = seed
        self._types = types
        self.tensors: dict[str, tuple[NDArray[Any], GGMLType | None]] = {}

    def _rng(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(name.encode())])

    def add(self, stem: str, shape: tuple[int, ...] | parts.Uniform) -> None:
        if isinstance(shape, parts.Uniform):
            self.uniform(stem, shape.shape, shape.low, shape.high)
        elif stem.endswith(".bias"):
            self.uniform(stem, shape, -0.3, 0.3)
        elif len(shape) == 1:
            self.uniform(f"{stem}.weight", shape, 0.5, 1.5)
        else:
            self.matrix(stem, shape[-2], shape[-1], shape[-1] ** -0.5, *shape[:-2])

    def uniform(self, name: str, size: int | tuple[int, ...], low: float, high: float) -> None:
        self.tensors[name] = self._rng(name).uniform(low, high, size).astype(np.float32), None

    def matrix(self, stem: str, rows: int, columns: int, deviation: float, stack: int | None = None) -> None:
        name = f"{stem}.weight"
        matches = (type_name for glob, type_name in self._types.items() if fnmatchcase(name, glob))
        ggml_type = type_named(next(matches, "F32"))
        data = random_blocks(ggml_type, rows * (stack or 1), columns, self._rng(name), deviation=deviation)
        self.tensors[name] = data.reshape(stack, rows, -1) if stack else data, ggml_type


def _write(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, tuple[NDArray[Any] | None, GGMLType | None]],
) -> None:
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()  # the architecture is the caller's to set or remove
    for key, value in metadata.items():
        if key == gguf.Keys.General.ALIGNMENT:
            writer.add_custom_alignment(value)
        elif isinstance(value, gguf.GGUFValue):
            writer.add_key_value(key, value.value, value.type, value.sub_type)
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (array, ggml_type) in tensors.items():
        if array is None:
            continue
        if ggml_type is None:
            writer.add_tensor(name, array)
            continue
        # Given uint8, gguf would work the shape out from its own table, which lacks or mis-sizes some types.
        shape = (*array.shape[:-1], ggml_type.columns(array.shape[-1]))
        type_id: Any = ggml_type.id
        writer.add_tensor(name, array.view(np.int8), raw_shape=shape, raw_dtype=type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
