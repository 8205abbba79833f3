"""GLM-5.3-Flash: a delta rule that forgets channel by channel in most blocks, and sparse latent attention."""

from quantkit.graph import Node, Ops, streams
from quantkit.graph.sparse import Pool, SparseAttention, StoreCells
from quantkit.models.config import MAX_HEAD_SIZE, Config
from quantkit.models.feed_forward import SIGMOID, read_router
from quantkit.models.indexing import MAX_RATIO, Indexing, SharedChoices
from quantkit.models.mixers import ChannelDeltaNet
from quantkit.models.streams import BalancedStreams


class Glm5Next(BalancedStreams):
    has_rope = False

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        config.expect("rope.dimension_count", 0)
        sigmoid = config.count("expert_gating_func", 0, low=0, high=SIGMOID) in (0, SIGMOID)
        self.router = read_router(config, sigmoid=sigmoid, normalise=config.flag("expert_weights_norm"))
        self.dense_layers = config.count("leading_dense_block_count", 0, low=0)
        self._delta_net = ChannelDeltaNet(config, self.heads, self.epsilon)
        self._query_rank = config.count("attention.q_lora_rank")
        self._latent = config.count("attention.kv_lora_rank", high=MAX_HEAD_SIZE)
        self.key_size = config.count("attention.key_length_mla")
        self.value_size = config.count("attention.value_length_mla")
        config.expect("attention.scale", 0, self.key_size**-0.5)
        self._indexing = Indexing.read(config, config.count("attention.indexer.kpool", high=MAX_RATIO))
        self._sees_tail = config.flag("attention.indexer.kpool_select_tail", True)
        self._index_epsilon = config.number("attention.layer_norm_epsilon", 1e-6)
        attends = [count > 0 for count in self.kv_heads[: self.layer_count]]
        self._choices = SharedChoices(config, ops, self._indexing, self.width, attends)
        self.width = self._choices.width

    def embed(self, ops: Ops) -> Node:
        return self._choices.joined(ops, super().embed(ops), None)

    def layer(self, ops: Ops, x: Node, index: int) -> Node:
        x, chosen = self._choices.parted(ops, x)

        def mixer(h: Node) -> Node:
            nonlocal chosen
            if not self.kv_heads[index]:
                return self._delta_net(ops, h, index)
            y, chosen = self._attention(ops, h, index, None if self._choices.is_own[index] else chosen)
            return y

        x = self.branch(ops, x, index, "attn", mixer)
        x = self.branch(ops, x, index, "ffn", lambda h: self.experts(ops, h, index))
        return self._choices.joined(ops, x, chosen)

    def _attention(self, ops: Ops, h: Node, index: int, chosen: Node | None) -> tuple[Node, Node]:
        """The result, and the blocks that it saw."""
        name, heads = f"blk.{index}.attn_", self.heads[index]
        low, kv = (
            ops.linear(h, name + "q_a", self._query_rank),
            ops.linear(h, name + "kv_a_mqa", self._latent),
        )
        low = ops.rms_norm(low, name + "q_a_norm", self.epsilon)
        cells = StoreCells(1, ops.rms_norm(kv, name + "kv_a_norm", self.epsilon), None, index)
        chosen = chosen or self._chosen(ops, h, low, index)
        q = ops.linear(low, name + "q_b", heads * self.key_size)
        q = ops.head_linear(q, ops.checked(name + "k_b.weight", heads, self._latent, self.key_size))
        tail = cells if self._sees_tail else None
        y: Node = SparseAttention(q.width, q, tail, cells, chosen, self._indexing.ratio, self.key_size**-0.5)
        y = ops.head_linear(y, ops.checked(name + "v_b.weight", heads, self.value_size, self._latent))
        return ops.linear(y, name + "output", h.width), chosen

    def _chosen(self, ops: Ops, h: Node, low: Node, index: int) -> Node:
        name, indexing = f"blk.{index}.indexer", self._indexing
        k = ops.linear(h, name + ".attn_k", indexing.size)
        scores = ops.linear(h, name + "_compressor_gate", indexing.size)
        weights = ops.linear(h, name + ".proj", indexing.heads)
        q = ops.linear(low, name + ".attn_q_b", indexing.heads * indexing.size)
        k = ops.layer_norm(k, name + ".k_norm", self._index_epsilon)
        bias = ops.vector(name + "_compressor_ape.weight", indexing.ratio, indexing.size)
        return indexing(q, weights, Pool(k.width, k, scores, bias, indexing.ratio, index, True), index)

    def head(self, ops: Ops, x: Node) -> Node:
        x, _ = self._choices.parted(ops, ops.logit_rows(x))
        return self.logits(ops, streams.averaged(x, self.streams))


GRAPH = Glm5Next
