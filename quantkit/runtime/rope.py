"""Rotary position embedding: the frequencies, and how a longer context scales them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SCALINGS = ("none", "linear", "yarn")


@dataclass(frozen=True)
class Scaling:
    kind: str
    factor: float
    original_context: int

    def __str__(self) -> str:
        return f"{self.kind}, {self.factor:g} x {self.original_context:,} tokens"


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns values 2i and 2i + 1 of a head by `position * frequencies[i]`, and scales them by `magnitude`."""

    frequencies: NDArray[np.float64]
    magnitude: float

    @classmethod
    def scaled(cls, base: float, divisors: NDArray[np.float32], scaling: Scaling, magnitude: float) -> "Rope":
        """There is one divisor for each pair that turns."""
        pairs = np.arange(len(divisors))
        frequencies = base ** (-pairs / len(pairs)) / divisors
        if scaling.kind != "yarn":
            return cls(frequencies / scaling.factor, magnitude)

        def pair_turning(times: int) -> float:
            return len(pairs) * math.log(scaling.original_context / (2 * math.pi * times)) / math.log(base)

        # Pairs that turn often within the original context keep their speed; slow ones are stretched.
        low, high = max(0, math.floor(pair_turning(32))), min(2 * len(pairs) - 1, math.ceil(pair_turning(1)))
        stretched = np.clip((pairs - low) / max(0.001, high - low), 0, 1)
        frequencies *= 1 - stretched + stretched / scaling.factor
        return cls(frequencies, magnitude * (1 + 0.1 * math.log(max(scaling.factor, 1))))

    def turns(self, positions: NDArray[np.int64]) -> NDArray[np.complex128]:
        """The factor for each [position, pair], taking a pair as a complex number."""
        turns: NDArray[np.complex128] = np.exp(np.multiply.outer(positions, 1j * self.frequencies))
        return self.magnitude * turns

    def table(self, positions: NDArray[np.int64], head_size: int) -> NDArray[np.float32]:
        """For kernels, [position, 2 * head_size]: each value's factor, then its partner's."""
        turns, table = self.turns(positions), np.zeros((len(positions), 2, head_size), np.float32)
        count = 2 * turns.shape[1]
        table[:, 0, 0:count:2] = table[:, 0, 1:count:2] = turns.real
        table[:, 1, 0:count:2], table[:, 1, 1:count:2] = -turns.imag, turns.imag
        table[:, 0, count:] = 1
        return table.reshape(len(positions), -1)
