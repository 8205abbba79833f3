"""The decoder that all architectures vary: blocks of a mixer and a feed-forward, each after an RMS norm."""

from collections.abc import Callable, Collection

from quantkit.errors import UnsupportedError
from quantkit.graph import Elementwise, Node, Ops, Sight
from quantkit.graph.rope import Rope
from quantkit.models.config import MAX_HEAD_SIZE, MAX_LAYERS, Config
from quantkit.models.feed_forward import Mixture, gated_mlp
from quantkit.models.mixers import Mixer
from quantkit.models.positions import Windows
from quantkit.models.projections import projections
from quantkit.reference.formulas import Formula, Number, Read, inverse_rms, sigmoid

_BARE_NORM = Read(0) * inverse_rms(Read(0), Number(1))


def bare_norm(x: Node, epsilon: float, heads: int = 1) -> Node:
    """An RMS norm that has no weights."""
    return Elementwise(x.width, (x, float(epsilon)), _BARE_NORM, heads)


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
    output_gate: Callable[[Formula], Formula] | None = None
    """Of a matrix attn_gate, which gives a factor for each head's result or for each value of it."""
    has_sinks = False
    score_cap = 0.0
    windows: Windows | None = None
    post_norms = False
    """Each branch is normed again before it is added."""
    post_norm_epsilon: float | None = None
    gelu = False
    fused_gate = False
    """ffn_up has the gate's rows and then its own."""
    logit_scale = 1.0
    logit_cap = 0.0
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
        names = ("gelu", "geglu", "gelu_pytorch_tanh") if self.gelu else self.activation_names
        config.expect("hidden_activation", *names)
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
        logits = ops.linear(h, "output" if ops.has("output.weight") else "token_embd", self.vocabulary)
        return ops.soft_cap(logits * self.logit_scale, self.logit_cap)

    def attention(self, ops: Ops, h: Node, index: int) -> Node:
        name, heads, kv_heads = f"blk.{index}.", self.heads[index], self.kv_heads[index]
        queries = [heads * self.key_size] + [heads * self.value_size] * self.gated_attention
        q, k, v = self.qkv(ops, h, name, [sum(queries), kv_heads * self.key_size, kv_heads * self.value_size])
        q, gate = ops.split(q, queries, heads=heads) if self.gated_attention else (q, None)
        if self.output_gate:  # beside q, k and v, with which it may share a launch
            gate = ops.linear(h, name + "attn_gate", self.gate_width(index))
        if self.qk_norm:
            q = ops.rms_norm(q, name + "attn_q_norm", self.epsilon, heads=heads)
            k = ops.rms_norm(k, name + "attn_k_norm", self.epsilon, heads=kv_heads)
        rope, window = self.rope_and_window(index)
        h = ops.attention(
            *(q, k, v),
            layer=index,
            kv_heads=kv_heads,
            rope=rope,
            scale=self.score_scale,
            window=window,
            sight=self.sight(index),
            sinks=ops.vector(name + "attn_sinks.weight", heads) if self.has_sinks else None,
            soft_cap=self.score_cap,
        )
        h = h * ops.apply(self.output_gate or sigmoid, gate) if gate else h
        return self.post_norm(
            ops, ops.linear(h, name + "attn_output", self.width), name + "post_attention_norm"
        )

    def gate_width(self, index: int) -> int:
        return self.heads[index] * self.value_size

    def qkv(self, ops: Ops, h: Node, name: str, widths: list[int]) -> list[Node]:
        roles = dict(zip("qkv", widths, strict=True))
        return projections(ops, h, name + "attn_", roles, fused="qkv", needs_bias=self.qkv_bias)

    def rope_and_window(self, index: int) -> tuple[Rope, int | None]:
        if self.windows and self.windows.size and self.windows.is_local[index]:
            return self.windows.rope, self.windows.size
        return self.rope, None

    def sight(self, index: int) -> Sight:
        return Sight.CAUSAL

    def post_norm(self, ops: Ops, branch: Node, name: str) -> Node:
        return (
            ops.rms_norm(branch, name, self.post_norm_epsilon or self.epsilon) if self.post_norms else branch
        )

    def mixture_of(self, index: int) -> Mixture | None:
        return self.mixture if self.mixture and index >= self.mixture.first_layer else None

    def feed_forward(self, ops: Ops, h: Node, index: int) -> list[Node]:
        """Branches to add up. Kept apart, each takes the sum so far into its last product."""
        if mixture := self.mixture_of(index):
            return mixture.branches(ops, h, index)
        h = gated_mlp(ops, h, index, self.ffn_widths[index], gelu=self.gelu, fused=self.fused_gate)
        return [self.post_norm(ops, h, f"blk.{index}.post_ffw_norm")]
