"""Gemma 4's per-layer embeddings: a few values for each block, from the token and from its embedding."""

import math
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from quantkit.graph import Columns, Input, Node, Ops
from quantkit.graph.inputs import StepRows
from quantkit.graph.weights import Weights
from quantkit.models.decoder import Decoder
from quantkit.reference.decode import decode


def _rows_of_tokens(name: str, step: StepRows, weights: Weights) -> NDArray[np.float32]:
    table = weights.read(name)
    return decode(table.data[step.tokens], table.ggml_type)


class PerLayerEmbeddings:
    """The table is nearly half of a model and a step needs few rows, so the host reads them in the file."""

    def __init__(self, model: Decoder, size: int) -> None:
        self._model, self.size = model, size
        self._recorded: WeakKeyDictionary[Node, Node] = WeakKeyDictionary()
        """For the hidden state that enters a block, the values of all blocks in the same recording."""

    def of_block(self, ops: Ops, entering: Node, index: int) -> Node:
        if (every := self._recorded.get(entering)) is None:
            every = self._recorded[entering] = self._of_all_blocks(ops, None if index else entering)
        return Columns(self.size, every, index * self.size)

    def pass_on(self, entering: Node, leaving: Node) -> None:
        self._recorded[leaving] = self._recorded.pop(entering)

    def _of_all_blocks(self, ops: Ops, embedded: Node | None) -> Node:
        """A recording that lacks the first block looks the embedding up again."""
        model, width = self._model, self._model.layer_count * self.size

        def looked_up(name: str, width: int) -> Node:
            return Input(width, partial(_rows_of_tokens, ops.checked(name, model.vocabulary, width)))

        embedded = embedded or looked_up("token_embd.weight", model.width) * math.sqrt(model.width)
        projected = ops.linear(embedded, "per_layer_model_proj", width) * model.width**-0.5
        normed = ops.rms_norm(projected, "per_layer_proj_norm", model.epsilon, heads=model.layer_count)
        own = looked_up("per_layer_token_embd.weight", width) * math.sqrt(self.size)
        return (normed + own) * math.sqrt(0.5)
