"""The model that is tuned. Each row of its matrices, and each value of its vectors, has a factor.

A row's gradient is that of its product times the product, so no gradient of a matrix is ever formed.
"""

from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantkit import graph
from quantkit.format import GGUFFile
from quantkit.format.tensor import MadeTensor
from quantkit.graph.weights import Weight, Weights
from quantkit.quantizer.algebra import Workers
from quantkit.quantizer.encoders import Floats
from quantkit.quantizer.gradients.matrices import Matrices
from quantkit.quantizer.gradients.network import Layered, Network, Tokens
from quantkit.quantizer.gradients.passes import Observer, Product
from quantkit.quantizer.gradients.scratch import mapped_zeros
from quantkit.quantizer.tuning.factors import has_floats, scale
from quantkit.quantizer.tuning.targets import Targets

TAPE_BYTES = 2 << 30
_EVENING = 3
_LEAST_DIVERGENCE = 1e-9  # in float32, one near zero may come out negative


def factor_shapes(model: Layered) -> dict[str, tuple[int, int]]:
    """The embedding and the head stay as they are: a text says too little of most tokens' rows."""
    weights, shapes = Weights(model.file), {}
    for layer in range(model.layer_count + 1):
        for node in model.recording(layer).nodes:
            if isinstance(node, graph.Vector):
                shapes[node.weight] = weights.form(node.weight).shape
            elif layer < model.layer_count:
                shapes |= {name: (weights.form(name).rows, 1) for name in node.matrices}
    tensors = model.file.tensors
    return {name: s for name, s in shapes.items() if name in tensors and has_floats(tensors[name].ggml_type)}


class Student:
    """Its parameters are the factors' logarithms, in one flat array."""

    def __init__(self, model: Layered, workers: Workers, folder: Path) -> None:
        self._file, self._shapes = model.file, factor_shapes(model)
        ends = list(accumulate((rows * columns for rows, columns in self._shapes.values()), initial=0))
        self.parts = dict(zip(self._shapes, map(slice, ends, ends[1:]), strict=True))
        self.size = ends[-1]
        self._given, self._weights = Weights(model.file), Weights(model.file)
        copies = np.cumsum([0, *(self._given.form(name).nbytes + 63 & -64 for name in self.parts)])
        room = mapped_zeros(folder, [copies[-1]], np.uint8)
        for name, start in zip(self.parts, copies, strict=False):
            weight = self._given.read(name)
            data = room[start:][: weight.data.size].reshape(weight.data.shape)
            data[:] = weight.data
            self._weights.replace(name, Weight(data, weight.ggml_type))
        # The factors stay near 1, so the transposes of the given matrices serve for every step.
        matrices = Matrices(self._weights, workers, model.threads, lasting=(self._given, folder))
        self._network, self._workers = Network(model, matrices, folder, TAPE_BYTES), workers

    def take(self, parameters: Floats) -> None:
        """From now on it computes with the bytes that `tuned` would give."""
        self._workers.map(
            lambda name: self._scale(name, parameters, self._weights.read(name).data), self.parts
        )

    def tuned(self, parameters: Floats) -> GGUFFile:
        return self._file.with_tensors(
            MadeTensor(name, tensor.shape, partial(self._scaled, name, parameters), tensor.type)
            for name, tensor in self._file.tensors.items()
            if name in self.parts
        )

    def _scale(self, name: str, parameters: Floats, out: NDArray[np.uint8]) -> None:
        weight, factors = self._given.read(name), np.exp(parameters[self.parts[name]])
        scale(weight.data, weight.ggml_type, factors.reshape(self._shapes[name]), out)

    def _scaled(self, name: str, parameters: Floats) -> NDArray[np.uint8]:
        self._scale(name, parameters, data := self._given.read(name).data.copy())
        return data

    def divergence(self, tokens: Tokens, targets: Targets) -> float:
        parts = [targets[rows].compare(logits)[0] for rows, logits in self._network.logits(tokens)]
        return float(np.concatenate(parts).mean())

    def differentiate(self, tokens: Tokens, targets: Targets, gradient: Floats) -> float:
        """Gives a weighted sum of the rows' divergences, and writes its gradient.

        The worst rows weigh least, or a few of them would be all that a step sees.
        """
        gradient[:], losses = 0, np.zeros(len(tokens))

        def loss(chunk: int, rows: slice, logits: Floats) -> Floats:
            divergences, found = targets[rows].compare(logits)
            divergences = np.maximum(divergences, _LEAST_DIVERGENCE)
            weights = 1 / (1 + _EVENING * divergences / divergences.mean())
            losses[rows] = weights * divergences
            found *= weights[:, None]
            return found

        def see_product(product: Product) -> None:
            if product.weight in self.parts:
                own = gradient[self.parts[product.weight]].reshape(-1, product.y.shape[1])
                own[product.member] += np.einsum("tr,tr->r", product.gradient, product.y)

        def see_vector(name: str, found: Floats) -> None:
            if name in self.parts:
                gradient[self.parts[name]] += found * self._weights.read(name).decoded().ravel()

        self._network.differentiate(tokens[None], loss, Observer(see_product, see_vector))
        return float(losses.sum())
