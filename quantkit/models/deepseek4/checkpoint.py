"""DeepSeek V4, under DeepSeek's own names for its tensors, which transformers also saves."""

from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.deepseek4.graph import INDEXED, ROOT_OF_SOFTPLUS
from quantkit.models.mapping.decoder import NO_BIASES, Decoder, block_count, layer_kinds, read_decoder
from quantkit.models.mapping.experts import Experts, add_choice, add_experts
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import EXPERT, Family, Presence, Slot, Slots, TensorMap
from quantkit.models.mapping.sparse import (
    add_balanced_streams,
    add_indexer,
    add_keys,
    in_block,
    leading_count,
    mixing,
)

_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": INDEXED,
    "heavily_compressed_attention": 128,
}
_NEUTRAL = {
    "scoring_func": ("sqrtsoftplus",),
    "topk_method": ("noaux_tc",),
    "num_key_value_heads": (1,),
    "n_group": (1,),
    "compress_rates": ({name: ratio for name, ratio in _RATIOS.items() if ratio},),
    "compress_rate_csa": (INDEXED,),
    "compress_rate_hca": (128,),
}


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES | _NEUTRAL)
    experts = add_experts(config, writer, "n_routed_experts", "moe_intermediate_size")
    model = read_decoder(
        config.changed({"intermediate_size": experts.hidden}), handles=("num_local_experts", "sliding_window")
    )
    model.add_to(writer)
    _add_rope(config, writer, model.key_size)
    ratios, hashed = _ratios(config), leading_count(config, "num_hash_layers", "hash_moe", "moe")
    keys = {
        "attention.compress_ratios": ratios,
        "hash_layer_count": hashed,
        "expert_gating_func": ROOT_OF_SOFTPLUS,
    }
    add_keys(writer, keys)
    common = add_balanced_streams(config, writer) | _add_attention(config, writer, model)
    common |= _add_experts(config, writer, experts)
    heads, size = add_indexer(config, writer)
    indexer = _compressor(model, "indexer", "attn.indexer.", INDEXED, size) | {
        "indexer.proj": Slot((heads, model.width), "attn.indexer.weights_proj.weight"),
        "indexer.attn_q_b": Slot((heads * size, config.get("q_lora_rank", int)), "attn.indexer.wq_b.weight"),
    }
    table = Slot((model.vocab_size, experts.used), "ffn.gate.tid2eid", stored="I32")

    def block(index: int) -> Slots:
        ratio = ratios[index]
        own = _compressor(model, "attn", "attn.", ratio, model.key_size) if ratio else {}
        own |= indexer if ratio == INDEXED else {}
        if index < hashed:
            return common | in_block(own | {"ffn_gate_tid2eid": table})
        return common | in_block(own) | experts.choice_bias("ffn.gate.bias", Presence.REQUIRED)

    streams, outer = config.get("hc_mult", int), model.outer()
    for kind, name in ((MODEL_TENSOR.TOKEN_EMBD, "embed.weight"), (MODEL_TENSOR.OUTPUT, "head.weight")):
        outer[kind] = replace(outer[kind], source=(name, *outer[kind].sources))
    outer.update(mixing("output_hc", streams, streams * model.width, 1, "hc_head", "hc_head.hc").items())
    # The rest draft tokens or see images. A table leaves no choice for a bias to steer.
    biases = (f"layers.{index}.ffn.gate.bias{'_vl' * (index >= hashed)}" for index in range(model.blocks))
    unused = ("mtp.", "vision.", "aligner.", "image_", *biases)
    return TensorMap(model.blocks, model.vocab_size, outer, block, unused=unused)


def _ratios(config: Settings) -> list[int]:
    blocks = block_count(config)
    if (names := config.get("layer_types", list, None)) is not None:
        return layer_kinds(config, names, _RATIOS)
    listed = [str(ratio) for ratio in config.get("compress_ratios", list)[:blocks]]
    return layer_kinds(config, listed, {str(ratio): ratio for ratio in _RATIOS.values()})


def _add_rope(config: Settings, writer: GGUFWriter, head_size: int) -> None:
    """The file's scaling is that of the layers that compress, and its base that of the others."""
    both = config.section("rope_parameters")
    main, compress = both.section("main"), both.section("compress")
    main.require_neutral({"rope_type": ("default",)})
    rope = (
        compress
        if compress.values
        else Settings(config.path, config.section("rope_scaling").values or both.values)
    )
    rope.require_neutral({"attention_factor": (1,)})
    base = compress.get("rope_theta", float, config.get("compress_rope_theta", float))
    add_keys(writer, {"attention.compress_rope_freq_base": base})
    share = config.get("partial_rotary_factor", float, config.get("qk_rope_head_dim", int) / head_size)
    own = {
        "rope_theta": main.get("rope_theta", float, config.get("rope_theta", float)),
        "partial_rotary_factor": share,
    }
    parameters = {key: value for key, value in rope.values.items() if key != "attention_factor"} | own
    add_rope(
        config.changed({"rope_parameters": parameters, "rope_scaling": None}),
        writer,
        head_size,
        may_be_partial=True,
    )


def _add_attention(config: Settings, writer: GGUFWriter, model: Decoder) -> Slots:
    rank, groups, narrow = (config.get(key, int) for key in ("q_lora_rank", "o_groups", "o_lora_rank"))
    if model.heads % groups:
        raise config.damaged(f"{model.heads} heads cannot make {groups} groups")
    writer.add_q_lora_rank(rank)
    writer.add_sliding_window(config.get("sliding_window", int))
    add_keys(writer, {"attention.output_group_count": groups, "attention.output_lora_rank": narrow})
    width, size, queries = model.width, model.key_size, model.heads * model.key_size
    slots = {
        "attn_norm": model.norm("attn_norm"),
        "attn_sinks": Slot((model.heads,), "attn.attn_sink"),
        "attn_q_a": Slot((rank, width), "attn.wq_a.weight"),
        "attn_q_a_norm": model.norm("attn.q_norm", rank),
        "attn_q_b": Slot((queries, rank), "attn.wq_b.weight"),
        "attn_kv": Slot((size, width), "attn.wkv.weight"),
        "attn_kv_a_norm": Slot((size,), ("attn.kv_norm.weight", "attn.norm.weight")),
        "attn_output_a": Slot((groups * narrow, queries // groups), "attn.wo_a.weight"),
        "attn_output_b": Slot((width, groups * narrow), "attn.wo_b.weight"),
        "ffn_norm": model.norm("ffn_norm"),
    }
    return in_block(slots)


def _compressor(model: Decoder, role: str, module: str, ratio: int, size: int) -> dict[str, Slot]:
    width, module = 2 * size if ratio == INDEXED else size, module + "compressor."
    slots = {
        "kv": Slot((width, model.width), module + "wkv.weight"),
        "gate": Slot((width, model.width), module + "wgate.weight"),
        "ape": Slot((ratio, width), module + "ape"),
        "norm": model.norm(module + "norm", size),
    }
    return {f"{role}_compressor_{name}": slot for name, slot in slots.items()}


def _add_experts(config: Settings, writer: GGUFWriter, experts: Experts) -> Slots:
    add_choice(config, writer, experts, grouped=False)
    writer.add_expert_shared_count(shared := config.get("n_shared_experts", int))
    scheme = config.section("quantization_config")
    is_packed = (
        scheme.values and scheme.get("expert_dtype", str, config.get("expert_dtype", str, "")) == "fp4"
    )
    slots = {"ffn_gate_inp": Slot((experts.count, experts.width), "ffn.gate.weight")}
    for role, name, order in (("gate", "w1", 1), ("up", "w3", 1), ("down", "w2", -1)):
        shape, source = (experts.hidden, experts.width)[::order], f"ffn.experts.{EXPERT}.{name}.weight"
        slots[f"ffn_{role}_exps"] = Slot(
            (experts.count, *shape), source, stored="MXFP4" if is_packed else "F32"
        )
        shape = (shared * experts.hidden, experts.width)[::order]
        slots[f"ffn_{role}_shexp"] = Slot(shape, f"ffn.shared_experts.{name}.weight")
    return in_block(slots)


_DEFAULTS = {
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "num_key_value_heads": 1,
    "rope_theta": 10000.0,
    "compress_rope_theta": 160000.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_hash_layers": 3,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "sliding_window": 128,
}
FAMILIES = [Family(("DeepseekV4ForCausalLM",), ("deepseek_v4",), _describe, _DEFAULTS)]
