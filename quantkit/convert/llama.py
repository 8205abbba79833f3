"""Llama and Mistral checkpoints."""

import logging

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.convert.architecture import Layout, Slot
from quantkit.convert.rope import add_rope
from quantkit.convert.settings import Settings

_MISTRAL_WINDOW = 4096  # what transformers assumes
# Settings that change the computation and that a llama GGUF cannot hold, with their harmless values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "rope_interleaved": (False,),
    "no_rope_layers": ([],),
    "use_qk_norm": (False,),
    "clip_qkv": (),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "num_local_experts": (0,),
}


def describe_llama(config: Settings, writer: GGUFWriter) -> Layout:
    config.require_neutral(_NEUTRAL)
    blocks = config.get("num_hidden_layers", int)
    width = config.get("hidden_size", int)
    hidden = config.get("intermediate_size", int)
    vocab_size = config.get("vocab_size", int)
    heads = config.get("num_attention_heads", int)
    kv_heads = config.get("num_key_value_heads", int, heads)
    head_size = config.get("head_dim", int, width // heads)
    if heads % kv_heads:
        raise config.damaged(f"{heads} attention heads cannot share {kv_heads} key-value heads evenly")
    if head_size % 2 or not 0 < head_size <= 1 << 16:
        raise config.damaged(f"a head of {head_size} values cannot be rotated in pairs")

    writer.add_block_count(blocks)
    writer.add_context_length(_context_length(config))
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", float, 1e-6))
    writer.add_vocab_size(vocab_size)
    divisors = add_rope(config, writer, head_size)

    norm = Slot((width,))
    return Layout(
        blocks,
        vocab_size,
        outer={
            MODEL_TENSOR.TOKEN_EMBD: Slot((vocab_size, width)),
            MODEL_TENSOR.OUTPUT_NORM: norm,
            MODEL_TENSOR.OUTPUT: Slot((vocab_size, width)),
        },
        block={
            MODEL_TENSOR.ATTN_NORM: norm,
            MODEL_TENSOR.ATTN_Q: _projection(heads * head_size, width, rotary_head_size=head_size),
            MODEL_TENSOR.ATTN_K: _projection(kv_heads * head_size, width, rotary_head_size=head_size),
            MODEL_TENSOR.ATTN_V: _projection(kv_heads * head_size, width),
            MODEL_TENSOR.ATTN_OUT: _projection(width, heads * head_size),
            MODEL_TENSOR.FFN_NORM: norm,
            MODEL_TENSOR.FFN_GATE: _projection(hidden, width),
            MODEL_TENSOR.FFN_UP: _projection(hidden, width),
            MODEL_TENSOR.FFN_DOWN: _projection(width, hidden),
        },
        computed={} if divisors is None else {MODEL_TENSOR.ROPE_FREQS: divisors},
    )


def _projection(outputs: int, inputs: int, rotary_head_size: int | None = None) -> Slot:
    return Slot((outputs, inputs), may_have_bias=True, rotary_head_size=rotary_head_size)


def _context_length(config: Settings) -> int:
    context = config.get("max_position_embeddings", int, 2048)
    if "sliding_window" in config.nulls or not config.get("use_sliding_window", bool, True):
        return context
    is_mistral = config.get("model_type", str, None) == "mistral"
    window = config.get("sliding_window", int, _MISTRAL_WINDOW if is_mistral else context)
    if window >= context:
        return context
    logging.getLogger("quantkit").warning(
        f"{config.path} has a sliding window, which a llama GGUF cannot hold. The context is set to the "
        f"window's {window:,} tokens, not {context:,}; up to there the results are the same."
    )
    return window
