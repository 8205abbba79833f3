"""nomic-embed-text v1 and v1.5. Nomic's own code and transformers name the settings differently."""

from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.bert.checkpoint import Encoder, affine
from quantkit.models.mapping.decoder import Neutral, block_count
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slot, Slots, TensorMap

CLASSES, MODEL_TYPES = ("NomicBertModel",), ("nomic_bert",)
PERIOD = "moe_every_n_layers"
BIASES = ("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias")
_NOMICS_NAMES = {
    "num_hidden_layers": "n_layer",
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_attention_heads": "n_head",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}
_SWITCHES = "causal prenorm parallel_block use_rms_norm rotary_emb_interleaved"
_NEUTRAL: Neutral = {
    **dict.fromkeys(_SWITCHES.split(), (False,)),
    "rotary_emb_fraction": (1,),
    "rotary_emb_scale_base": (),
}
_GATED: Neutral = {
    **dict.fromkeys(BIASES, (False,)),
    "activation_function": ("swiglu",),
    "hidden_act": ("silu",),
}
_TRAINED = 2048


def encoder_of(config: Settings, writer: GGUFWriter) -> tuple[Encoder, TensorMap]:
    """Its blocks lack their feed-forward parts."""
    config.require_neutral(_NEUTRAL)
    config = config.with_defaults(
        {name: config.values[own] for name, own in _NOMICS_NAMES.items() if own in config.values}
    )
    model, rope = Encoder.read(config), config.section("rope_parameters")
    config.require_neutral({"head_dim": (model.width // model.heads,)})
    # Dynamic scaling starts only beyond the trained length, which is the context.
    rope.require_neutral({"rope_type": ("default", "dynamic")})
    trained = config.get("max_trained_positions", int, config.get("max_position_embeddings", int, _TRAINED))
    model.add_to(writer, trained)
    writer.add_rope_freq_base(rope.get("rope_theta", float, config.get("rope_theta", float, 1000.0)))
    width = model.width
    block: Slots = {
        MODEL_TENSOR.ATTN_QKV: Slot((3 * width, width), "attn.Wqkv.weight"),
        MODEL_TENSOR.ATTN_OUT: Slot((width, width), "attn.out_proj.weight"),
        MODEL_TENSOR.ATTN_OUT_NORM: affine("norm1", width),
        MODEL_TENSOR.LAYER_OUT_NORM: affine("norm2", width),
    }
    prefixes = {index: f"encoder.layers.{index}." for index in range(block_count(config))}
    outer = model.embeddings("emb_ln")
    return model, TensorMap(
        model.blocks, model.vocab_size, outer, lambda _: block, unused=("pooler.",), prefixes=prefixes
    )


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(_GATED)
    model, layout = encoder_of(config, writer)
    inward = model.hidden, model.width
    block = layout.block(0) | {
        MODEL_TENSOR.FFN_GATE: Slot(inward, "mlp.fc12.weight"),
        MODEL_TENSOR.FFN_UP: Slot(inward, "mlp.fc11.weight"),
        MODEL_TENSOR.FFN_DOWN: Slot(inward[::-1], "mlp.fc2.weight"),
    }
    return replace(layout, block=lambda _: block)


def _is_dense(config: Settings) -> bool:
    return not config.values.get(PERIOD)


FAMILIES = [Family(CLASSES, MODEL_TYPES, _describe, ships_code=True, takes=_is_dense)]
