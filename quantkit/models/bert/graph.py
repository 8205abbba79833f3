"""BERT and RoBERTa: encoders with learned positions, and a LayerNorm after each addition."""

import logging

import numpy as np
from numpy.typing import NDArray

from quantkit.graph import Input, Node, Ops, Sight
from quantkit.graph.inputs import StepRows
from quantkit.graph.weights import Weights
from quantkit.models.config import MAX_HEAD_SIZE, MAX_LAYERS, Config
from quantkit.models.projections import projections
from quantkit.reference import formulas
from quantkit.reference.decode import decode

_POSITIONS, _TYPES = "position_embd.weight", "token_types.weight"
_USUAL_SEPARATOR = 102


class Bert:
    is_encoder = True
    has_rope = False

    def __init__(self, config: Config, ops: Ops) -> None:
        file = config.file
        self.layer_count = config.count("block_count", high=MAX_LAYERS)
        self.width, self.vocabulary = config.count("embedding_length"), config.vocabulary()
        self.ffn_width = config.count("feed_forward_length")
        self.heads = config.count("attention.head_count")
        self.head_size, rest = divmod(self.width, self.heads)
        if rest or not 2 <= self.head_size <= MAX_HEAD_SIZE:
            raise config.invalid("attention.head_count", "a divisor of the embedding length")
        config.expect("attention.head_count_kv", self.heads)
        config.expect("attention.key_length", self.head_size)
        config.expect("attention.value_length", self.head_size)
        config.expect("attention.causal", False)
        config.allow("attention.layer_norm_rms_epsilon")
        self.epsilon = config.number("attention.layer_norm_epsilon")
        self.rope = config.rope(ops, self.head_size, neox=True) if self.has_rope else config.no_rope()
        if not self.has_rope:
            _keep_to_positions(config, ops, self.width)
        types = file.get("tokenizer.ggml.token_type_count", int, 1)
        if ops.has(_TYPES):
            ops.checked(_TYPES, types, self.width)
        # A cross-encoder's second text has the second type. RoBERTa's tokenizers give it the first.
        is_paired = types > 1 and ops.has("cls.output.weight")
        self._separator = None
        if is_paired and file.metadata.get("tokenizer.ggml.model") == "bert":
            self._separator = file.get("tokenizer.ggml.seperator_token_id", int, _USUAL_SEPARATOR)

    def embed(self, ops: Ops) -> Node:
        x = ops.embedding("token_embd", self.vocabulary, self.width) + Input(self.width, self._places)
        return ops.layer_norm(x, "token_embd_norm", self.epsilon)

    def _places(self, step: StepRows, weights: Weights) -> NDArray[np.float32]:
        """The embeddings of each row's position and type."""
        rows = np.zeros((len(step.tokens), self.width), np.float32)
        if not self.has_rope:
            table = weights.read(_POSITIONS)
            rows += decode(table.data[step.positions], table.ggml_type)
        if _TYPES in weights.file.tensors:
            types = weights.read(_TYPES).decoded()
            rows += types[0] if self._separator is None else types[self._types(step)]
        return rows

    def _types(self, step: StepRows) -> NDArray[np.intp]:
        """1 after a text's first separator. Each text's rows are together, from its position 0."""
        is_separator = step.tokens == self._separator
        before = np.cumsum(is_separator) - is_separator
        return np.where(before > before[np.arange(len(before)) - step.positions], 1, 0)

    def layer(self, ops: Ops, x: Node, index: int) -> Node:
        name = f"blk.{index}."
        q, k, v = projections(ops, x, name + "attn_", dict.fromkeys("qkv", self.width), fused="qkv")
        # No later step reads keys and values, so all layers keep them in the same place.
        h = ops.attention(
            q,
            k,
            v,
            layer=0,
            kv_heads=self.heads,
            rope=self.rope,
            scale=self.head_size**-0.5,
            sight=Sight.SEQUENCE,
        )
        x += ops.linear(h, name + "attn_output", self.width)
        x = ops.layer_norm(x, name + "attn_output_norm", self.epsilon)
        return ops.layer_norm(x + self.feed_forward(ops, x, index), name + "layer_output_norm", self.epsilon)

    def feed_forward(self, ops: Ops, x: Node, index: int) -> Node:
        h = ops.apply(formulas.exact_gelu, ops.linear(x, f"blk.{index}.ffn_up", self.ffn_width))
        return ops.linear(h, f"blk.{index}.ffn_down", self.width)

    def head(self, ops: Ops, x: Node) -> Node:
        return ops.logit_rows(x)


def _keep_to_positions(config: Config, ops: Ops, width: int) -> None:
    positions = config.count("context_length")
    ops.checked(_POSITIONS, positions, width)
    if config.context > positions:
        logging.getLogger("quantkit").info(
            "The context is %s tokens, all that this model has.", f"{positions:,}"
        )
        config.context = positions


GRAPH = Bert
