"""A model's multi-token-prediction head: one more block, with a KV cache of its own.

Its row at a position joins that token's embedding to the final hidden state of the position before, and gives
a guess at the next token. Its own final state then stands in for the model's, for a further guess. The
embedding and the output matrix are the model's: some files repeat them in the block, and those stay unread.
"""

from copy import copy

from quantkit.format import GGUFFile
from quantkit.graph import Input, Node, Ops
from quantkit.graph.narrowing import narrowed
from quantkit.graph.recording import Architecture
from quantkit.models.decoder import Decoder

HIDDEN = "hidden"
"""The name under which a step gives the states."""
WITH_HEADS = (
    *("bailingmoe2", "deepseek2", "glm4", "glm4moe", "nemotron_h_moe"),
    *("qwen35", "qwen35moe", "qwen3next"),
)


def has_head(file: GGUFFile, block: int) -> bool:
    return file.architecture in WITH_HEADS and f"blk.{block}.nextn.eh_proj.weight" in file.tensors


class DraftHead:
    """An `Architecture` with no layers. Rows that need no logits get no further than attention."""

    def __init__(self, decoder: Decoder, file: GGUFFile) -> None:
        self.layer_count, self.width, self.vocabulary = decoder.layer_count, decoder.width, decoder.vocabulary
        self.model_norm, self.epsilon = decoder.output_norm, decoder.epsilon
        self._name, self._is_nemotron = f"blk.{self.layer_count}.", file.architecture == "nemotron_h_moe"
        own = (self._name + name for name in ("layer_output_norm", "nextn.shared_head_norm"))
        self.norm = next((name for name in own if f"{name}.weight" in file.tensors), decoder.output_norm)
        # If the head came in a file of its own, the model's keys do not cover its block.
        self._decoder = block = copy(decoder)
        block.heads, block.kv_heads, block.ffn_widths = (
            [*counts[: self.layer_count], max(counts[self.layer_count :], default=0) or max(counts)]
            for counts in (decoder.heads, decoder.kv_heads, decoder.ffn_widths)
        )

    def embed(self, ops: Ops) -> Node:
        return self._decoder.embed(ops)

    def layer(self, ops: Ops, x: Node, index: int) -> Node:
        return x

    def head(self, ops: Ops, x: Node) -> Node:
        kept = ops.logit_rows(self.block(ops, x, Input(self.width, lambda step, _: step.given[HIDDEN])))
        h = self.normed(ops, narrowed(kept, always=True).get(kept, kept))
        return ops.linear(h, "output" if ops.has("output.weight") else "token_embd", self.vocabulary)

    def block(self, ops: Ops, embedded: Node, hidden: Node) -> Node:
        decoder, name, index = self._decoder, self._name, self.layer_count
        embedded = ops.rms_norm(embedded, name + "nextn.enorm", self.epsilon)
        hidden = ops.rms_norm(hidden, name + "nextn.hnorm", self.epsilon)
        x = ops.linear(ops.join(embedded, hidden, self.width), name + "nextn.eh_proj", self.width)
        if not (self._is_nemotron and decoder.mixture):
            return decoder.layer(ops, x, index)
        # Its other blocks have one part each, and this one has two.
        x += decoder.attention(ops, ops.rms_norm(x, name + "attn_norm", self.epsilon), index)
        h = ops.rms_norm(x, name + "post_attention_norm", self.epsilon)
        return sum(decoder.mixture.branches(ops, h, index), x)

    def normed(self, ops: Ops, x: Node) -> Node:
        if self._is_nemotron:
            return ops.layer_norm(x, self.norm, self.epsilon, needs_bias=False)
        return ops.rms_norm(x, self.norm, self.epsilon)


class WithHead:
    """For placing and counting, never for running: the head's block lies before the output matrix."""

    def __init__(self, model: Architecture, head: DraftHead) -> None:
        self.layer_count, self.width, self.vocabulary = model.layer_count, model.width, model.vocabulary
        self._model, self._head = model, head

    def embed(self, ops: Ops) -> Node:
        return self._model.embed(ops)

    def layer(self, ops: Ops, x: Node, index: int) -> Node:
        return self._model.layer(ops, x, index)

    def head(self, ops: Ops, x: Node) -> Node:
        head = self._head
        return self._model.head(ops, head.normed(ops, head.block(ops, head.embed(ops), x)))
