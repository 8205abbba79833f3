"""Rows as heads."""

from quantkit.runtime.devices.device import Floats


def heads_of(x: Floats, count: int) -> Floats:
    return x.reshape(len(x), count, x.shape[1] // count)
