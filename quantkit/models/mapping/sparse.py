"""The tensors and keys of residual streams and indexers, most of which the gguf package has no names for."""

from collections.abc import Mapping
from dataclasses import replace

from gguf import GGUFValueType, GGUFWriter

from quantkit.models.mapping.decoder import block_count, layer_kinds
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Presence, Slot, Slots

_TYPES = {int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, bool: GGUFValueType.BOOL}


def add_keys(writer: GGUFWriter, keys: Mapping[str, object]) -> None:
    """Without the architecture's prefix."""
    for key, value in keys.items():
        writer.add_key_value(f"{writer.arch}.{key}", value, _TYPES.get(type(value), GGUFValueType.ARRAY))


def in_block(slots: Mapping[str, Slot]) -> Slots:
    return {f"blk.{{bid}}.{name}": slot for name, slot in slots.items()}


def mixing(name: str, count: int, width: int, scales: int, *sources: str) -> dict[str, Slot]:
    shapes = {"fn": (count, width), "base": (count,), "scale": (scales,)}
    return {
        f"{name}_{part}": Slot(shape, tuple(f"{source}_{part}" for source in sources or [name]))
        for part, shape in shapes.items()
    }


def add_balanced_streams(config: Settings, writer: GGUFWriter) -> Slots:
    """With the limit of the MLPs, which both families that mix their streams so have too."""
    streams, limits = (
        config.get("hc_mult", int),
        [config.get("swiglu_limit", float, 0.0)] * block_count(config),
    )
    keys = {
        "hyper_connection.count": streams,
        "hyper_connection.sinkhorn_iterations": config.get("hc_sinkhorn_iters", int),
        "hyper_connection.epsilon": config.get("hc_eps", float),
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }
    add_keys(writer, keys)
    sizes = streams * (streams + 2), streams * config.get("hidden_size", int), 3
    return in_block(mixing("hc_attn", *sizes) | mixing("hc_ffn", *sizes))


def add_indexer(
    config: Settings,
    writer: GGUFWriter,
    names: str = "index_n_heads index_head_dim index_topk",
    ratio: int = 1,
) -> tuple[int, int]:
    """Gives its heads and their size. What it chooses must be whole blocks of `ratio`."""
    heads, size, top = (config.get(name, int) for name in names.split())
    if top % ratio:
        raise config.damaged(f"{top:,} positions are not whole blocks of {ratio:,}")
    writer.add_indexer_head_count(heads)
    writer.add_indexer_key_length(size)
    writer.add_indexer_top_k(top)
    return heads, size


def add_glm_indexers(config: Settings, writer: GGUFWriter, ratio: int = 0) -> list[Slots]:
    """For each block. One that shares an earlier block's indexer may still have its own tensors."""
    (heads, size), width = add_indexer(config, writer, ratio=ratio or 1), config.get("hidden_size", int)
    module = "self_attn.indexer."
    slots = {
        "indexer.attn_q_b": Slot((heads * size, config.get("q_lora_rank", int)), module + "wq_b.weight"),
        "indexer.attn_k": Slot((size, width), module + "wk.weight"),
        "indexer.k_norm": Slot((size,), module + "k_norm.weight", bias=Presence.REQUIRED),
        "indexer.proj": Slot((heads, width), module + "weights_proj.weight"),
    }
    if ratio:
        slots["indexer_compressor_gate"] = Slot((size, width), module + "index_kpool_compress_gate")
        slots["indexer_compressor_ape"] = Slot((ratio, size), module + "index_kpool_compress_ape")
    spare = {
        name: replace(slot, presence=Presence.UNLIKELY, bias=slot.bias and Presence.UNLIKELY)
        for name, slot in slots.items()
    }
    owns = _owns_indexer(config)
    add_keys(writer, {"attention.indexer.types": owns})
    return [in_block(slots if is_own else spare) for is_own in owns]


def _owns_indexer(config: Settings) -> list[bool]:
    names = config.values.get("indexer_types", config.values.get("index_topk_pattern"))
    if isinstance(names, list | str):
        return layer_kinds(config, names, {"full": True, "F": True, "shared": False, "S": False})
    period = config.count("index_topk_freq") or 1
    first = config.with_defaults({"index_skip_topk_offset": 2}).count("index_skip_topk_offset")
    return [max(index + 1 - first, 0) % period == 0 for index in range(block_count(config))]


def leading_count(config: Settings, key: str, first: str, rest: str) -> int:
    """Of the blocks of the `first` kind in `mlp_layer_types`, or else what `key` says."""
    if (names := config.get("mlp_layer_types", list, None)) is None:
        return config.count(key)
    flags = layer_kinds(config, names, {first: True, rest: False})
    if flags != sorted(flags, reverse=True):
        raise config.unsupported(f"a layer of type {first!r} after one of type {rest!r}")
    return sum(flags)
