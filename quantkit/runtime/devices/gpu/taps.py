"""Brings values back from a GPU: a segment's outputs, and the inputs of tapped matmuls."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.launch import Buffer, Rows
from quantkit.runtime.devices.device import Floats


def fetch(gpu: Gpu, floats: Rows | None, rows: int, width: int) -> Floats:
    if floats is None or not rows:
        gpu.synchronize()
        return np.empty((0, width), np.float32)
    if floats.stride == width:
        return gpu.download(floats.buffer, (rows, width), np.float32)
    flat = gpu.download(floats.buffer, ((rows - 1) * floats.stride + width,), np.float32)
    return np.lib.stride_tricks.as_strided(flat, (rows, width), (4 * floats.stride, 4)).copy()


@dataclass(frozen=True)
class Tap:
    gpu: Gpu
    show: Callable[[Floats], None] | None
    floats: Rows
    rows: int
    width: int
    by_expert: tuple[tuple[int, Callable[[Floats], None]], ...] = ()
    experts: Buffer | None = None
    """The expert of each pair, where a row is the input of `pairs_per_row` pairs."""
    pairs_per_row: int = 1

    def __call__(self) -> None:
        values = fetch(self.gpu, self.floats, self.rows, self.width)
        if self.show:
            self.show(values)
        if self.experts and self.by_expert:
            chosen = self.gpu.download(self.experts, (self.rows, self.pairs_per_row), np.int32)
            for expert, show in self.by_expert:
                if len(routed := values[(chosen == expert).any(axis=1)]):
                    show(routed)
