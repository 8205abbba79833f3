"""The text part of Qwen3.8-Flash-Next, without its draft head."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, count, islice

from gguf import MODEL_TENSOR, GGUFValueType, GGUFWriter

from quantkit.models.mapping.decoder import Decoder, layer_kinds, plus_one
from quantkit.models.mapping.recurrent import convolution
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import SHARD, Family, Slot, Slots, TensorMap
from quantkit.models.mapping.sparse import add_indexer, add_keys, in_block
from quantkit.models.qwen35.checkpoint import DEFAULTS, qwen35_layout
from quantkit.models.qwen35moe.checkpoint import read_with_experts

_KINDS = {"linear_attention": "linear_attention"} | dict.fromkeys(
    ("full_attention", "indexed_attention"), "full_attention"
)
_MULTIPLIERS, _OFFSETS, _COUNTS = _HASHING = (
    "layer_multipliers",
    "ngram_heads_offsets",
    "ngram_heads_vocab_sizes",
)
_NO_NORMS = (MODEL_TENSOR.ATTN_NORM, MODEL_TENSOR.ATTN_POST_NORM, MODEL_TENSOR.OUTPUT_NORM)
_MOST_HEADS = 64  # that llama.cpp takes


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    if config.get("output_gate_type", str, "silu") != "sigmoid":
        raise config.unsupported("an output_gate_type other than sigmoid")
    config.require_neutral({"indexer_kv_heads": (1,)})
    names = config.get("layer_types", list, None)
    kinds = names and layer_kinds(config, names, _KINDS)
    config = config.changed({"layer_types": kinds, "output_gate_type": None, "mtp_num_hidden_layers": 0})
    model, feed_forward = read_with_experts(config, writer)
    plain = qwen35_layout(config, writer, model, feed_forward)
    attends = [MODEL_TENSOR.ATTN_Q in plain.block(index) for index in range(model.blocks)]
    streams, rank, ratio = (
        config.get(key, int) for key in ("hc_count", "hc_lowrank", "indexer_compress_ratio")
    )
    ratios = [ratio * flag for flag in attends]
    add_keys(
        writer,
        {
            "hyper_connection.count": streams,
            "hyper_connection.low_rank": rank,
            "attention.compress_ratios": ratios,
        },
    )
    wide, indexer = streams * model.width, _add_indexer(config, writer, model, ratio)

    def gating(name: str, module: str) -> dict[str, Slot]:
        return {
            f"{name}_norm": plus_one(model.norm(f"{module}.hc_norm", wide)),
            f"{name}_down": Slot((rank, wide), f"{module}.input_mix_weight_down.weight"),
            f"{name}_up": Slot((wide, rank), f"{module}.input_mix_weight_up.weight"),
        }

    common: dict[str, Slot] = {}
    for name, module in (("hc_attn", "attn_hyper_connection"), ("hc_ffn", "mlp_hyper_connection")):
        common |= gating(name, module)
        common[f"{name}_inject"] = Slot((streams, wide), f"{module}.block_inject_weight.weight")
    outer, ngrams = _without_norms(plain.outer), dict[int, Slots]()
    outer.update(gating("output_hc", "hyper_connection_mixer").items())
    if listed := config.get("ple_layer_ids", list, None):
        if listed not in ([index + 1] for index, flag in enumerate(attends) if not flag):
            raise config.unsupported(f"ple_layer_ids = {listed!r:.40}")
        index = int(listed[0]) - 1
        outer[MODEL_TENSOR.PER_LAYER_TOKEN_EMBD], ngrams[index] = _add_ngrams(
            config, writer, model, wide, index
        )

    def block(index: int) -> Slots:
        own = (indexer if attends[index] else {}) | ngrams.get(index, {})
        return _without_norms(plain.block(index)) | in_block(common) | own

    return replace(plain, outer=outer, block=block)


def _without_norms(slots: Slots) -> Slots:
    return {kind: slot for kind, slot in slots.items() if kind not in _NO_NORMS}


def _add_indexer(config: Settings, writer: GGUFWriter, model: Decoder, ratio: int) -> Slots:
    heads, size = add_indexer(config, writer, "indexer_n_heads indexer_head_dim indexer_budget", ratio)
    module, queries, slots = "self_attn.indexer.", heads * size, {}
    both = Slot((queries + size, model.width), module + "index_qk_proj.weight")
    for role, rows in (("q", range(queries)), ("k", range(queries, queries + size))):
        shape = len(rows), model.width
        slots[f"indexer.{role}_proj"] = replace(both, shape=shape, source_shape=both.shape, rows=[rows])
        slots[f"indexer.{role}_norm"] = plus_one(model.norm(f"{module}{role}_layernorm", size))
    return in_block(slots)


def _add_ngrams(
    config: Settings, writer: GGUFWriter, model: Decoder, wide: int, index: int
) -> tuple[Slot, Slots]:
    """The table, and the block's tensors."""
    length, each, taps = (
        config.get(key, int) for key in ("ngram_size", "heads_per_ngram", "ple_conv_kernel_size")
    )
    heads, width = (length - 1) * each, config.get("ple_embed_dim", int, model.width)
    if not 0 < heads <= _MOST_HEADS or width % heads:
        raise config.damaged(f"{width:,} values cannot make {heads:,} heads of n-grams")
    # As in transformers, it is the first of several ends of text that cuts an n-gram short.
    ends = config.values.get("eos_token_id")
    if (
        type(end := ends[0] if isinstance(ends, list) and ends else ends) is not int
        or not 0 <= end < model.vocab_size
    ):
        raise config.damaged("its n-grams need an eos_token_id")
    keys = {
        "layers": [index],
        "ngram_size": length,
        "heads_per_ngram": each,
        "conv_kernel": taps,
        "eos_token_id": end,
    }
    add_keys(writer, {f"ple.{key}": value for key, value in keys.items()})
    writer.add_embedding_length_per_layer_input(width // heads)
    table = f"layers.{index}.ple.ple_embedding.ngram_embedding."
    shape = _add_hashing(config, writer, length, heads), width // heads
    slots = {
        "ple_key": Slot((wide, width), "ple.key_proj.weight"),
        "ple_value": Slot((model.width, width), "ple.value_proj.weight"),
        "ple_conv1d": convolution("ple.conv1d", wide, taps),
        **{
            f"ple_norm_{role}": plus_one(model.norm(f"ple.norm_{role}", wide))
            for role in ("key", "query", "conv")
        },
    }
    return Slot(shape, (f"{table}shard_{SHARD}.weight", f"{table}weight")), in_block(slots)


def _add_hashing(config: Settings, writer: GGUFWriter, length: int, heads: int) -> int:
    """Gives the table's rows. Until the weights are at hand, only the sizes are known: each is a prime."""
    counts = config.get(_COUNTS, list, None) or list(
        islice(_primes(config.get("ngram_vocab_size_base", int)), heads)
    )
    offsets = config.get(_OFFSETS, list, list(accumulate(counts[:-1], initial=0)))
    multipliers = config.get(_MULTIPLIERS, list, [0] * length)
    if [len(counts), len(offsets), len(multipliers)] != [heads, heads, length] or min(
        *counts, *offsets, *multipliers
    ) < 0:
        raise config.damaged("the constants of its n-grams' hashes do not fit it")
    for key, values in (
        ("layer_multipliers", multipliers),
        ("head_offsets", offsets),
        ("head_vocab_sizes", counts),
    ):
        writer.add_key_value(f"{writer.arch}.ple.{key}", values, GGUFValueType.ARRAY, GGUFValueType.UINT64)
    multiple = config.get("make_ngram_vocab_size_divisible_by", int)
    return -(-int(offsets[-1] + counts[-1]) // multiple) * multiple


def _primes(first: int) -> Iterator[int]:
    return (n for n in count(max(first, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


_DEFAULTS = DEFAULTS | {
    "num_experts_per_tok": 10,
    "hc_count": 4,
    "hc_lowrank": 320,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ple_conv_kernel_size": 4,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
}
_CLASSES = ("Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration")
FAMILIES = [Family(_CLASSES, ("qwen4_exp_text", "qwen4_exp"), _describe, _DEFAULTS, constants=_HASHING)]
