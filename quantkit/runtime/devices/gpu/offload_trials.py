"""Trials of streamed and cached weights: a miniature of each such node, from the CPU's own tiles."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from quantkit import graph
from quantkit.graph.offload import ChosenExperts, with_cached_experts
from quantkit.graph.recording import Segment
from quantkit.graph.weights import Form
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.cuda.gemm import GROUPED_WGMMA_BATCHES, allows_wgmma
from quantkit.kernels.gpu.choices import GEMM_BATCHES
from quantkit.kernels.trials import error_limit, mismatch
from quantkit.runtime.cache.step import PageTable, Step
from quantkit.runtime.devices.device import Capacity, Floats, Program
from quantkit.runtime.devices.gpu.device import GpuDevice
from quantkit.runtime.devices.gpu.offload import Offload
from quantkit.runtime.devices.gpu.sketches import Sketch, Sketcher
from quantkit.runtime.devices.gpu.slots import LEAST_SLOTS
from quantkit.runtime.devices.gpu.trials import Miniature
from quantkit.runtime.devices.reference.device import ReferenceDevice

if TYPE_CHECKING:
    from quantkit.runtime.devices.cpu.device import CpuDevice

_CAPACITY = Capacity(1, 40)
_CACHED_ROWS = (37, 1, 1)  # the first teaches the cache, and the last replays a graph


@dataclass(frozen=True)
class OffloadTrial:
    sketch: Sketch
    is_streamed: bool

    def __str__(self) -> str:
        types = "/".join(dict.fromkeys(form.ggml_type.name for form in self.sketch.matrices))
        return (
            f"{'streaming' if self.is_streamed else 'cache'} of {types} {self.sketch.kind.__name__.lower()}"
        )

    def backends(self, backend: GpuBackend) -> Iterator[GpuBackend]:
        """A long step gives a wave's or a cache's few experts more pairs than a miniature does."""
        yield backend
        if self.sketch.kind is graph.Experts:
            gpu, many = backend.gpu, replace(backend.gpu.choices, gemv_tokens=0, gemv_pairs=0)
            others = [replace(many, gemm_batch=GEMM_BATCHES[-1], triton_batch=1 << 30)]
            if allows_wgmma(gpu):
                others += [replace(many, wgmma_pairs=0, wgmma_batch=size) for size in GROUPED_WGMMA_BATCHES]
            yield from (GpuBackend(gpu.variant(choices=choices), backend.kernels) for choices in others)

    def run(self, backend: GpuBackend, rng: np.random.Generator) -> str | None:
        # These load the CPU's compiler, which a process that only lists trials must do without.
        from quantkit.runtime.devices.cpu.device import CpuDevice
        from quantkit.runtime.devices.gpu.host_weights import HostWeights

        model, limit = Miniature(self.sketch, rng), error_limit(f.ggml_type for f in self.sketch.matrices)
        cpu = CpuDevice(model, _CAPACITY, 1)
        reference = ReferenceDevice(model, _CAPACITY).load([model.segment], {})
        for each in self.backends(backend):
            gpu = GpuDevice(model, _CAPACITY, each)
            gpu.offload = Offload(each.gpu, HostWeights(cpu, each.gpu), wave_bytes=1)  # for many waves
            for step, inputs, got in (_streamed if self.is_streamed else _cached)(model, cpu, gpu):
                if finding := mismatch(got, _outputs(reference, step, inputs)[0], limit):
                    return finding
        return None


def offload_trials(
    nodes: Iterable[graph.Node], streamed: Collection[graph.Node], form: Callable[[str], Form]
) -> list[OffloadTrial]:
    """Those that are not `streamed` are cached."""
    sketcher = Sketcher(set(), (), cache(form))
    found = (OffloadTrial(sketch, node in streamed) for node in nodes for sketch in sketcher.sketches(node))
    return list(dict.fromkeys(found))


_Results = Iterator[tuple[Step, list[Floats], Floats]]


def _streamed(model: Miniature, cpu: "CpuDevice", gpu: GpuDevice) -> _Results:
    cpu.load([model.segment], {})
    program = gpu.load([replace(model.segment, streamed=frozenset(model.segment.outputs))], {})
    inputs = model.inputs(step := _step(_CAPACITY.rows - 1), _CAPACITY)
    yield step, inputs, _outputs(program, step, inputs)[0]


def _cached(model: Miniature, cpu: "CpuDevice", gpu: GpuDevice) -> _Results:
    (node,), given = model.segment.outputs, model.segment.inputs
    assert isinstance(node, graph.Experts)
    slots = max(node.router.used // 2, LEAST_SLOTS)
    total, cached = with_cached_experts(node, {node.down: slots})
    here, rest = total.inputs
    choices = next(each for each in rest.inputs if isinstance(each, ChosenExperts))
    nodes = tuple(each for each in graph.in_order(total) if each not in (*given, rest, total))
    tables = tuple(each for each in rest.inputs if isinstance(each, graph.Vector))
    on_cpu = cpu.load([Segment((node.x, choices), (*tables, rest), (rest,))], {})
    on_gpu = gpu.load([Segment(given, nodes, (choices, here), cached=cached)], {})
    for rows in _CACHED_ROWS:
        gpu.offload.swap(gpu.gpu)
        inputs = model.inputs(step := _step(rows), _CAPACITY)
        chosen, part = _outputs(on_gpu, step, inputs)
        gpu.offload.cache.layers[node.down].choices.append(chosen)
        yield step, inputs, part + _outputs(on_cpu, step, [inputs[given.index(node.x)], chosen])[0]


def _step(rows: int) -> Step:
    return PageTable(1).extend({0: [0] * rows}, [])


def _outputs(program: Program, step: Step, inputs: list[Floats]) -> list[Floats]:
    program.begin(step)
    program.run(0, inputs)
    return program.fetch(0)
