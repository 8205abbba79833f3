"""Ministral 3 and Devstral 2: Llama whose queries grow with the position."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from quantkit.graph import Input, Node, Ops
from quantkit.graph.inputs import StepRows
from quantkit.graph.weights import Weights
from quantkit.models.config import Config
from quantkit.models.llama.graph import Llama


class Mistral3(Llama):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        multiplier = config.number("rope.scaling.yarn_log_multiplier", 0.0)
        magnitude = self.rope.magnitude / config.scaling.sharpening(0.1 * multiplier)
        self.rope = replace(self.rope, magnitude=magnitude)
        self.growth = config.number("attention.temperature_scale", 0.0)
        stated = config.count("rope.scaling.original_context_length", 0, low=0)
        self.period = stated or config.count("context_length")
        """Queries grow each time that so many positions have passed."""
        self._factors = (
            Input(1, self._query_factors) if self.growth and config.context > self.period else None
        )

    def _query_factors(self, step: StepRows, weights: Weights) -> NDArray[np.float32]:
        return np.asarray(1 + self.growth * np.log1p(step.positions[:, None] // self.period), np.float32)

    def qkv(self, ops: Ops, h: Node, name: str, widths: list[int]) -> list[Node]:
        q, k, v = super().qkv(ops, h, name, widths)
        return [q * self._factors if self._factors else q, k, v]


GRAPH = Mistral3
