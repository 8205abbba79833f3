"""Llama 1 to 3, Mistral, SmolLM and other models of their shape."""

from quantkit.errors import UnsupportedError
from quantkit.models.config import MAX_HEAD_SIZE, MAX_LAYERS, Config
from quantkit.runtime.graph import Node, Ops


class Llama:
    def __init__(self, config: Config, ops: Ops) -> None:
        if config.count("expert_count", 0, low=0):
            raise UnsupportedError(
                f"{config.file.path} is a llama with experts, such as Mixtral, which quantkit cannot run. "
                "Use a dense llama."
            )
        self.layer_count = config.count("block_count", high=MAX_LAYERS)
        self.width = config.count("embedding_length")
        self.vocabulary = config.vocabulary()
        self._ffn_widths = config.per_layer("feed_forward_length", self.layer_count)
        self._heads = config.per_layer("attention.head_count", self.layer_count)
        self._kv_heads = config.per_layer("attention.head_count_kv", self.layer_count, self._heads)
        if any(
            kv and (heads < kv or heads % kv) for heads, kv in zip(self._heads, self._kv_heads, strict=True)
        ):
            raise config.invalid("attention.head_count_kv", "a divisor of the head count")
        usual_size = self.width // max(1, *self._heads)
        self._key_size = config.count("attention.key_length", usual_size, low=2, high=MAX_HEAD_SIZE)
        self._value_size = config.count("attention.value_length", usual_size, high=MAX_HEAD_SIZE)
        self._scale = config.number("attention.scale", 0.0) or self._key_size**-0.5
        self._epsilon = config.number("attention.layer_norm_rms_epsilon")
        self._rope = config.rope(ops, self._key_size)

    def embed(self, ops: Ops) -> Node:
        return ops.embedding("token_embd", self.vocabulary, self.width)

    def layer(self, ops: Ops, x: Node, index: int) -> Node:
        name = f"blk.{index}."
        heads, kv_heads, ffn_width = self._heads[index], self._kv_heads[index], self._ffn_widths[index]
        if kv_heads:
            h = ops.rms_norm(x, name + "attn_norm", self._epsilon)
            q = ops.linear(h, name + "attn_q", heads * self._key_size)
            k = ops.linear(h, name + "attn_k", kv_heads * self._key_size)
            v = ops.linear(h, name + "attn_v", kv_heads * self._value_size)
            h = ops.attention(q, k, v, layer=index, kv_heads=kv_heads, rope=self._rope, scale=self._scale)
            x += ops.linear(h, name + "attn_output", self.width)
        if ffn_width:
            h = ops.rms_norm(x, name + "ffn_norm", self._epsilon)
            h = ops.swiglu(
                ops.linear(h, name + "ffn_gate", ffn_width), ops.linear(h, name + "ffn_up", ffn_width)
            )
            x += ops.linear(h, name + "ffn_down", self.width)
        return x

    def head(self, ops: Ops, x: Node) -> Node:
        h = ops.rms_norm(ops.logit_rows(x), "output_norm", self._epsilon)
        return ops.linear(h, "output" if ops.has("output.weight") else "token_embd", self.vocabulary)
