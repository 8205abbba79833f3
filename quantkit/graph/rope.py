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
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    """YaRN's ramp lies between the pairs that turn so often within the original context."""
    truncate: bool = True
    """Its ends are rounded outward to whole pairs."""

    def __str__(self) -> str:
        return f"{self.kind}, {self.factor:g} x {self.original_context:,} tokens"

    def sharpening(self, slope: float = 0.1) -> float:
        """What YaRN multiplies queries and keys by, since attention spreads over more positions."""
        return 1 + slope * math.log(max(self.factor, 1)) if self.kind == "yarn" else 1.0


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns pair i of a head by `position * frequencies[i]`, and scales it by `magnitude`.

    R values turn, two for each frequency. The rest of the head stays as it is.
    """

    frequencies: NDArray[np.float64]
    magnitude: float
    neox: bool = False
    """Pair i is values (i, i + R/2), not (2i, 2i + 1)."""
    last: bool = False
    """The last R values turn, not the first. Never together with `neox`."""
    axes: tuple[int, ...] = ()
    """For each pair, which of a row's `Step.coordinates` it turns by. With none, it turns by the first."""

    @classmethod
    def scaled(cls, base: float, divisors: NDArray[np.float32], scaling: Scaling, magnitude: float) -> "Rope":
        """There is one divisor for each pair that turns."""
        pairs = np.arange(len(divisors))
        frequencies = base ** (-pairs / len(pairs)) / divisors
        if scaling.kind != "yarn":
            return cls(frequencies / scaling.factor, magnitude)

        def pair_turning(times: float) -> float:
            return len(pairs) * math.log(scaling.original_context / (2 * math.pi * times)) / math.log(base)

        # Pairs that turn often within the original context keep their speed; slow ones are stretched.
        low, high = pair_turning(scaling.beta_fast), pair_turning(scaling.beta_slow)
        if scaling.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(0, low), min(2 * len(pairs) - 1, high)
        stretched = np.clip((pairs - low) / max(0.001, high - low), 0, 1)
        frequencies *= 1 - stretched + stretched / scaling.factor
        return cls(frequencies, magnitude * scaling.sharpening())

    def cos_sin(self, positions: NDArray[np.int64]) -> NDArray[np.complex128]:
        """The factor for each [position, pair], taking a pair as a complex number.

        A position is one number, or a row of coordinates.
        """
        turns = positions[:, None] if positions.ndim == 1 else positions[:, list(self.axes) or [0]]
        unit: NDArray[np.complex128] = np.exp(turns * (1j * self.frequencies))
        return self.magnitude * unit

    def pairs(self, head_size: int) -> tuple[slice, slice]:
        """Where in a head the pairs' first values are, and their second."""
        count = len(self.frequencies)
        start = head_size - 2 * count if self.last else 0
        stop = start + 2 * count
        if self.neox:
            return slice(start, start + count), slice(start + count, stop)
        return slice(start, stop, 2), slice(start + 1, stop, 2)

    @property
    def distance(self) -> int:
        """Value i's partner is `i + distance` if `i // distance` is even, else `i - distance`.

        A value that does not turn has a factor of 0 for its partner, which may then lie outside the head.
        """
        return len(self.frequencies) if self.neox else 1

    def table(self, positions: NDArray[np.int64], head_size: int) -> NDArray[np.float32]:
        """For kernels, [position, 2 * head_size]: each value's factor, then its partner's."""
        factors, table = self.cos_sin(positions), np.zeros((len(positions), 2, head_size), np.float32)
        first, second = self.pairs(head_size)
        table[:, 0] = 1
        table[:, 0, first] = table[:, 0, second] = factors.real
        table[:, 1, first], table[:, 1, second] = -factors.imag, factors.imag
        return table.reshape(len(positions), -1)


NO_ROPE = Rope(np.zeros(1), 1.0)
"""One pair that never turns, so that kernels need no other path."""
