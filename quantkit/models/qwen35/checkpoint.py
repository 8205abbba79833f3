"""Qwen3.5 and later, with their draft head, and the text part of their checkpoints that also see images."""

from collections.abc import Collection
from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import (
    NO_BIASES,
    Decoder,
    Neutral,
    block_count,
    layer_kinds,
    plus_one,
    read_decoder,
)
from quantkit.models.mapping.recurrent import DeltaSizes, convolution
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slot, Slots, TensorMap

_DRAFT_BLOCKS = "mtp_num_hidden_layers"
_NEUTRAL: Neutral = {
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "norm_topk_prob": (True,),
}


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    model = read_decoder(config, handles=("use_qk_norm",))
    return qwen35_layout(config, writer, model, model.feed_forward())


def qwen35_layout(config: Settings, writer: GGUFWriter, model: Decoder, feed_forward: Slots) -> TensorMap:
    add_rope(config, writer, model.key_size, may_be_partial=True, sections=(11, 11, 10))
    delta, width = DeltaSizes.read(config), model.width
    heads, values = delta.tiled(1), delta.tiled(delta.size)
    channels = delta.tiled(delta.size, start=delta.channels - delta.values)

    def projection(role: str, count: int, rows: list[range]) -> Slot:
        return Slot((count, width), f"linear_attn.in_proj_{role}.weight", rows=rows)

    mixer = {
        MODEL_TENSOR.ATTN_QKV: projection("qkv", delta.channels, channels),
        MODEL_TENSOR.ATTN_GATE: projection("z", delta.values, values),
        MODEL_TENSOR.SSM_BETA: projection("b", delta.heads, heads),
        MODEL_TENSOR.SSM_ALPHA: projection("a", delta.heads, heads),
        MODEL_TENSOR.SSM_CONV1D: replace(
            convolution("linear_attn.conv1d", delta.channels, delta.taps), rows=channels
        ),
    }
    delta.add_to(writer)
    # GGUF has no layout for a head of several blocks.
    drafts = config.count(_DRAFT_BLOCKS) == 1
    return hybrid_layout(
        config, writer, model, mixer | delta.slots(width, heads, values), feed_forward, drafts
    )


def hybrid_layout(
    config: Settings,
    writer: GGUFWriter,
    model: Decoder,
    mixer: Slots,
    feed_forward: Slots,
    drafts: bool = False,
) -> TensorMap:
    """`mixer` is what the blocks without attention have in its place."""
    config.require_neutral(NO_BIASES | _NEUTRAL)
    replace(model, blocks=model.blocks + drafts).add_to(writer)
    is_recurrent = _add_recurrent_layers(config, writer, drafts)
    if drafts:
        writer.add_nextn_predict_layers(1)

    common = {
        MODEL_TENSOR.ATTN_NORM: plus_one(model.norm("input_layernorm")),
        MODEL_TENSOR.ATTN_POST_NORM: plus_one(model.norm("post_attention_layernorm")),
    }
    attention = model.attention() | {kind: plus_one(norm) for kind, norm in model.head_norms().items()}
    with_gates = (2 * model.heads * model.key_size, model.width)
    attention[MODEL_TENSOR.ATTN_Q] = Slot(with_gates, "self_attn.q_proj.weight")

    def block(index: int) -> Slots:
        slots = common | (mixer if is_recurrent[index] else attention) | feed_forward
        return slots if index < model.blocks else _draft_head(model, slots)

    outer = model.outer() | {MODEL_TENSOR.OUTPUT_NORM: plus_one(model.norm("norm"))}
    unused = ("visual.",) if drafts else ("visual.", "mtp.")
    return TensorMap(
        model.blocks + drafts, model.vocab_size, outer, block, unused=unused, prefixes={model.blocks: "mtp."}
    )


def _add_recurrent_layers(config: Settings, writer: GGUFWriter, drafts: bool) -> list[bool]:
    interval = config.get("full_attention_interval", int, 4)
    flags = [(index + 1) % interval > 0 for index in range(block_count(config))]
    if (names := config.get("layer_types", list, None)) is not None:
        flags = layer_kinds(config, names, {"linear_attention": True, "full_attention": False})
        interval = [*flags, False].index(False) + 1  # older readers know only this key
    flags += [False] * drafts
    writer.add_array(f"{writer.arch}.attention.recurrent_layers", flags)
    writer.add_full_attention_interval(interval)
    return flags


def _draft_head(model: Decoder, block: Slots) -> Slots:
    return {kind: replace(slot, module="layers.0.") for kind, slot in block.items()} | {
        MODEL_TENSOR.NEXTN_EH_PROJ: Slot((model.width, 2 * model.width), "fc.weight"),
        MODEL_TENSOR.NEXTN_ENORM: plus_one(model.norm("pre_fc_norm_embedding")),
        MODEL_TENSOR.NEXTN_HNORM: plus_one(model.norm("pre_fc_norm_hidden")),
        MODEL_TENSOR.NEXTN_SHARED_HEAD_NORM: plus_one(model.norm("norm")),
    }


def draft_blocks(names: Collection[str]) -> dict[str, int]:
    """transformers drops the draft head when it saves a fine-tune, but leaves it in config.json."""
    return {_DRAFT_BLOCKS: len({name.split(".")[2] for name in names if name.startswith("mtp.layers.")})}


DEFAULTS = {
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_CLASSES = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
FAMILIES = [Family(_CLASSES, ("qwen3_5_text", "qwen3_5"), _describe, DEFAULTS, shown_by=draft_blocks)]
