"""Tiny models of the decoders that only recombine what those of `CASES` have, and so skip most sweeps."""

from dataclasses import replace

from tests import tiny_parts as parts
from tests.tiny_models import CASES, YARN, Tiny
from tests.tiny_parts import Block, Part, Shapes, Uniform


def _gemma4_block(block: Block) -> Shapes:
    width, is_local = block.width, block["attention.sliding_window_pattern"]
    size = block["attention.key_length_swa" if is_local else "attention.key_length"]
    q, kv = block["attention.head_count"] * size, block["attention.head_count_kv"] * size
    found: Shapes = {
        "attn_q": (q, width),
        "attn_q_norm.weight": Uniform((size,), size**-0.5, 2 * size**-0.5),  # the scores have no scale
        "attn_output": (width, q),
        "layer_output_scale.weight": Uniform((1,), 0.5, 0.9),
    }
    if block.index < block["block_count"] - block.get("attention.shared_kv_layers"):
        found |= {"attn_k": (kv, width), "attn_k_norm": (size,)}
        found |= {"attn_v": (kv, width)} if is_local or not block.has_experts else {}
    if per_layer := block["embedding_length_per_layer_input"]:
        found |= {"inp_gate": (per_layer, width), "proj": (width, per_layer), "post_norm": (width,)}
    if block.has_experts:
        experts, inner = block["expert_count"], block["expert_feed_forward_length"]
        found |= parts.norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")(block) | {
            "ffn_gate_inp": (experts, width),
            "ffn_gate_inp.scale": Uniform((width,), width**0.5, 3 * width**0.5),
            "ffn_gate_up_exps": (experts, 2 * inner, width),
            "ffn_down_exps": (experts, width, inner),
            "ffn_down_exps.scale": Uniform((experts,), 0.5, 1.5),
        }
    return found | parts.feed_forward()(Block({**block.keys, "expert_count": 0}, block.index))


def _gemma4_outer(block: Block) -> Shapes:
    found: Shapes = {"rope_freqs.weight": Uniform((block["attention.key_length"] // 2,), 1, 8)}
    if size := block["embedding_length_per_layer_input"]:
        every = size * block["block_count"]
        found |= {
            "per_layer_token_embd": (0, every),
            "per_layer_model_proj": (every, block.width),
            "per_layer_proj_norm": (size,),
        }
    return found


def _gpt_oss_vectors(block: Block) -> Shapes:
    """The inner biases are large enough to reach the clamps."""
    experts, inner = block["expert_count"], block["expert_feed_forward_length"]
    return {
        "attn_output.bias": (block.width,),
        "attn_sinks.weight": Uniform((block["attention.head_count"],), 0, 4),
        "ffn_gate_inp.bias": (experts,),
        "ffn_gate_exps.bias": Uniform((experts, inner), -30, 8),
        "ffn_up_exps.bias": Uniform((experts, inner), -9, 9),
        "ffn_down_exps.bias": Uniform((experts, block.width), -3, 3),
    }


def _long_rope(block: Block) -> Shapes:
    pairs = (block["rope.dimension_count"] // 2,)
    return {
        "rope_factors_short.weight": Uniform(pairs, 1, 2),
        "rope_factors_long.weight": Uniform(pairs, 2, 8),
    }


def _gate(*, by_head: bool) -> Part:
    def shapes(block: Block) -> Shapes:
        size = 1 if by_head else block["attention.value_length"]
        return {"attn_gate": (block["attention.head_count"] * size, block.width)}

    return shapes


_NO_YARN = dict.fromkeys(YARN)
_WINDOW = {"attention.sliding_window": 13}
_LOCAL_FIRST = {**_WINDOW, "attention.sliding_window_pattern": [True, False], "rope.freq_base_swa": 30.0}
_EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 256}
_BIASED_EXPERTS = {
    **_EXPERTS,
    "leading_dense_block_count": 1,
    "expert_shared_count": 1,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.5,
}
_SECTIONS = {"rope.dimension_sections": [11, 11, 10, 0]}
_HALF_TURNS = {"rope.dimension_count": 32}
_GEMMA4 = {
    **_NO_YARN,
    **_LOCAL_FIRST,
    "attention.key_length_swa": 32,
    "attention.value_length_swa": 32,
    "rope.dimension_count_swa": 32,
    "final_logit_softcapping": 5.0,
}
_GEMMA4_SMALL = {
    "block_count": 4,
    "feed_forward_length": [256, 256, 512, 512],
    "attention.sliding_window_pattern": [True, False] * 2,
    "attention.shared_kv_layers": 2,
    "embedding_length_per_layer_input": 256,
}
_GEMMA4_LARGE = {**_EXPERTS, "attention.head_count_kv": [4, 2], "embedding_length_per_layer_input": 0}
_MISTRAL3 = {
    "rope.scaling.original_context_length": 8,
    "rope.scaling.yarn_beta_fast": 2.0,
    "rope.scaling.yarn_beta_slow": 0.25,
    "rope.scaling.yarn_log_multiplier": 0.7,
    "attention.temperature_scale": 0.3,
}
_PHI3 = {
    **_NO_YARN,
    "attention.head_count": 4,
    "rope.dimension_count": 48,
    "rope.scaling.original_context_length": 64,
    "rope.scaling.attn_factor": 1.2,
}
_LAGUNA = {
    **_BIASED_EXPERTS,
    **_HALF_TURNS,
    **_WINDOW,
    "attention.head_count": [4, 8],
    "rope.dimension_count_swa": 64,
    "rope.freq_base_swa": 30.0,
}

_NORMS = parts.norms("attn_norm", "ffn_norm")
_FOUR_NORMS = parts.norms("attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm")
_NORMS_AROUND_ATTENTION = parts.norms("attn_norm", "post_attention_norm")
_FFN, _BIASED_FFN = parts.feed_forward(), parts.feed_forward(biased=True)
_GEMMA4_MODEL = Tiny(
    "gemma4", _GEMMA4, (_FOUR_NORMS, _gemma4_block), small_embedding=True, outer=[_gemma4_outer]
)

DECODERS = {
    "gemma2": Tiny(
        "gemma2",
        {**_WINDOW, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 9.0},
        (_FOUR_NORMS, parts.attention(), _FFN),
        tied_output=True,
    ),
    "gemma4": _GEMMA4_MODEL.but(_GEMMA4_SMALL),
    "gemma4-experts": _GEMMA4_MODEL.but(_GEMMA4_LARGE),
    "gpt-oss": Tiny(
        "gpt-oss",
        {**_EXPERTS, **_WINDOW},
        (_NORMS_AROUND_ATTENTION, parts.attention(biased=True), _FFN, _gpt_oss_vectors),
    ),
    "mistral3": Tiny("mistral3", _MISTRAL3),
    "phi3": Tiny(
        "phi3", _PHI3, (_NORMS, parts.attention(fused=True), parts.fused_feed_forward), outer=[_long_rope]
    ),
    "qwen2vl": replace(CASES["qwen2"], architecture="qwen2vl").but(_SECTIONS),
    "qwen3vl": replace(CASES["qwen3"], architecture="qwen3vl").but(_SECTIONS),
    "qwen3vlmoe": replace(CASES["qwen3moe"], architecture="qwen3vlmoe").but(_SECTIONS),
    "glm4": Tiny("glm4", _HALF_TURNS, (_FOUR_NORMS, parts.attention(biased=True), parts.fused_feed_forward)),
    "glm4moe": Tiny(
        "glm4moe",
        {**_BIASED_EXPERTS, **_HALF_TURNS},
        (
            _NORMS_AROUND_ATTENTION,
            parts.attention(biased=True, qk_norm=True),
            _BIASED_FFN,
            parts.draft_head("nextn.shared_head_norm"),
        ),
    ),
    "smollm3": Tiny("smollm3", {"block_count": 4}),
    "laguna": Tiny(
        "laguna", _LAGUNA, (_NORMS, parts.attention(qk_norm=True), _gate(by_head=True), _BIASED_FFN)
    ),
    "muse-glimmer": Tiny(
        "muse-glimmer",
        {**_NO_YARN, **_LOCAL_FIRST, "logit_scale": 0.5, "final_logit_softcapping": 5.0},
        (_FOUR_NORMS, parts.attention(qk_norm=True), _gate(by_head=False), _FFN),
        head_gain=4.0,
    ),
    "spark2_5": Tiny(
        "spark2_5",
        {**_LOCAL_FIRST, **_HALF_TURNS, "rope.dimension_count_swa": 64},
        (_NORMS, parts.attention(fused=True), _gate(by_head=True), _FFN),
    ),
}
