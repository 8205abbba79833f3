"""From how many rows on a step is quicker with streamed weights, as measured once on this machine.

Each GPU's largest streamed node is timed both ways with the model's own weights, for 32 rows, 64 and so on
until streaming wins. The times are kept with the card's verdicts, so later runs decide, and round, alike.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from quantkit import graph
from quantkit.errors import DeviceMemoryError
from quantkit.graph.recording import Segment
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.verdicts import Verdicts
from quantkit.runtime.cache.step import CPU_ROWS, Step
from quantkit.runtime.devices.cpu.device import CpuDevice
from quantkit.runtime.devices.device import Floats, Program
from quantkit.runtime.devices.gpu.device import GpuDevice
from quantkit.runtime.devices.gpu.expert_cache import ExpertCache

LEAST_ROWS = 32
"""Fewer are decoding, which no bus can serve as quickly as RAM does."""

_RUNS = 2  # the first also compiles, and touches its memory


class Crossover:
    def __init__(self, cpu: CpuDevice, programs: Mapping[GpuDevice, Sequence[Segment]]) -> None:
        """`programs` has each GPU's segments for a streamed step."""
        own = {gpu: [n for s in each for n in s.nodes if n in s.streamed] for gpu, each in programs.items()}
        self._cpu, self._nodes = cpu, {gpu: nodes for gpu, nodes in own.items() if nodes}
        self._next, self._is_found = LEAST_ROWS, False

    def pays(self, rows: int) -> bool:
        if self._nodes and not self._is_found and rows >= self._next:
            probes = [_Probe(self._cpu, gpu, nodes) for gpu, nodes in self._nodes.items()]
            most = min(rows, self._cpu.capacity.rows)
            while self._next <= most and not self._is_found:
                if sum(probe.gain(self._next) for probe in probes) > 0:
                    self._is_found = True
                else:
                    self._next *= 2
        return self._is_found and rows >= self._next


class _Probe:
    def __init__(self, cpu: CpuDevice, gpu: GpuDevice, nodes: Sequence[graph.Node]) -> None:
        sizes = {node: sum(cpu.weights.form(name).nbytes for name in node.matrices) for node in nodes}
        node = max(sizes, key=sizes.__getitem__)
        self._cpu, self._gpu, self._times_over = cpu, gpu, sum(sizes.values()) / sizes[node]
        assert isinstance(node, graph.Matmul | graph.Experts)
        bare = (
            replace(node, bias=None, addend=None)
            if isinstance(node, graph.Experts)
            else replace(node, addend=None)
        )
        vectors = [each for each in bare.inputs if isinstance(each, graph.Vector)]
        given = {each: graph.Hidden(each.width) for each in bare.inputs if each not in vectors}
        self._node = bare.reading(given)
        self._segment = Segment(tuple(given.values()), (*vectors, self._node), ())

    def gain(self, rows: int) -> float:
        """The seconds that streaming saves in a step."""
        cpu, verdicts = self._cpu, Verdicts(self._gpu.gpu, "cuda")
        held = [cpu.matrix(name) for name in self._node.matrices]
        forms = [(each.ggml_type.name, each.tiled, each.data.shape, each.columns) for each in held]
        routing = getattr(self._node, "router", None)
        case = f"times of {rows} rows of {forms} by {routing} with {cpu.batch_threads} of {current_target()}"
        times: list[float] = []
        with suppress(ValueError):
            times = [float(word) for word in (verdicts.get(case) or "").split()]
        if len(times) != 2:
            try:
                times = self._measure(rows)
            except DeviceMemoryError:  # the step itself has its memory, and must not fail for this
                return 1.0 if rows >= CPU_ROWS else -1.0
            verdicts.put(case, " ".join(map(repr, times)), lasting=True)
        return (times[0] - times[1]) * self._times_over

    @cached_property
    def _programs(self) -> tuple[Program, Program]:
        streaming = replace(self._segment, streamed=frozenset([self._node]))
        with self._gpu.offload.sharing():  # with no trials: the model's cover it, and the card is full by now
            return self._cpu.load([self._segment], {}), GpuDevice.load(self._gpu, [streaming], {})

    def _measure(self, rows: int) -> list[float]:
        """The CPU's seconds and the GPU's. A cache would spare both the same part, and is left out."""
        rng, zeros = np.random.default_rng(0), np.zeros(rows, np.int64)
        step = Step(zeros, zeros, zeros, zeros[None, :1], zeros[:0])
        inputs = [rng.standard_normal((rows, node.width), np.float32) for node in self._segment.inputs]
        offload, cache = self._gpu.offload, self._gpu.offload.cache
        try:
            offload.cache = ExpertCache()
            with self._cpu.weights.file.reading():
                return [
                    min(self._seconds(each, step, inputs) for _ in range(_RUNS)) for each in self._programs
                ]
        finally:
            offload.cache = cache

    def _seconds(self, program: Program, step: Step, inputs: list[Floats]) -> float:
        start = time.perf_counter()
        program.begin(step)
        program.run(0, inputs)
        self._gpu.gpu.synchronize()
        return time.perf_counter() - start
