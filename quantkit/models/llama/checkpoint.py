"""Llama, Mistral and Mixtral, and the language model of SmolVLM."""

from dataclasses import replace

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import Decoder, read_decoder, stated
from quantkit.models.mapping.experts import add_experts
from quantkit.models.mapping.rope import add_rope, llama3_divisors
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Slots, TensorMap


def _describe_dense(config: Settings, writer: GGUFWriter) -> TensorMap:
    model = read_decoder(config)
    return llama_layout(config, writer, model, model.feed_forward(stated(config, "mlp_bias")))


def _describe_smolvlm(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.section("text_config").require_neutral({"model_type": ("llama",)})
    return replace(_describe_dense(config, writer), unused=("vision_model.", "connector."))


def _describe_mixtral(config: Settings, writer: GGUFWriter) -> TensorMap:
    model = read_decoder(config, handles=("num_local_experts",))
    experts = add_experts(config, writer, "num_local_experts", "intermediate_size")
    return llama_layout(config, writer, model, experts.routed("block_sparse_moe", "w1 w3 w2"))


def llama_layout(config: Settings, writer: GGUFWriter, model: Decoder, feed_forward: Slots) -> TensorMap:
    model.add_to(writer)
    rope = add_rope(config, writer, model.key_size, also=("llama3",))
    divisors = llama3_divisors(rope, model.key_size)
    bias = stated(config, "attention_bias")
    block = model.norms() | model.attention(bias, bias, adjacent_pairs=True) | feed_forward
    computed = {} if divisors is None else {MODEL_TENSOR.ROPE_FREQS: divisors}
    return TensorMap(model.blocks, model.vocab_size, model.outer(), lambda _: block, computed)


_MIXTRAL_DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts_per_tok": 2,
}
_SMOLVLM = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
FAMILIES = [
    Family(("LlamaForCausalLM",), ("llama",), _describe_dense),
    Family(("MistralForCausalLM",), ("mistral",), _describe_dense, {"sliding_window": 4096}),
    Family(("MixtralForCausalLM",), ("mixtral",), _describe_mixtral, _MIXTRAL_DEFAULTS),
    Family(_SMOLVLM, ("idefics3", "smolvlm"), _describe_smolvlm, {"num_attention_heads": 32}),
]
