"""How fast this machine does each kind of work in calibrating. Each rate is timed on a sample, once."""

import timeit
from collections.abc import Callable
from functools import cached_property

import numpy as np

from quantkit import graph
from quantkit.graph.recording import Segment
from quantkit.graph.weights import Weight
from quantkit.quantizer.algebra import Workers
from quantkit.quantizer.calibrated.layers import Q8_0, Trial
from quantkit.quantizer.encoders import encode
from quantkit.quantizer.rounding import Rounder, nesting_of
from quantkit.reference.types import GGMLType
from quantkit.runtime.cache.step import OneSequence, pages_for
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.placement.hardware import gpus_for, measured_bandwidth

_SIDE = 1024
_ROUNDED = 256, 512


def _seconds(work: Callable[[], object]) -> float:
    """The quickest of a few runs, since the first compiles."""
    return min(timeit.repeat(work, number=1, repeat=3))


class Untimed:
    """In place of `Rates`, where only memory is of interest."""

    reading = product = algebra = exponential = 0.0

    def encoding(self, ggml_type: GGMLType, *, with_feedback: bool = False) -> float:
        return 0.0


class Rates:
    """All are seconds for one unit of work, with every thread busy. No weight of the model is read."""

    def __init__(self, trial: Trial, workers: Workers) -> None:
        self._trial, self._workers = trial, workers
        self._device = next((gpu.device for gpu in gpus_for(trial.settings)), CPU)
        self._values = np.random.default_rng(0).standard_normal((_SIDE, _SIDE), np.float32)
        self._encoding: dict[tuple[GGMLType, bool], float] = {}

    @cached_property
    def reading(self) -> float:
        """A byte of weights, where the model runs."""
        return 1 / measured_bandwidth(self._device)

    @cached_property
    def product(self) -> float:
        """A weight times a token's value, there. It is timed with the shape of one of the model's."""
        engine, tensors = self._trial.engine, self._trial.file.tensors
        names = [n.weight for n in engine.recording.nodes if isinstance(n, graph.Matmul)]
        usable = [n for n in names if n.startswith("blk.") and tensors[n].shape[-1] % Q8_0.block_size == 0]
        if not usable:
            return 2 * self.algebra
        name = max(usable, key=lambda name: tensors[name].size)
        rows, columns = tensors[name].shape
        device = engine.new_device(self._trial.settings.choice_for(self._device))
        data = np.resize(encode(self._values, Q8_0), (rows, Q8_0.row_bytes(columns)))
        device.replace_weight(name, Weight(data, Q8_0))
        product = graph.Matmul(rows, hidden := graph.Hidden(columns), name)
        program = device.load([Segment((hidden,), (product,), (product,))], {})
        x = np.resize(self._values, (min(device.capacity.rows, engine.context), columns))
        step = OneSequence(pages_for(len(x))).step([0] * len(x), 0, slice(None))

        def multiply() -> None:
            program.begin(step)
            program.run(0, [x])
            program.fetch(0)

        return _seconds(multiply) / (len(x) * rows * columns)

    @cached_property
    def algebra(self) -> float:
        """An addition or multiplication in a product of float matrices."""
        return self._on_each_thread(lambda: self._values @ self._values) / (2 * _SIDE**3)

    @cached_property
    def exponential(self) -> float:
        """Of one value, on one thread. It stands for any pass of NumPy over an array."""
        return _seconds(lambda: np.exp(self._values)) / self._values.size

    def encoding(self, ggml_type: GGMLType, *, with_feedback: bool = False) -> float:
        """One value."""
        if (key := (ggml_type, with_feedback)) not in self._encoding:
            values = np.resize(self._values, _ROUNDED)
            if with_feedback:
                rounder = Rounder(np.eye(values.shape[1], dtype=np.float32), nesting_of(ggml_type))
                seconds = self._on_each_thread(lambda: rounder.encode(values, ggml_type))
            else:
                seconds = self._on_each_thread(lambda: encode(values, ggml_type))
            self._encoding[key] = seconds / values.size
        return self._encoding[key]

    def _on_each_thread(self, work: Callable[[], object]) -> float:
        threads = self._trial.threads
        return _seconds(lambda: self._workers.map(lambda _: work(), range(threads))) / threads
