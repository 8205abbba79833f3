"""Stochastic descent with no learning rate to choose.

The direction is RMSProp's. The length is Polyak's: to first order, a step would remove a fixed share of its
own chunk's loss. So steps follow the rounding error, and shrink with the number of parameters. The result is
an average over the steps, which cancels most of their noise.
"""

from collections.abc import Collection

import numpy as np

from quantkit.quantizer.encoders import Floats

SHARE = 0.5
_POWER = 0.75
"""Of the mean square that divides a gradient: between RMSProp's 0.5 and the natural gradient's 1."""
_FLOOR = 0.1
"""Of a tensor's mean square. Without it, an expert that is hardly used would move fastest."""
_LONGEST = 0.05
"""No parameter moves further in one step."""


class Descent:
    def __init__(self, state: Floats, parts: Collection[slice]) -> None:
        """`state` is [3, parameters], and zero at first. A part is one tensor's parameters."""
        self.parameters, self.average, self._squares = state
        self._parts = parts

    def step(self, number: int, loss: float, gradient: Floats) -> None:
        """Steps count from 1, and weigh that much in the average. It overwrites the gradient."""
        slope = 0.0
        for part in self._parts:
            own, squares = gradient[part], self._squares[part]
            squares += (own * own / loss - squares) / number
            direction = own / (squares + _FLOOR * squares.mean() + 1e-20) ** _POWER
            slope += float(np.sum(own * direction, dtype=np.float64))
            own[:] = direction
        length = SHARE * loss / slope if slope > 0 else 0.0
        for part in self._parts:
            self.parameters[part] -= np.clip(length * gradient[part], -_LONGEST, _LONGEST)
            self.average[part] += (self.parameters[part] - self.average[part]) * (2 / (number + 1))
