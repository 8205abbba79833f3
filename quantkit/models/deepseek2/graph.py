"""DeepSeek V2, V3 and R1, with latent attention.

A position caches one latent vector and one rotated key for all heads. No head's keys or values are ever
made: the key matrix moves to the query's side of the score, and the value matrix comes after the attention.
"""

import math
from dataclasses import replace

from quantkit.graph import Node, Ops
from quantkit.graph.derived import head_rows
from quantkit.models.config import MAX_HEAD_SIZE, Config
from quantkit.models.decoder import Decoder
from quantkit.models.feed_forward import SIGMOID, SOFTMAX, Mixture


class DeepSeek2(Decoder):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        config.expect("attention.temperature_scale", 0)
        config.allow("attention.temperature_length")  # it only goes with a scale
        is_glm_lite = self.layer_count in (47, 48) and self.vocabulary == 154_880  # some lack the key
        if config.count("leading_dense_block_count", 0, low=0) < self.layer_count:
            self.mixture = Mixture.described(config, gating=SIGMOID if is_glm_lite else SOFTMAX)
            if not (self.mixture.router.sigmoid or self.mixture.biased):  # V2. No key says so
                self.mixture = replace(self.mixture, router=replace(self.mixture.router, groups_by_best=True))
        self._rotated = 2 * len(self.rope.frequencies)
        self._latent = config.count("attention.kv_lora_rank", high=MAX_HEAD_SIZE - self._rotated)
        self._query_rank = config.count("attention.q_lora_rank", 0, low=0)
        self._is_split = bool(config.count("attention.key_length_mla", 0, low=0))
        suffix = "_mla" if self._is_split else ""
        self.key_size = config.count(f"attention.key_length{suffix}", low=self._rotated + 1)
        self.value_size = config.count(f"attention.value_length{suffix}")

        # YaRN sharpens the whole score. A file that says by how much leaves the rotation's size alone.
        magnitude, slope = self.rope.magnitude, config.number("rope.scaling.yarn_log_multiplier", 0.0)
        if slope:
            magnitude /= config.scaling.sharpening()
        self.rope = replace(self.rope, magnitude=magnitude, last=True)
        self.score_scale = (magnitude * config.scaling.sharpening(slope)) ** 2 / math.sqrt(self.key_size)
        config.expect("attention.scale", 0, self.score_scale)

    def attention(self, ops: Ops, h: Node, index: int) -> Node:
        name, heads, latent = f"blk.{index}.attn_", self.heads[index], self._latent
        q = ops.linear(
            h, name + ("q_a" if self._query_rank else "q"), self._query_rank or heads * self.key_size
        )
        kv = ops.linear(h, name + "kv_a_mqa", latent + self._rotated)
        if self._query_rank:
            q = ops.linear(
                ops.rms_norm(q, name + "q_a_norm", self.epsilon), name + "q_b", heads * self.key_size
            )
        to_latent, from_latent = self._head_matrices(ops, name, heads)
        q = ops.join(ops.head_linear(q, to_latent), q, self._rotated, heads=heads)
        compressed, _ = ops.split(kv, [latent, self._rotated])
        k = ops.join(ops.rms_norm(compressed, name + "kv_a_norm", self.epsilon), kv, self._rotated)
        h = ops.latent_attention(q, k, latent, layer=index, rope=self.rope, scale=self.score_scale)
        return ops.linear(ops.head_linear(h, from_latent), name + "output", self.width)

    def _head_matrices(self, ops: Ops, name: str, heads: int) -> tuple[str, str]:
        unrotated = self.key_size - self._rotated
        if self._is_split:
            return (
                ops.checked(name + "k_b.weight", heads, self._latent, unrotated),
                ops.checked(name + "v_b.weight", heads, self.value_size, self._latent),
            )
        rows = range(unrotated + self.value_size)
        both = ops.checked(name + "kv_b.weight", heads * len(rows), self._latent)
        return head_rows(both, heads, rows[:unrotated], transposed=True), head_rows(
            both, heads, rows[unrotated:]
        )


GRAPH = DeepSeek2
