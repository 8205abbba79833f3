"""Nemotron-H and Nemotron Nano 2. A block has just one of Mamba-2, attention and a feed-forward part."""

from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import (
    Neutral,
    layer_kinds,
    read_decoder,
    stated,
)
from quantkit.models.mapping.draft_head import joining, keeps_head
from quantkit.models.mapping.recurrent import NO_STEP_LIMIT, add_mamba2
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slot, Slots, TensorMap

MAMBA, ATTENTION, DENSE, EXPERTS = "M", "*", "-", "E"
_KINDS = {kind: kind for kind in (MAMBA, ATTENTION, DENSE, EXPERTS)} | {
    "mamba": MAMBA,
    "linear_attention": MAMBA,
    "attention": ATTENTION,
    "full_attention": ATTENTION,
    "mlp": DENSE,
    "moe": EXPERTS,
}
_OLDER_NAMES = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel"}
_NEUTRAL: Neutral = {
    "mlp_hidden_act": ("relu2",),
    "mamba_hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "use_bias": (False,),
    "use_conv_bias": (True,),
    "mamba_conv_bias": (True,),
    "mamba_proj_bias": (False,),
    "time_step_limit": NO_STEP_LIMIT,
    "mamba_dt_limit": NO_STEP_LIMIT,
}


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    hidden, width = config.get("intermediate_size", int), config.get("hidden_size", int)
    bias = stated(config, "mlp_bias")
    dense = {
        MODEL_TENSOR.FFN_UP: Slot((hidden, width), "mixer.up_proj.weight", bias=bias),
        MODEL_TENSOR.FFN_DOWN: Slot((width, hidden), "mixer.down_proj.weight", bias=bias),
    }
    return nemotron_layout(config, writer, hidden, dense)


def block_kinds(config: Settings) -> list[str]:
    listed = config.get("layers_block_type", list, None) or config.get("layer_types", list, None)
    names = listed or list(config.get("hybrid_override_pattern", str))
    return layer_kinds(config.changed({"num_hidden_layers": len(names)}), names, _KINDS)


def nemotron_layout(config: Settings, writer: GGUFWriter, hidden: int, feed_forward: Slots) -> TensorMap:
    config.require_neutral(_NEUTRAL)
    kinds, epsilon = block_kinds(config), config.get("layer_norm_epsilon", float)
    renamed = {new: config.values[old] for old, new in _OLDER_NAMES.items() if old in config.values}
    config = config.changed(
        renamed | {"num_hidden_layers": len(kinds), "intermediate_size": hidden, "rms_norm_eps": epsilon}
    )
    config = config.with_defaults({"head_dim": config.get("attention_head_dim", int, 128)})
    model = read_decoder(config, handles=("hidden_act", "num_local_experts"))
    drafts = [True] * (EXPERTS in kinds and keeps_head(config))
    attends, feeds = [kind == ATTENTION for kind in kinds], [kind in (DENSE, EXPERTS) for kind in kinds]
    replace(model, blocks=model.blocks + len(drafts)).add_to(writer, attends + drafts, feeds + drafts)
    if drafts:
        writer.add_nextn_predict_layers(1)
    writer.add_layer_norm_eps(epsilon)
    writer.add_rope_dimension_count(model.width // model.heads)
    writer.add_rope_scaling_finetuned(False)  # which turns RoPE off

    heads = config.get("mamba_num_heads", int)
    mamba = add_mamba2(
        config,
        writer,
        "mixer",
        heads=heads,
        inner=heads * config.get("mamba_head_dim", int),
        groups=config.get("n_groups", int),
        state=config.get("ssm_state_size", int),
        taps=config.get("conv_kernel", int),
    )
    # Nothing rotates the pairs, but llama.cpp's converter reorders them all the same.
    mixers = {MAMBA: mamba, ATTENTION: model.attention(adjacent_pairs=True, module="mixer")}

    def draft_head() -> Slots:
        """A block of attention and one of experts become one."""
        first = joining(model, "final_layernorm") | {MODEL_TENSOR.ATTN_NORM: model.norm("norm")}
        second = feed_forward | {MODEL_TENSOR.ATTN_POST_NORM: model.norm("norm")}
        second[MODEL_TENSOR.NEXTN_SHARED_HEAD_NORM] = first.pop(MODEL_TENSOR.NEXTN_SHARED_HEAD_NORM)
        halves = enumerate((first | mixers[ATTENTION], second))
        return {
            kind: replace(slot, module=f"layers.{n}.") for n, half in halves for kind, slot in half.items()
        }

    def block(index: int) -> Slots:
        if index == model.blocks:
            return draft_head()
        return {MODEL_TENSOR.ATTN_NORM: model.norm("norm")} | mixers.get(kinds[index], feed_forward)

    outer = model.outer() | {
        MODEL_TENSOR.TOKEN_EMBD: Slot((model.vocab_size, model.width), "embeddings.weight"),
        MODEL_TENSOR.OUTPUT_NORM: model.norm("norm_f"),
    }
    if drafts:
        return TensorMap(model.blocks + 1, model.vocab_size, outer, block, prefixes={model.blocks: "mtp."})
    return TensorMap(model.blocks, model.vocab_size, outer, block, unused=("mtp.",))


_DEFAULTS = {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": False,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}
NEMOTRON_H = Family(
    ("NemotronHForCausalLM",),
    ("nemotron_h",),
    _describe,
    _DEFAULTS,
    ("pixtral",),
    ships_code=True,
    takes=lambda config: EXPERTS not in block_kinds(config),
)
FAMILIES = [NEMOTRON_H]
