"""The projections after pooling. They see one row for each text, so the host computes them, in float32."""

from collections.abc import Callable

import numpy as np

from quantkit.format import GGUFFile
from quantkit.graph.weights import Weights
from quantkit.models.pooling import Pooling
from quantkit.runtime.devices.device import Floats

_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "none": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
}


class Head:
    def __init__(self, file: GGUFFile, pooling: Pooling) -> None:
        weights = Weights(file)

        def bias(name: str) -> Floats | float:
            return weights.read(name).decoded().ravel() if name in file.tensors else 0.0

        with file.reading():
            self._layers = [
                (
                    np.array(weights.read(f"{one.name}.weight").decoded()),
                    np.array(bias(f"{one.name}.bias"), np.float32),
                    _ACTIVATIONS[one.activation],
                )
                for one in pooling.projections
            ]

    def __call__(self, vector: Floats) -> Floats:
        """One at a time: BLAS would round a row by its place among others."""
        for weight, bias, activation in self._layers:
            vector = activation(weight @ vector + bias)
        return vector
