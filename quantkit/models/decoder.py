"""The decoder that all architectures vary: blocks of a mixer and a feed-forward, each after an RMS norm."""

from collections.abc import Collection

from quantkit.errors import UnsupportedError
from quantkit.graph import Node, Ops
from quantkit.graph.rope import Rope
from quantkit.models.config import MAX_HEAD_SIZE, MAX_LAYERS, Config
from quantkit.models.feed_forward import Mixture, gated_mlp
from quantkit.models.mixers import Mixer
from quantkit.models.projections import projections


class Decoder:
    """An architecture sets these attributes, and overrides the methods in which it differs.

    It reads all its keys in `__init__`: one that is unread after that refuses the file (see `keys.py`).
    """

    has_rope = True
    neox = False
    qk_norm = False
    qkv_bias = False
    """Whether the file must have it. It is applied wherever there is one."""
    gated_attention = False
    """Each head of attn_q is followed by a gate for that head's result."""
    ffn_norm = "ffn_norm"
    output_norm = "output_norm"
    activation_names: tuple[str, ...] = ("silu", "swiglu")
    residual_scale = 1.0
    mixture: Mixture | None = None
    mixer: Mixer | None = None
    """What the `recurrent_layers` have in place of attention."""
    recurrent_layers: Collection[int] = ()

    def __init__(self, config: Config, ops: Ops) -> None:
        blocks = config.count("block_count", high=MAX_LAYERS)
        self.layer_count = blocks - config.count("nextn_predict_layers", 0, low=0, high=blocks - 1)
        for index in range(self.layer_count, blocks):  # they draft further tokens
            ops.skip(f"blk.{index}.")
        if blocks > self.layer_count and not any(name.startswith("blk.0.") for name in config.file.tensors):
            raise UnsupportedError(
                f"{config.file.path} holds only a model's draft head. Give the model itself."
            )
        self.width = config.count("embedding_length")
        self.vocabulary = config.vocabulary()
        sparse_only = config.has("expert_feed_forward_length") and not config.any_layer_has("ffn_down.weight")
        self.ffn_widths = config.per_layer(
            "feed_forward_length", blocks, [0] * blocks if sparse_only else None, low=int(not sparse_only)
        )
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
        self.rope = config.rope(ops, self.key_size, neox=self.neox) if self.has_rope else config.no_rope()

    def layers_without_attention(self) -> list[int]:
        return [index for index in range(self.layer_count) if not self.kv_heads[index]]

    def embed(self, ops: Ops) -> Node:
        return ops.embedding("token_embd", self.vocabulary, self.width)

    def layer(self, ops: Ops, x: Node, index: int) -> Node:
        name = f"blk.{index}."
        mixer = self.mixer if index in self.recurrent_layers else None
        if mixer or self.kv_heads[index]:
            h = ops.rms_norm(x, name + "attn_norm", self.epsilon)
            x += (mixer or self.attention)(ops, h, index) * self.residual_scale
        if self.ffn_widths[index] or self.mixture_of(index):
            h = ops.rms_norm(x, name + self.ffn_norm, self.epsilon)
            for branch in self.feed_forward(ops, h, index):
                x += branch * self.residual_scale
        return x

    def head(self, ops: Ops, x: Node) -> Node:
        h = ops.rms_norm(ops.logit_rows(x), self.output_norm, self.epsilon)
        return ops.linear(h, "output" if ops.has("output.weight") else "token_embd", self.vocabulary)

    def attention(self, ops: Ops, h: Node, index: int) -> Node:
        name, heads, kv_heads = f"blk.{index}.", self.heads[index], self.kv_heads[index]
        queries = [heads * self.key_size] + [heads * self.value_size] * self.gated_attention
        q, k, v = self.qkv(ops, h, name, [sum(queries), kv_heads * self.key_size, kv_heads * self.value_size])
        q, gate = ops.split(q, queries, heads=heads) if self.gated_attention else (q, None)
        if self.qk_norm:
            q = ops.rms_norm(q, name + "attn_q_norm", self.epsilon, heads=heads)
            k = ops.rms_norm(k, name + "attn_k_norm", self.epsilon, heads=kv_heads)
        rope, window = self.rope_and_window(index)
        h = ops.attention(
            q, k, v, layer=index, kv_heads=kv_heads, rope=rope, scale=self.score_scale, window=window
        )
        return ops.linear(h * ops.sigmoid(gate) if gate else h, name + "attn_output", self.width)

    def qkv(self, ops: Ops, h: Node, name: str, widths: list[int]) -> list[Node]:
        roles = dict(zip("qkv", widths, strict=True))
        return projections(ops, h, name + "attn_", roles, fused="qkv", needs_bias=self.qkv_bias)

    def rope_and_window(self, index: int) -> tuple[Rope, int | None]:
        return self.rope, None

    def mixture_of(self, index: int) -> Mixture | None:
        return self.mixture if self.mixture and index >= self.mixture.first_layer else None

    def feed_forward(self, ops: Ops, h: Node, index: int) -> list[Node]:
        """Branches to add up. Kept apart, each takes the sum so far into its last product."""
        if mixture := self.mixture_of(index):
            return mixture.branches(ops, h, index)
        return [gated_mlp(ops, h, index, self.ffn_widths[index])]
