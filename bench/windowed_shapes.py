"""The shapes of Gemma 4 E2B, Gemma 4 26B-A4B and gpt-oss-20b, for `synthetic.py`."""

from dataclasses import replace
from typing import Any

from tests.tiny_decoders import DECODERS
from tests.tiny_parts import Block, Shapes, Uniform

_GEMMA4 = {
    "context_length": 131072,
    "attention.key_length": 512,
    "attention.value_length": 512,
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e6,
    "rope.freq_base_swa": 1e4,
    "rope.dimension_count_swa": 256,
    "final_logit_softcapping": 30.0,
}
_E2B = {"embedding_length": 1536, "attention.head_count_kv": 1, "attention.sliding_window": 512}
_A4B = {
    "embedding_length": 2816,
    "feed_forward_length": 2112,
    "attention.head_count": 16,
    "attention.sliding_window": 1024,
    "expert_count": 128,
    "expert_used_count": 8,
    "expert_feed_forward_length": 704,
}
_GPT_OSS = {
    "context_length": 131072,
    "embedding_length": 2880,
    "feed_forward_length": 2880,
    "attention.head_count": 64,
    "attention.head_count_kv": 8,
    "attention.sliding_window": 128,
    "rope.freq_base": 150000.0,
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
    "expert_count": 32,
    "expert_used_count": 4,
    "expert_feed_forward_length": 2880,
}


def e2b_layers(count: int) -> dict[str, Any]:
    """As in the real one, up to 4 in 7 share a cache, in whole periods."""
    shared = min(count * 4 // 7 // 5 * 5, max(0, count - 5))
    return {
        "attention.shared_kv_layers": shared,
        "attention.sliding_window_pattern": [(count - 1 - index) % 5 > 0 for index in range(count)],
        "feed_forward_length": [6144] * (count - shared) + [12288] * shared,
    }


def a4b_layers(count: int) -> dict[str, Any]:
    is_local = [(count - 1 - index) % 6 > 0 for index in range(count)]
    kv_heads = [8 if flag else 2 for flag in is_local]
    return {"attention.sliding_window_pattern": is_local, "attention.head_count_kv": kv_heads}


def _mild_biases(block: Block) -> Shapes:
    """Large ones would send every token to the same experts."""
    shape = block["expert_count"], block.width
    return {f"ffn_{role}_exps.bias": Uniform(shape, -0.01, 0.01) for role in ("gate", "up", "down")}


GPT_OSS_MODEL = replace(DECODERS["gpt-oss"], block=(*DECODERS["gpt-oss"].block, _mild_biases)).but(_GPT_OSS)
E2B_MODEL, A4B_MODEL = (
    DECODERS["gemma4"].but(_GEMMA4 | _E2B),
    DECODERS["gemma4-experts"].but(_GEMMA4 | _A4B),
)
