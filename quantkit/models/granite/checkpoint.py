"""Dense Granite: Llama with four multipliers.

Granite 4 has one class for three architectures. It is this one if it has neither Mamba-2 nor experts.
"""

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.llama.checkpoint import llama_layout
from quantkit.models.mapping.decoder import (
    Decoder,
    block_count,
    layer_kinds,
    read_decoder,
    stated,
)
from quantkit.models.mapping.recurrent import NO_STEP_LIMIT, add_mamba2
from quantkit.models.mapping.rope import add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Part, Slot, Slots, TensorMap

TOKENIZERS = ("refact", "dbrx")


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    model = read_granite(config, writer)
    return llama_layout(config, writer, model, model.feed_forward(stated(config, "mlp_bias")))


def read_granite(config: Settings, writer: GGUFWriter) -> Decoder:
    multipliers = {
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }
    model = read_decoder(config, handles=(*multipliers, "num_local_experts"))
    for key, add in multipliers.items():
        add(config.get(key, float, 1.0))
    return model


def shared_mlp(hidden: int, width: int) -> list[Slot]:
    """Its gate, up and down."""
    both = ("shared_mlp.input_linear.weight", (2 * hidden, width))
    inward = [Slot((hidden, width), Part(*both, first_row)) for first_row in (0, hidden)]
    return [*inward, Slot((width, hidden), "shared_mlp.output_linear.weight")]


def describe_dense_4(config: Settings, writer: GGUFWriter) -> TensorMap:
    """Without experts, the shared one is the whole feed-forward part."""
    hidden = config.get("shared_intermediate_size", int)
    model = read_granite(config.changed({"intermediate_size": hidden}), writer)
    writer.add_expert_count(0)
    writer.add_expert_used_count(0)
    writer.add_expert_shared_feed_forward_length(hidden)
    kinds = (MODEL_TENSOR.FFN_GATE, MODEL_TENSOR.FFN_UP, MODEL_TENSOR.FFN_DOWN)
    return granite_4_layout(
        config, writer, model, dict(zip(kinds, shared_mlp(hidden, model.width), strict=True))
    )


def granite_4_layout(config: Settings, writer: GGUFWriter, model: Decoder, feed_forward: Slots) -> TensorMap:
    config.require_neutral(
        {"normalization_function": ("rmsnorm",), "position_embedding_type": ("rope", "nope")}
    )
    attends = attending_layers(config)
    if not all(attends):  # llama.cpp runs only this kind of Mamba-2
        config.require_neutral(
            {
                "mamba_expand": (2,),
                "mamba_proj_bias": (False,),
                "mamba_conv_bias": (True,),
                "time_step_limit": NO_STEP_LIMIT,
            }
        )
    model.add_to(writer, attends)
    add_rope(config, writer, model.key_size)
    writer.add_rope_scaling_finetuned(
        config.values.get("position_embedding_type") == "rope"
    )  # false turns RoPE off
    bias = stated(config, "attention_bias")
    attention = model.attention(bias, bias, adjacent_pairs=True)
    mamba = add_mamba2(
        config,
        writer,
        "mamba",
        heads=config.get("mamba_n_heads", int),
        inner=config.get("mamba_expand", int) * model.width,
        groups=config.get("mamba_n_groups", int),
        state=config.get("mamba_d_state", int),
        taps=config.get("mamba_d_conv", int),
    )

    def block(index: int) -> Slots:
        return model.norms() | (attention if attends[index] else mamba) | feed_forward

    return TensorMap(model.blocks, model.vocab_size, model.outer(), block)


def attending_layers(config: Settings) -> list[bool]:
    names = config.get("layer_types", list, None) or config.get("layers_block_type", list, None)
    kinds = {"attention": True, "full_attention": True, "mamba": False, "linear_attention": False}
    return layer_kinds(config, names or ["mamba"] * block_count(config), kinds)


_DEFAULTS_4 = {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}
GRANITE_4 = Family(
    ("GraniteMoeHybridForCausalLM",),
    ("granitemoehybrid",),
    describe_dense_4,
    _DEFAULTS_4,
    TOKENIZERS,
    takes=lambda config: all(attending_layers(config)) and not config.count("num_local_experts"),
)
FAMILIES = [Family(("GraniteForCausalLM",), ("granite",), _describe, {}, TOKENIZERS), GRANITE_4]
