"""LFM2 and LFM2.5, most of whose blocks have a short convolution in place of attention."""

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import (
    block_count,
    layer_kinds,
    read_decoder,
)
from quantkit.models.mapping.recurrent import convolution
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slot, Slots, TensorMap


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    hidden = config.get("block_ff_dim", int, None) or config.get("intermediate_size", int)
    if config.get("block_auto_adjust_ff_dim", bool, False):
        hidden = 2 * hidden // 3
        if multiplier := config.get("block_ffn_dim_multiplier", float, None):
            unit = config.get("block_multiple_of", int)
            hidden = -(-int(multiplier * hidden) // unit) * unit
    return lfm2_layout(config.changed({"intermediate_size": hidden}), writer)


def lfm2_layout(
    config: Settings, writer: GGUFWriter, sparse: Slots | None = None, dense_blocks: int = 0
) -> TensorMap:
    """If there are experts, the blocks after the first `dense_blocks` have them."""
    config.require_neutral({"conv_bias": (False,), "block_use_swiglu": (True,), "use_pos_enc": (True,)})
    is_tied = config.get("tie_embedding", bool, config.get("tie_word_embeddings", bool, True))
    usual = config.changed({"rms_norm_eps": config.get("norm_eps", float), "tie_word_embeddings": is_tied})
    model = read_decoder(usual, handles=("use_qk_norm", "num_local_experts"))
    if model.heads * model.key_size != model.width:  # llama.cpp takes the one for the other
        raise config.unsupported(f"head_dim = {model.key_size}")
    attends, taps, width = _attends(config), config.get("conv_L_cache", int), model.width
    model.add_to(writer, attends)
    writer.add_shortconv_l_cache(taps)
    add_rope(config, writer, model.key_size)

    norms = {
        MODEL_TENSOR.ATTN_NORM: model.norm("operator_norm"),
        MODEL_TENSOR.FFN_NORM: model.norm("ffn_norm"),
    }
    attention = model.attention() | {
        MODEL_TENSOR.ATTN_OUT: Slot((width, width), "self_attn.out_proj.weight"),
        MODEL_TENSOR.ATTN_Q_NORM: model.norm("self_attn.q_layernorm", model.key_size),
        MODEL_TENSOR.ATTN_K_NORM: model.norm("self_attn.k_layernorm", model.key_size),
    }
    short_convolution = {
        MODEL_TENSOR.SHORTCONV_INPROJ: Slot((3 * width, width), "conv.in_proj.weight"),
        MODEL_TENSOR.SHORTCONV_CONV: convolution("conv.conv", width, taps),
        MODEL_TENSOR.SHORTCONV_OUTPROJ: Slot((width, width), "conv.out_proj.weight"),
    }
    dense = {
        MODEL_TENSOR.FFN_GATE: Slot((model.hidden, width), "feed_forward.w1.weight"),
        MODEL_TENSOR.FFN_UP: Slot((model.hidden, width), "feed_forward.w3.weight"),
        MODEL_TENSOR.FFN_DOWN: Slot((width, model.hidden), "feed_forward.w2.weight"),
    }

    def block(index: int) -> Slots:
        mixer = attention if attends[index] else short_convolution
        return norms | mixer | (sparse if sparse and index >= dense_blocks else dense)

    outer = model.outer() | {MODEL_TENSOR.TOKEN_EMBD_NORM: model.norm("embedding_norm")}
    del outer[MODEL_TENSOR.OUTPUT_NORM]  # despite its name, the other is the last norm
    return TensorMap(model.blocks, model.vocab_size, outer, block)


def _attends(config: Settings) -> list[bool]:
    if (names := config.get("layer_types", list, None)) is not None:
        return layer_kinds(config, names, {"full_attention": True, "conv": False})
    listed = config.get("full_attn_idxs", list, None)
    return [listed is None or index in listed for index in range(block_count(config))]


DEFAULTS = {"max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3}
_DEFAULTS = DEFAULTS | {
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1,
    "block_multiple_of": 256,
}
FAMILIES = [Family(("Lfm2ForCausalLM",), ("lfm2",), _describe, _DEFAULTS, ("lfm2",), ships_code=True)]
