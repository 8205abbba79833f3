"""Stochastic descent with no learning rate to choose.

The direction is RMSProp's. The length is Polyak's: to first order, a step would remove a fixed share of its
own chunk's divergence. So steps follow the rounding error, and shrink with the number of parameters.
"""

from collections.abc import Collection

import numpy as np

from quantkit.quantizer.encoders import Floats

SHARE = 0.5
_FLOOR = 0.1
"""Of a tensor's mean square. Without it, an expert that is hardly used would move as fast as any."""
_LONGEST = 0.02
_RECENCY = 1
"""In the average, a step's weight is that power of its number."""


class Descent:
    def __init__(self, state: Floats, parts: Collection[slice]) -> None:
        """`state` is [3, parameters], and zero at first. A part is one tensor's parameters."""
        self.parameters, self.average, self._squares = state
        self._parts = parts

    def step(self, number: int, loss: float, gradient: Floats) -> None:
        """Steps count from 1. It overwrites the gradient."""
        if loss <= 0:
            return
        slope = 0.0
        for part in self._parts:
            own, squares = gradient[part], self._squares[part]
            squares += (own * own / loss - squares) / number
            direction = own / np.sqrt(loss * (squares + _FLOOR * squares.mean()) + 1e-30)
            slope += float(np.sum(own * direction, dtype=np.float64))
            own[:] = direction
        length = min(SHARE * loss / slope, _LONGEST) if slope > 0 else 0.0
        for part in self._parts:
            self.parameters[part] -= length * gradient[part]
            self.average[part] += (self.parameters[part] - self.average[part]) * (
                (_RECENCY + 1) / (number + _RECENCY)
            )
