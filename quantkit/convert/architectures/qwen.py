"""Qwen2 and 2.5, Qwen3, and Qwen3's mixtures of experts."""

from gguf import MODEL_ARCH, GGUFWriter

from quantkit.convert.architecture import Architecture, Presence, Slots, TensorMap
from quantkit.convert.decoder import NO_BIASES, Decoder, read_decoder
from quantkit.convert.experts import add_experts
from quantkit.convert.rope import add_rope
from quantkit.convert.settings import Settings


def _describe_qwen2(config: Settings, writer: GGUFWriter) -> TensorMap:
    model = read_decoder(config)
    if model.heads * model.key_size != model.width:  # llama.cpp takes the one for the other
        raise config.unsupported(f"head_dim = {model.key_size}")
    return _layout(config, writer, model, model.attention(bias=Presence.REQUIRED) | model.feed_forward())


def _describe_qwen3(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES)
    model = read_decoder(config, handles=("use_qk_norm",))
    return _layout(config, writer, model, model.attention() | model.head_norms() | model.feed_forward())


def _describe_qwen3_moe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral(NO_BIASES)
    config.require_neutral({"norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)})
    model = read_decoder(config, handles=("use_qk_norm", "num_local_experts"))
    experts = add_experts(config, writer, "num_experts", "moe_intermediate_size")
    return _layout(config, writer, model, model.attention() | model.head_norms() | experts.routed())


def _layout(config: Settings, writer: GGUFWriter, model: Decoder, block: Slots) -> TensorMap:
    model.add_to(writer)
    add_rope(config, writer, model.key_size)
    return TensorMap(model.blocks, model.vocab_size, model.outer(), lambda _: model.norms() | block)


_DEFAULTS = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
QWEN2 = Architecture(MODEL_ARCH.QWEN2, _describe_qwen2, _DEFAULTS)
QWEN3 = Architecture(MODEL_ARCH.QWEN3, _describe_qwen3, _DEFAULTS | {"head_dim": 128})
QWEN3_MOE = Architecture(
    MODEL_ARCH.QWEN3MOE, _describe_qwen3_moe, _DEFAULTS | {"num_experts_per_tok": 8, "norm_topk_prob": False}
)
