"""GLM-5 to 5.2: `deepseek2`, with an indexer that chooses the positions that attention sees."""

from dataclasses import replace

from quantkit.graph import Node, Ops
from quantkit.graph.sparse import Rotation, SparseAttention, StoreCells
from quantkit.models.config import Config
from quantkit.models.deepseek2.graph import DeepSeek2
from quantkit.models.feed_forward import SIGMOID
from quantkit.models.indexing import Indexing, SharedChoices

_CONTEXT_OF_5_2 = 1 << 20


class GlmDsa(DeepSeek2):
    def __init__(self, config: Config, ops: Ops) -> None:
        config.assume({"expert_gating_func": SIGMOID})
        super().__init__(config, ops)
        self._query_rank = config.count("attention.q_lora_rank")
        self._indexing = Indexing.read(config, 1, rope=self.rope)
        self._turn, self._turn_index = Rotation(self.rope), Rotation(replace(self.rope, last=False))
        # The first files of 5.2 do not say which layers share an indexer.
        shares, layers = config.count("context_length") >= _CONTEXT_OF_5_2, range(self.layer_count)
        usual = [not shares or index < 2 or index % 4 == 2 for index in layers]
        self._choices = SharedChoices(config, ops, self._indexing, self.width, [True] * len(layers), usual)
        self._own_width, self.width = self.width, self._choices.width

    def embed(self, ops: Ops) -> Node:
        return self._choices.joined(ops, ops.embedding("token_embd", self.vocabulary, self._own_width), None)

    def layer(self, ops: Ops, x: Node, index: int) -> Node:
        name, (x, chosen) = f"blk.{index}.", self._choices.parted(ops, x)
        h = ops.rms_norm(x, name + "attn_norm", self.epsilon)
        low = ops.linear(h, name + "attn_q_a", self._query_rank)
        kv = ops.linear(h, name + "attn_kv_a_mqa", self._latent + self._rotated)
        low = ops.rms_norm(low, name + "attn_q_a_norm", self.epsilon)
        if self._choices.is_own[index]:
            chosen = self._chosen(ops, h, low, index)
        x += ops.linear(self._attention(ops, low, kv, chosen, index), name + "attn_output", x.width)
        for branch in self.feed_forward(ops, ops.rms_norm(x, name + "ffn_norm", self.epsilon), index):
            x += branch
        return self._choices.joined(ops, x, chosen)

    def _attention(self, ops: Ops, low: Node, kv: Node, chosen: Node | None, index: int) -> Node:
        """Whole keys serve as values, and the last product takes only their latent part."""
        name, heads = f"blk.{index}.attn_", self.heads[index]
        to_latent, from_latent = self._head_matrices(ops, name, heads)
        q = ops.linear(low, name + "q_b", heads * self.key_size)
        q = self._turn(ops.join(ops.head_linear(q, to_latent), q, self._rotated, heads=heads), heads)
        latent, _ = ops.split(kv, [self._latent, self._rotated])
        k = ops.join(ops.rms_norm(latent, name + "kv_a_norm", self.epsilon), kv, self._rotated)
        cells = StoreCells(1, self._turn(k), None, index)
        return ops.head_linear(
            SparseAttention(q.width, q, None, cells, chosen, 1, self.score_scale), from_latent
        )

    def _chosen(self, ops: Ops, h: Node, low: Node, index: int) -> Node:
        name, indexing = f"blk.{index}.indexer.", self._indexing
        k, weights = (
            ops.linear(h, name + "attn_k", indexing.size),
            ops.linear(h, name + "proj", indexing.heads),
        )
        q = ops.linear(low, name + "attn_q_b", indexing.heads * indexing.size)
        k = self._turn_index(ops.layer_norm(k, name + "k_norm", 1e-6))
        return indexing(self._turn_index(q, indexing.heads), weights, k, index)

    def head(self, ops: Ops, x: Node) -> Node:
        return super().head(ops, self._choices.parted(ops, x)[0])


GRAPH = GlmDsa
