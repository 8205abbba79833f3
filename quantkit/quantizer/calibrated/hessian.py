"""Second moments of what a matrix multiplies, from weighted samples."""

import numpy as np

from quantkit.quantizer.algebra import ALONE, Workers
from quantkit.runtime.devices.device import Floats

# What is added to each column's energy, as shares of its own and of the median column's. Each has a constant
# part, since other texts have other moments, and a part that grows with columns over samples.
_OWN_DAMPING = (0.03, 0.1)
_EVEN_DAMPING = (0.1, 0.6)
_DOUBT = 1
"""The samples for each column at which half of a correction is applied."""
_EXAMPLES = 128
_TINY = 1e-30


def per_norm(hidden: Floats) -> Floats:
    """[tokens, 1]. Whatever reads a hidden state norms it first, so an error in it counts by this factor."""
    squares: Floats = np.einsum("tc,tc->t", hidden, hidden)[:, None]
    factors: Floats = 1 / np.sqrt(squares + np.float32(1e-12))
    return factors


def output_error(misses: Floats, hessian: Floats) -> float:
    """The mean square that these changes to a matrix's rows make in its output."""
    return float((misses @ hessian * misses).sum(dtype=np.float64))


def thinned(factors: Floats, most: int) -> Floats:
    """Zero for all but `most` samples or fewer. Light ones go first, and those that stay stand for them."""
    weights = np.square(factors, dtype=np.float64)
    if len(weights) <= most or not weights.any():
        return factors
    chances = np.clip(weights * (most / weights.sum()), _TINY, 1)
    stays = np.diff(np.floor(np.cumsum(chances)), prepend=0) > 0
    return np.where(stays, factors / np.sqrt(chances), 0).astype(np.float32)


class Sums:
    """Adds up samples as they come."""

    def __init__(self, columns: int, workers: Workers = ALONE) -> None:
        self._workers = workers
        self._products = np.zeros((columns, columns), np.float32)
        self._weights = self._squares = self._borrowed = 0.0
        self._pull: Floats | None = None
        self.examples = np.empty((0, columns), np.float32)
        """A few of the samples."""

    def add(self, x: Floats, factors: Floats | None = None, gaps: Floats | None = None) -> None:
        """`factors` is [samples, 1], and scales each. `gaps` is what the matrix's output lacks for each."""
        weights = np.ones((len(x), 1), np.float32) if factors is None else np.square(factors)
        x = x if factors is None else x * factors
        self._products += self._workers.gram(x)
        self._weights += float(weights.sum(dtype=np.float64))
        self._squares += float(np.square(weights, dtype=np.float64).sum())
        self.examples = x[:: len(x) // _EXAMPLES + 1].copy()
        if gaps is not None:
            pull = self._workers.product((gaps if factors is None else gaps * factors).T, x)
            self._pull = pull if self._pull is None else self._pull + pull

    def lean_on(self, other: "Sums", count: float) -> None:
        """Add the moments of `other`, as if they were so many samples more."""
        if other.size > _TINY:
            share = self.size / other.size * count / self.count if self.size > _TINY else 1
            self._products += other._products * np.float32(share)
            self._borrowed = min(2 * count, max(other.count - self.count, 0))

    @property
    def count(self) -> float:
        """How many equal samples would be worth as much."""
        return self._weights**2 / (self._squares or 1.0) + self._borrowed

    @property
    def size(self) -> float:
        return float(np.trace(self._products, dtype=np.float64)) / len(self._products)

    def moments(self) -> Floats:
        """Divided by `size`."""
        if not self.size > _TINY:
            return np.eye(len(self._products), dtype=np.float32)
        return self._products / np.float32(self.size)

    def hessian(self) -> Floats:
        """The moments, damped so that they are positive definite whatever the samples."""
        hessian = self.moments()
        if not self.size > _TINY:
            return hessian
        energies, scarcity = np.diagonal(hessian), len(hessian) / max(self.count, 1)
        own, even = (least + rate * scarcity for least, rate in (_OWN_DAMPING, _EVEN_DAMPING))
        np.fill_diagonal(hessian, energies * (1 + own) + even * max(float(np.median(energies)), 1e-3))
        return hessian

    def pull(self) -> Floats | None:
        """The change of the weights that best closes the gaps, times `hessian`. Few samples earn less."""
        if self._pull is None or not self.size > _TINY:
            return None
        trust = self.count / (self.count + _DOUBT * len(self._products))
        return self._pull * np.float32(trust / self.size)
