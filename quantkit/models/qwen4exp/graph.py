"""Qwen3.8-Flash-Next: `qwen35moe` with gated residual streams, sparse attention and an n-gram table."""

from collections.abc import Callable

from quantkit.graph import Node, Ops, streams
from quantkit.graph.sparse import Pool, Rotation, SparseAttention, StoreCells
from quantkit.models.config import Config
from quantkit.models.indexing import RATIOS, Indexing, compress_ratios
from quantkit.models.mixers import DeltaNet
from quantkit.models.projections import projections
from quantkit.models.qwen4exp.ngrams import NGrams, stream_norm
from quantkit.models.qwen35moe.graph import Qwen35Moe
from quantkit.models.streams import stream_count


class _DeltaNet(DeltaNet):
    def gated(self, ops: Ops, gate: Node, y: Node) -> Node:
        return y * ops.sigmoid(gate)


class Qwen4Exp(Qwen35Moe):
    """`width` is that of all the streams, which is what passes from block to block."""

    delta_net = _DeltaNet

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self._streams, self._stream_width = stream_count(config), self.width
        self.width *= self._streams
        self._rank = config.count("hyper_connection.low_rank")
        self._ratios = (
            compress_ratios(config, self.layer_count) if config.has(RATIOS) else [0] * self.layer_count
        )
        if len(set(self._ratios) - {0}) > 1:
            raise config.invalid(RATIOS, "the same wherever it is not 0")
        self._indexing = Indexing.read(config, ratio := max(1, *self._ratios), rope=self.rope)
        self._turn, self._turn_block = Rotation(self.rope), Rotation(self.rope, back=ratio - 1)
        config.allow("ple.layers")
        listed = config.file.metadata.get(config.whole_name("ple.layers"), [])
        if listed not in ([], *([index] for index in range(self.layer_count))):
            raise config.invalid("ple.layers", "a list of one of the layers")
        self._ngrams = {index: NGrams(config, self._streams, self.epsilon) for index in listed}

    def embed(self, ops: Ops) -> Node:
        return streams.repeated(
            ops.embedding("token_embd", self.vocabulary, self._stream_width), self._streams
        )

    def layer(self, ops: Ops, x: Node, index: int) -> Node:
        def experts(ops: Ops, h: Node, index: int) -> Node:
            first, *rest = self.feed_forward(ops, h, index)
            return sum(rest, first)

        if index in self._ngrams:
            x += self._ngrams[index](ops, x, index)
        mixer = self.mixer if index in self.recurrent_layers else None
        x = self._branch(ops, x, index, "attn", mixer or self.attention)
        return self._branch(ops, x, index, "ffn", experts)

    def _branch(
        self, ops: Ops, x: Node, index: int, role: str, compute: Callable[[Ops, Node, int], Node]
    ) -> Node:
        name = f"blk.{index}.hc_{role}_"
        normed = stream_norm(ops, x, name + "norm", self._streams, self.epsilon)
        widths = {"down": self._rank, "inject": self._streams}
        low, inject = projections(ops, normed, name, widths, fused="down_inject")
        branch = compute(ops, self._mixed(ops, normed, low, name), index)
        return streams.written(x, branch, ops.sigmoid(inject * (1 / self._streams)) * 2)

    def _mixed(self, ops: Ops, normed: Node, low: Node, name: str) -> Node:
        gates = ops.linear(ops.silu(low * (1 / self._streams)), name + "up", self.width)
        return streams.averaged(normed, self._streams, gates)

    def head(self, ops: Ops, x: Node) -> Node:
        normed = stream_norm(ops, ops.logit_rows(x), "output_hc_norm", self._streams, self.epsilon)
        h = self._mixed(ops, normed, ops.linear(normed, "output_hc_down", self._rank), "output_hc_")
        return ops.linear(h, "output" if ops.has("output.weight") else "token_embd", self.vocabulary)

    def attention(self, ops: Ops, h: Node, index: int) -> Node:
        name, heads, kv_heads = f"blk.{index}.", self.heads[index], self.kv_heads[index]
        widths = [heads * self.key_size, heads * self.value_size]
        q, k, v = self.qkv(ops, h, name, [sum(widths), kv_heads * self.key_size, kv_heads * self.value_size])
        chosen, (q, gate) = self._chosen(ops, h, index), ops.split(q, widths, heads=heads)
        q = self._turn(ops.rms_norm(q, name + "attn_q_norm", self.epsilon, heads=heads), heads)
        k = self._turn(ops.rms_norm(k, name + "attn_k_norm", self.epsilon, heads=kv_heads), kv_heads)
        cells = StoreCells(1, k, v, index, kv_heads)
        y = SparseAttention(gate.width, q, cells, cells, chosen, self._indexing.ratio, self.score_scale)
        return ops.linear(y * ops.sigmoid(gate), name + "attn_output", h.width)

    def _chosen(self, ops: Ops, h: Node, index: int) -> Node | None:
        """A block's key is the mean of its rows', rotated as its first."""
        name, indexing = f"blk.{index}.indexer.", self._indexing
        if not self._ratios[index]:
            ops.skip(name)
            return None
        q = ops.linear(h, name + "q_proj", indexing.heads * indexing.size)
        k = ops.linear(h, name + "k_proj", indexing.size)
        keys = ops.rms_norm(
            Pool(k.width, k, None, None, indexing.ratio, index, True), name + "k_norm", self.epsilon
        )
        q = self._turn(ops.rms_norm(q, name + "q_norm", self.epsilon, heads=indexing.heads), indexing.heads)
        return indexing(q, None, self._turn_block(keys), index)


GRAPH = Qwen4Exp
