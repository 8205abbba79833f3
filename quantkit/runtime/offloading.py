"""A plan whose GPUs also work on the CPU's weights: streamed for long steps, and cached for short ones."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from quantkit.graph import Ops
from quantkit.graph.offload import ChosenExperts
from quantkit.graph.recording import Architecture
from quantkit.runtime.cache.step import Step
from quantkit.runtime.devices.cpu.device import CpuDevice
from quantkit.runtime.devices.device import Device, Floats
from quantkit.runtime.devices.gpu.crossover import Crossover
from quantkit.runtime.devices.gpu.device import GpuDevice
from quantkit.runtime.devices.gpu.expert_tally import ROUND_STEPS
from quantkit.runtime.devices.gpu.host_weights import HostWeights
from quantkit.runtime.devices.gpu.offload import Offload
from quantkit.runtime.plan import Plan


class OffloadingPlan(Plan):
    """It is the plan for short steps, and holds a second one, on the same devices, for those that stream.

    `streamed` gives the GPU for each of the CPU's tensors that it names, and `cached` how many experts the
    layer's GPU caches, by their `down`. Taps cannot see cached experts.
    """

    def __init__(
        self,
        architecture: Architecture,
        ops: Ops,
        placement: Sequence[tuple[Device, range]],
        elsewhere: Mapping[str, Device],
        devices: Sequence[Device],
        streamed: Mapping[str, Device],
        cached: Mapping[str, int],
        **options: Any,
    ) -> None:
        (cpu,) = (device for device in devices if isinstance(device, CpuDevice))
        assert not (cached and options.get("taps"))
        self.gpus = [gpu for gpu in devices if isinstance(gpu, GpuDevice)]
        for gpu in self.gpus:
            gpu.offload = Offload(gpu.gpu, HostWeights(cpu, gpu.gpu))
        common = architecture, ops, placement, elsewhere
        self._until_round = ROUND_STEPS
        with self._sharing():  # the long one needs more, and so comes first
            self._long = Plan(*common, streamed=streamed, **options) if streamed else None
            super().__init__(*common, cached=cached, **options)
        own = {gpu: self._long.segments_of(gpu) if self._long else () for gpu in self.gpus}
        self.streams: Callable[[int], bool] = Crossover(cpu, own).pays
        """Whether a step of so many rows does."""
        for gpu in self.gpus:
            for segment in self.segments_of(gpu):
                self._shown |= {
                    n: partial(_note, gpu, n) for n in segment.outputs if isinstance(n, ChosenExperts)
                }

    def _sharing(self) -> ExitStack:
        stack = ExitStack()
        for gpu in self.gpus:
            stack.enter_context(gpu.offload.sharing())
        return stack

    def _refresh(self) -> None:
        if self._revision != self._latest_revision():
            with self._sharing():
                if self._long:
                    self._long._refresh()
                self._load()

    def _load(self) -> None:
        super()._load()
        self._swap()

    def _swap(self) -> None:
        with self._file.reading():
            for gpu in self.gpus:
                gpu.offload.swap(gpu.gpu)
        self._until_round = ROUND_STEPS

    def run(self, step: Step, hidden: Floats | None = None) -> Floats:
        self._refresh()
        if self._long and self.streams(len(step.tokens)):
            self._until_round = 0
            return self._long.run(step, hidden)
        if self._until_round <= 0 or any(gpu.offload.cache.is_unsettled for gpu in self.gpus):
            self._swap()
        self._until_round -= len(step.tokens) if len(step.tokens) > ROUND_STEPS else 1
        return super().run(step, hidden)


def _note(gpu: GpuDevice, node: ChosenExperts, rows: Floats) -> None:
    gpu.offload.cache.layers[node.down].choices.append(rows)
