"""How far a result is from the reference's."""

import numpy as np

from quantkit.kernels.harness import Array

# Rounding 32 normal values to int8 leaves about 3e-5 of their energy as error; 9e-5 with the tightest bounds.
INT8_NMSE = 1e-4


def nmse(got: Array, want: Array) -> float:
    return float(np.sum(np.square(got - want, dtype=np.float64)) / np.sum(np.square(want, dtype=np.float64)))
