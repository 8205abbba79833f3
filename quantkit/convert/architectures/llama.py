"""Llama, Mistral and Mixtral."""

from gguf import MODEL_ARCH, MODEL_TENSOR, GGUFWriter

from quantkit.convert.architecture import Architecture, Presence, Slots, TensorMap
from quantkit.convert.decoder import Decoder, read_decoder
from quantkit.convert.experts import add_experts
from quantkit.convert.rope import add_rope, llama3_divisors
from quantkit.convert.settings import Settings


def _describe_dense(config: Settings, writer: GGUFWriter) -> TensorMap:
    model = read_decoder(config)
    return llama_layout(config, writer, model, model.feed_forward(_stated(config, "mlp_bias")))


def _describe_mixtral(config: Settings, writer: GGUFWriter) -> TensorMap:
    model = read_decoder(config, handles=("num_local_experts",))
    experts = add_experts(config, writer, "num_local_experts", "intermediate_size")
    return llama_layout(config, writer, model, experts.routed("block_sparse_moe", "w1 w3 w2"))


def llama_layout(config: Settings, writer: GGUFWriter, model: Decoder, feed_forward: Slots) -> TensorMap:
    model.add_to(writer)
    rope = add_rope(config, writer, model.key_size, also=("llama3",))
    divisors = llama3_divisors(rope, model.key_size)
    bias = _stated(config, "attention_bias")
    block = model.norms() | model.attention(bias, bias, adjacent_pairs=True) | feed_forward
    computed = {} if divisors is None else {MODEL_TENSOR.ROPE_FREQS: divisors}
    return TensorMap(model.blocks, model.vocab_size, model.outer(), lambda _: block, computed)


def _stated(config: Settings, key: str) -> Presence:
    return Presence.LIKELY if config.values.get(key) else Presence.UNLIKELY


LLAMA = Architecture(MODEL_ARCH.LLAMA, _describe_dense)
MISTRAL = Architecture(MODEL_ARCH.LLAMA, _describe_dense, {"sliding_window": 4096})
MIXTRAL = Architecture(
    MODEL_ARCH.LLAMA,
    _describe_mixtral,
    {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
)
