"""Gemma 4 with its shared keys and values beside the hidden state, so that each block can run alone."""

from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from quantkit.graph import Input, Node, Ops

if TYPE_CHECKING:
    from quantkit.models.gemma4.graph import Gemma4


class Carrying:
    """A block that would read another's cache fills one of its own from those columns."""

    def __init__(self, model: "Gemma4") -> None:
        self._model, self._sources = model, sorted(set(model.sources.values()))
        self._widths = [model.kv_heads[n] * model.head_sizes[n] for n in self._sources for _ in "kv"]
        self.layer_count, self.vocabulary = model.layer_count, model.vocabulary
        self.width = model.width + sum(self._widths)

    def embed(self, ops: Ops) -> Node:
        count = sum(self._widths)
        room = Input(count, lambda step, _: np.zeros((len(step.tokens), count), np.float32))
        return ops.join(self._model.embed(ops), room, count)

    def layer(self, ops: Ops, x: Node, index: int) -> Node:
        x, *rest = ops.split(x, [self._model.width, *self._widths])
        parts = iter(rest)
        carried = {source: list(islice(parts, 2)) for source in self._sources}
        x = self._model.layer(ops, x, index, carried)
        for part in (part for pair in carried.values() for part in pair):
            x = ops.join(x, part, part.width)
        return x

    def head(self, ops: Ops, x: Node) -> Node:
        return self._model.head(ops, ops.split(x, [self._model.width])[0])
