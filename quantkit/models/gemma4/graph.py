"""Gemma 4's text model: heads of two sizes, blocks that read another's cache, and experts beside the MLP."""

import math
from collections.abc import MutableMapping

from quantkit.graph import CacheShape, Matmul, Node, Ops, RmsNorm, Sight
from quantkit.graph.recording import Architecture
from quantkit.models.config import MAX_HEAD_SIZE, Config
from quantkit.models.decoder import Decoder, bare_norm
from quantkit.models.feed_forward import Mixture, gated_mlp
from quantkit.models.gemma4.carrying import Carrying
from quantkit.models.gemma4.per_layer import PerLayerEmbeddings
from quantkit.models.positions import PATTERN, WINDOW, Windows, unscaled_rope
from quantkit.reference.formulas import GELU_GATED

_SHARED = "attention.shared_kv_layers"


class Gemma4(Decoder):
    neox = True
    gelu = True
    windows: Windows

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        for encoder in ("v.", "a.", "mm.", "model.vision_tower."):  # Ollama's files hold them
            ops.skip(encoder)
        self.score_scale = config.number("attention.scale", 0.0) or 1.0
        self.logit_cap = config.number("final_logit_softcapping", 30.0)
        local_size = config.count("attention.key_length_swa", low=2, high=MAX_HEAD_SIZE)
        config.expect("attention.value_length", self.key_size)
        config.expect("attention.value_length_swa", local_size)
        is_local = config.pattern(PATTERN, self.layer_count, period=None)
        local_rope = unscaled_rope(config, self.rope, local_size, base=10000.0)
        self.windows = Windows(config.count(WINDOW), is_local, local_rope)
        self.head_sizes = [local_size if flag else self.key_size for flag in is_local]
        first_reader = self.layer_count - config.count(_SHARED, 0, low=0, high=self.layer_count - 1)
        last_of_kind = {flag: index for index, flag in enumerate(is_local[:first_reader])}
        if last_of_kind.keys() != set(is_local):
            raise config.invalid(_SHARED, "small enough to leave a cache to each kind of block")
        self.sources = {n: last_of_kind[is_local[n]] for n in range(first_reader, self.layer_count)}
        """For each block that has no cache, the one whose cache it reads."""
        if not all(self.kv_heads):
            raise config.invalid("attention.head_count_kv", "above 0 in every block")
        size = config.count("embedding_length_per_layer_input", 0, low=0)
        self.per_layer = PerLayerEmbeddings(self, size) if size else None
        if config.any_layer_has("ffn_gate_inp.weight"):
            self.mixture = Mixture.plain(config, config.count("expert_feed_forward_length"))
        self.scales_output = config.any_layer_has("layer_output_scale.weight")

    def layer_by_layer(self) -> Architecture:
        """The same model for callers that run each layer alone."""
        return Carrying(self) if self.sources else self

    def embed(self, ops: Ops) -> Node:
        return super().embed(ops) * math.sqrt(self.width)

    def layer(
        self, ops: Ops, x: Node, index: int, carried: MutableMapping[int, list[Node]] | None = None
    ) -> Node:
        """`carried` stands in for the shared caches: it has each source's keys and values."""
        name, entering = f"blk.{index}.", x

        def norm(x: Node, role: str) -> Node:
            return ops.rms_norm(x, name + role, self.epsilon)

        attended = self._attend(ops, norm(x, "attn_norm"), index, carried or {})
        x += norm(ops.linear(attended, name + "attn_output", self.width), "post_attention_norm")
        h = gated_mlp(ops, norm(x, "ffn_norm"), index, self.ffn_widths[index], gelu=True)
        if self.mixture and ops.has(name + "ffn_gate_inp.weight"):
            routed = self._experts(ops, x, norm(x, "pre_ffw_norm_2"), name, self.mixture)
            h = norm(h, "post_ffw_norm_1") + norm(routed, "post_ffw_norm_2")
        x += norm(h, "post_ffw_norm")
        if self.per_layer:
            gate = ops.linear(x, name + "inp_gate", self.per_layer.size)
            h = ops.gated(gate, self.per_layer.of_block(ops, entering, index), gelu=True)
            x += norm(ops.linear(h, name + "proj", self.width), "post_norm")
        if self.scales_output:
            x *= ops.vector(name + "layer_output_scale.weight", 1)
        if self.per_layer:
            self.per_layer.pass_on(entering, x)
        return x

    def sight(self, index: int) -> Sight:
        return Sight.THROUGH_SPAN if self.windows.is_local[index] else Sight.CAUSAL

    def _attend(self, ops: Ops, h: Node, index: int, carried: MutableMapping[int, list[Node]]) -> Node:
        name, source = f"blk.{index}.attn_", self.sources.get(index, index)
        size, heads, kv_heads = self.head_sizes[index], self.heads[index], self.kv_heads[source]
        widths = [heads * size, kv_heads * size, kv_heads * size]
        if ops.has(name + "qkv.weight"):
            q, *own = ops.split(ops.linear(h, name + "qkv", sum(widths)), widths)
        else:  # without a matrix of their own, the values start as the keys do
            roles = "q" if source != index else "qkv" if ops.has(name + "v.weight") else "qk"
            q, *own = (ops.linear(h, name + role, n) for role, n in zip(roles, widths, strict=False))
        q = ops.rms_norm(q, name + "q_norm", self.epsilon, heads=heads)
        (rope, window), scale, sight = self.rope_and_window(index), self.score_scale, self.sight(index)
        if source == index:
            k = ops.rms_norm(own[0], name + "k_norm", self.epsilon, heads=kv_heads)
            v = bare_norm(own[-1], self.epsilon, kv_heads)
            if index in carried:
                carried[index] = [k, v]
        else:
            for unused in ("k.", "v.", "k_norm."):  # older checkpoints have them all the same
                ops.skip(name + unused)
            if not carried:
                cache = CacheShape(source, kv_heads, size, size, window)
                return ops.shared_attention(q, cache, rope=rope, scale=scale, sight=sight)
            k, v = carried[source]
        return ops.attention(
            q, k, v, layer=index, kv_heads=kv_heads, rope=rope, scale=scale, window=window, sight=sight
        )

    def _experts(self, ops: Ops, x: Node, h: Node, name: str, mixture: Mixture) -> Node:
        """The router reads the residual through a norm of its own, whose gain is named like a scale."""
        router, gain = mixture.router, ops.vector(name + "ffn_gate_inp.scale", self.width)
        normed = RmsNorm(self.width, x, gain, self.epsilon)
        logits = Matmul(
            router.experts, normed, ops.checked(name + "ffn_gate_inp.weight", router.experts, x.width)
        )
        return ops.experts(
            h, logits * self.width**-0.5, None, router, name + "ffn_{}_exps", mixture.width, GELU_GATED
        )


GRAPH = Gemma4
