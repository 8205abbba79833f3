"""DeepSeek V4. Attention sees a short window, and a cache that has one cell for each 4 or 128 positions.

One vector is both key and value for all heads. Since it is rotated, attention's result is rotated back.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import FormatError
from quantkit.graph import HeadMatmul, Input, Node, Ops, streams
from quantkit.graph.inputs import StepRows
from quantkit.graph.rope import Rope, Scaling
from quantkit.graph.sparse import Pool, Rotation, SparseAttention, StoreCells
from quantkit.graph.weights import Weights
from quantkit.models.config import Config
from quantkit.models.decoder import bare_norm
from quantkit.models.feed_forward import read_router
from quantkit.models.indexing import Indexing, compress_ratios
from quantkit.models.streams import BalancedStreams
from quantkit.reference import formulas
from quantkit.reference.decode import decode
from quantkit.reference.formulas import Formula

ROOT_OF_SOFTPLUS = 4  # a value of expert_gating_func
INDEXED = 4
"""Blocks of this size overlap, and an indexer chooses among them. Of any other size, all are seen."""


def _probability(logit: Formula) -> Formula:
    return formulas.sqrt(formulas.softplus(logit))


def _reading(product: Formula, scale: Formula, base: Formula, floor: Formula) -> Formula:
    return formulas.sigmoid(product * scale + base) + floor


def _times_listed(name: str, experts: int, step: StepRows, weights: Weights) -> NDArray[np.float32]:
    table = weights.read(name)
    listed = decode(table.data[step.tokens], table.ggml_type)
    counts: NDArray[np.float32] = (listed[:, :, None] == np.arange(experts)).sum(axis=1, dtype=np.float32)
    if counts.sum() != listed.size:
        raise FormatError(
            f"{weights.file.path}: {name} names experts that the model lacks. Download it again."
        )
    return counts


class DeepSeek4(BalancedStreams):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        if not ops.has(f"blk.{self.layer_count}.nextn.eh_proj.weight"):  # some count a block that they lack
            self.layer_count = len(self.heads)
        config.expect("expert_gating_func", ROOT_OF_SOFTPLUS)
        config.expect("attention.value_length", self.key_size)
        config.expect("attention.head_count_kv", 1, [1] * len(self.heads))
        router = read_router(config, sigmoid=False, normalise=config.flag("expert_weights_norm"))
        self.router = replace(router, given=True)
        self._hashed_layers = config.count("hash_layer_count", low=0)
        self._window = config.count("attention.sliding_window")
        self._query_rank = config.count("attention.q_lora_rank")
        self._output_rank = config.count("attention.output_lora_rank")
        self._groups = config.count("attention.output_group_count")
        if any(heads % self._groups for heads in self.heads):
            raise config.invalid("attention.output_group_count", "a divisor of the head count")
        self._ratios = compress_ratios(config, self.layer_count)
        self._indexing = Indexing.read(config, INDEXED, rope=self.rope, counts_positions=False)
        self._read_ropes(config)

    def _read_ropes(self, config: Config) -> None:
        """Only layers that compress are scaled, and nothing is sharpened."""
        ones = np.ones(len(self.rope.frequencies), np.float32)
        settings = {
            False: (config.base, ones, Scaling("none", 1.0, 1)),
            True: (config.stored_base("attention.compress_rope_freq_base"), ones, config.scaling),
        }
        ropes = {
            key: replace(Rope.scaled(*each, 1.0), magnitude=1.0, last=True) for key, each in settings.items()
        }
        self._turns = {key: (Rotation(rope), Rotation(rope, sign=-1)) for key, rope in ropes.items()}
        self._block_turns = {ratio: Rotation(ropes[True], back=ratio - 1) for ratio in self._ratios}

    def attention(self, ops: Ops, h: Node, index: int) -> Node:
        name, heads, size, ratio = f"blk.{index}.", self.heads[index], self.key_size, self._ratios[index]
        turn, turn_back = self._turns[ratio > 0]
        low, kv = ops.linear(h, name + "attn_q_a", self._query_rank), ops.linear(h, name + "attn_kv", size)
        low, far, chosen = ops.rms_norm(low, name + "attn_q_a_norm", self.epsilon), None, None
        kv = turn(ops.rms_norm(kv, name + "attn_kv_a_norm", self.epsilon))
        near = StoreCells(1, kv, None, index, window=self._window)
        if ratio:
            far = StoreCells(1, self._compressed(ops, h, index, "attn", size), None, index, ratio=ratio)
        if ratio == INDEXED:
            indexing = self._indexing
            keys = self._compressed(ops, h, index, "indexer", indexing.size)
            weights = ops.linear(h, name + "indexer.proj", indexing.heads)
            q = ops.linear(low, name + "indexer.attn_q_b", indexing.heads * indexing.size)
            chosen = indexing(turn(q, indexing.heads), weights, keys, index)
        q = turn(bare_norm(ops.linear(low, name + "attn_q_b", heads * size), self.epsilon, heads), heads)
        sinks = ops.vector(name + "attn_sinks.weight", heads)
        y = turn_back(
            SparseAttention(q.width, q, near, far, chosen, ratio or 1, self.score_scale, sinks), heads
        )
        rows, columns = self._groups * self._output_rank, y.width // self._groups
        y = HeadMatmul(
            rows, y, ops.checked(name + "attn_output_a.weight", rows, columns), self._groups, columns
        )
        return ops.linear(y, name + "attn_output_b", h.width)

    def _compressed(self, ops: Ops, h: Node, index: int, role: str, size: int) -> Node:
        name, ratio = f"blk.{index}.{role}_compressor_", self._ratios[index]
        width = 2 * size if ratio == INDEXED else size
        x, scores = ops.linear(h, name + "kv", width), ops.linear(h, name + "gate", width)
        bias = ops.vector(name + "ape.weight", ratio, width)
        pooled = Pool(size, x, scores, bias, ratio, index, for_index=role == "indexer")
        return self._block_turns[ratio](ops.rms_norm(pooled, name + "norm", self.epsilon))

    def routing(self, ops: Ops, logits: Node, index: int) -> tuple[Node, Node | None]:
        """In the first layers a table lists each token's experts. The others get a probability of 0."""
        probabilities = ops.apply(_probability, logits)
        if index >= self._hashed_layers:
            return super().routing(ops, probabilities, index)
        ops.skip(f"blk.{index}.exp_probs_b_vl.")
        table = ops.checked(f"blk.{index}.ffn_gate_tid2eid.weight", self.vocabulary, self.router.used)
        return probabilities * Input(logits.width, partial(_times_listed, table, logits.width)), None

    def head(self, ops: Ops, x: Node) -> Node:
        x = ops.logit_rows(x)
        products = ops.linear(bare_norm(x, self.epsilon), "output_hc_fn", self.streams)
        scale, base = (
            ops.vector("output_hc_scale.weight", 1),
            ops.vector("output_hc_base.weight", self.streams),
        )
        return self.logits(ops, streams.weighted(x, ops.apply(_reading, products, scale, base, self.floor)))


GRAPH = DeepSeek4
