"""Seeded random models, written by the gguf package so that they owe nothing to our writer."""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from quantkit.reference.samples import random_blocks
from quantkit.reference.types import GGMLType, type_named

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

    def uniform(self, name: str, size: int, low: float, high: float) -> None:
        self.tensors[name] = self._rng(name).uniform(low, high, size).astype(np.float32), None

    def matrix(self, stem: str, rows: int, columns: int, deviation: float) -> None:
        name = f"{stem}.weight"
        matches = (type_name for glob, type_name in self._types.items() if fnmatchcase(name, glob))
        ggml_type = type_named(next(matches, "F32"))
        data = random_blocks(ggml_type, rows, columns, self._rng(name), deviation=deviation)
        self.tensors[name] = data, ggml_type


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
        shape = (len(array), ggml_type.columns(array.shape[1]))
        type_id: Any = ggml_type.id
        writer.add_tensor(name, array.view(np.int8), raw_shape=shape, raw_dtype=type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
