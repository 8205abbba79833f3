"""How much each matrix matters: the KL divergence for each unit of relative error, from one backward pass.

Noise of variance v in a row of weights adds v * |x|**2 to the variance of that row's result for a token. By
the Fisher information, that costs half the square of the result's gradient for each unit.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import lru_cache
from pathlib import Path

import numpy as np

from quantkit.graph.derived import source_of
from quantkit.graph.weights import Weights
from quantkit.quantizer.algebra import Workers
from quantkit.quantizer.calibrated.hessian import per_norm
from quantkit.quantizer.calibrated.layers import Tokens, Trial
from quantkit.quantizer.calibrated.matrices import Band, bands_of
from quantkit.quantizer.encoders import Floats
from quantkit.quantizer.gradients import Product, sample_gradients
from quantkit.quantizer.gradients.matrices import Matrices
from quantkit.quantizer.gradients.network import Network
from quantkit.quantizer.gradients.passes import Observer
from quantkit.quantizer.source import Source

LOOKUP = "lookup of "
"""Before the name of an embedding, which may be the head as well."""
_CAP = 0.995
"""The quantile of tokens. A few have huge gradients, but their divergence soon levels off."""
_KEPT = 32
"""Matrices whose rows' energies are at hand: those of a layer."""


def _mean_squares(band: Band) -> Floats:
    values = band.read()
    squares: Floats = np.einsum("rc,rc->r", values, values)
    return squares / np.float32(values.shape[1])


def measured_sensitivities(
    trial: Trial,
    source: Source,
    names: Collection[str],
    tokens: Tokens,
    workers: Workers,
    folder: Path,
    progress: Callable[[int, int], None],
) -> dict[str, float]:
    """First tokens are left out: what guards the attention sink is not in proportion to their gradients."""
    by_token: dict[str, Floats] = defaultdict(lambda: np.zeros(tokens.shape, np.float32))

    @lru_cache(_KEPT)
    def energies(name: str) -> Floats:
        """[members, rows]. Rounding's errors are in proportion to them."""
        members = bands_of(source, name)
        rows = workers.map(_mean_squares, [band for bands in members for band in bands])
        return np.concatenate(rows).reshape(len(members), -1)

    def see(product: Product) -> None:
        if (name := source_of(product.weight)) not in names:
            return
        squares = np.square(product.gradient)
        if product.x is None:
            name, costs = LOOKUP + name, squares.sum(axis=1) * np.square(product.y).mean(axis=1)
        else:
            rows = energies(name)  # a derived matrix has other rows
            costs = squares @ rows[product.member] if name == product.weight else squares.sum(1) * rows.mean()
            costs *= np.einsum("tc,tc->t", product.x, product.x)
        by_token[name][product.chunk, product.rows] += costs / 2

    if trial.engine.pooling:
        network = Network(
            trial, Matrices(Weights(trial.file), workers, trial.threads, trial.matrices), folder
        )
        network.differentiate(tokens, _random_direction, Observer(see), progress)
    else:
        sample_gradients(trial, tokens, workers, see, folder, progress)
    later = {name: costs[:, 1:] if costs.shape[1] > 1 else costs for name, costs in by_token.items()}
    return {name: float(np.minimum(own, np.quantile(own, _CAP)).mean()) for name, own in later.items()}


def _random_direction(chunk: int, rows: slice, states: Floats) -> Floats:
    """With no logits, what counts is how far the final states move, relative to their length."""
    generator = np.random.default_rng([chunk, rows.start])
    return generator.standard_normal(states.shape, np.float32) * per_norm(states)
