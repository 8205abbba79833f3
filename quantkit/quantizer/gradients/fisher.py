"""Gradients whose second moments are the model's Fisher information: how far an error moves its output."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from quantkit.graph.weights import Weights
from quantkit.quantizer.algebra import Workers
from quantkit.quantizer.encoders import Floats
from quantkit.quantizer.gradients.matrices import Matrices
from quantkit.quantizer.gradients.network import Layered, Network, Tokens
from quantkit.quantizer.gradients.passes import Observer, Product
from quantkit.reference.operations import softmax


def sample_gradients(
    model: Layered,
    chunks: Tokens,
    workers: Workers,
    see: Callable[[Product], None],
    folder: Path,
    progress: Callable[[int, int], None] = lambda done, total: None,
    seed: int = 0,
) -> None:
    """Shows every product, from the head down. The loss is the summed -log p of a token drawn at each row.

    Errors e in the products then add `sum((gradient . e) ** 2) / 2` to the summed KL divergence, on average.
    `folder` needs room for the hidden states of every layer.
    """
    draws = np.random.default_rng(seed).random(chunks.shape)

    def loss(chunk: int, rows: slice, logits: Floats) -> Floats:
        gradient = softmax(logits)
        for row, draw in zip(gradient, draws[chunk, rows], strict=True):
            sums = np.cumsum(row, dtype=np.float64)
            row[np.searchsorted(sums, draw * sums[-1])] -= 1
        return gradient

    matrices = Matrices(Weights(model.file), workers, model.threads, model.matrices)
    Network(model, matrices, folder).differentiate(chunks, loss, Observer(see), progress)
