"""The decoder that all architectures vary: blocks of attention and a feed-forward, each after an RMS norm."""

from quantkit.graph import Node, Ops
from quantkit.graph.rope import Rope
from quantkit.models.config import MAX_HEAD_SIZE, MAX_LAYERS, Config
from quantkit.models.feed_forward import Mixture, gated_mlp


class Decoder:
    """An architecture sets these attributes, and overrides the methods in which it differs.

    It reads all its keys in `__init__`: one that is unread after that refuses the file (see `keys.py`).
    """

    neox = False
    qk_norm = False
    activation_names: tuple[str, ...] = ("silu", "swiglu")
    residual_scale = 1.0
    mixture: Mixture | None = None

    def __init__(self, config: Config, ops: Ops) -> None:
        blocks = config.count("block_count", high=MAX_LAYERS)
        self.layer_count = blocks - config.count("nextn_predict_layers", 0, low=0, high=blocks - 1)
        for index in range(self.layer_count, blocks):  # they draft further tokens
            ops.skip(f"blk.{index}.")
        self.width = config.count("embedding_length")
        self.vocabulary = config.vocabulary()
        self.ffn_widths = config.per_layer("feed_forward_length", blocks)
        self.heads = config.per_layer("attention.head_count", blocks)
        self.kv_heads = config.per_layer("attention.head_count_kv", blocks, self.heads)
        if any(
            kv and (heads < kv or heads % kv) for heads, kv in zip(self.heads, self.kv_heads, strict=True)
        ):
            raise config.invalid("attention.head_count_kv", "a divisor of the head count")
        usual_size = self.width // max(1, *self.heads)
        self.key_size = config.count("attention.key_length", usual_size, low=2, high=MAX_HEAD_SIZE)
        self.value_size = config.count("attention.value_length", usual_size, high=MAX_HEAD_SIZE)
        self.score_scale: float = config.number("attention.scale", 0.0) or self.key_size**-0.5
        self.epsilon = config.number("attention.layer_norm_rms_epsilon")
        config.expect("hidden_activation", *self.activation_names)
        self.rope = config.rope(ops, self.key_size, neox=self.neox)

    def embed(self, ops: Ops) -> Node:
        return ops.embedding("token_embd", self.vocabulary, self.width)

    def layer(self, ops: Ops, x: Node, index: int) -> Node:
        name = f"blk.{index}."
        if self.kv_heads[index]:
            h = ops.rms_norm(x, name + "attn_norm", self.epsilon)
            x += self.attention(ops, h, index) * self.residual_scale
        if self.ffn_widths[index]:
            h = ops.rms_norm(x, name + "ffn_norm", self.epsilon)
            for branch in self.feed_forward(ops, h, index):
                x += branch * self.residual_scale
        return x

    def head(self, ops: Ops, x: Node) -> Node:
        h = ops.rms_norm(ops.logit_rows(x), "output_norm", self.epsilon)
        return ops.linear(h, "output" if ops.has("output.weight") else "token_embd", self.vocabulary)

    def attention(self, ops: Ops, h: Node, index: int) -> Node:
        name, heads, kv_heads = f"blk.{index}.", self.heads[index], self.kv_heads[index]
        widths = [heads * self.key_size, kv_heads * self.key_size, kv_heads * self.value_size]
        q, k, v = self.qkv(ops, h, name, widths)
        if self.qk_norm:
            q = ops.rms_norm(q, name + "attn_q_norm", self.epsilon, heads=heads)
            k = ops.rms_norm(k, name + "attn_k_norm", self.epsilon, heads=kv_heads)
        rope, window = self.rope_and_window(index)
        h = ops.attention(
            q, k, v, layer=index, kv_heads=kv_heads, rope=rope, scale=self.score_scale, window=window
        )
        return ops.linear(h, name + "attn_output", self.width)

    def qkv(self, ops: Ops, h: Node, name: str, widths: list[int]) -> list[Node]:
        return [ops.linear(h, f"{name}attn_{role}", size) for role, size in zip("qkv", widths, strict=True)]

    def rope_and_window(self, index: int) -> tuple[Rope, int | None]:
        return self.rope, None

    def feed_forward(self, ops: Ops, h: Node, index: int) -> list[Node]:
        """Branches to add up. Kept apart, each takes the sum so far into its last product."""
        if self.mixture and index >= self.mixture.first_layer:
            return self.mixture.branches(ops, h, index)
        return [gated_mlp(ops, h, index, self.ffn_widths[index])]
