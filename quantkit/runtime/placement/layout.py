"""Where each part of a model goes, and the memory that each device then needs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from quantkit import graph
from quantkit.graph.derived import source_of
from quantkit.graph.recording import Recording, Segment
from quantkit.graph.weights import Weights
from quantkit.runtime.devices.cpu import memory as cpu_memory
from quantkit.runtime.devices.device import Capacity, Footprint
from quantkit.runtime.devices.gpu import memory as gpu_memory
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.placement.hardware import Memory

# Measured by bench/memory.py: Python with NumPy, LLVM with the kernels, and the tokenizer.
_PYTHON_BYTES = 24 << 20
_COMPILER_BYTES = 10 << 20
_BYTES_PER_TOKEN = 420
_TORCH_BYTES = 130 << 20  # which the ranks of a pipeline import


@dataclass(frozen=True)
class Share:
    """One device's part of the model."""

    memory: Memory
    segments: Sequence[Segment]
    footprint: Footprint
    offloading: Sequence[Sequence[Segment]] = ()
    """A GPU's programs, if it streams or caches weights. `segments` are then what it would run without."""

    @property
    def excess(self) -> int:
        return self.footprint.total - self.memory.capacity

    @property
    def nodes(self) -> list[graph.Node]:
        return [node for segment in self.segments for node in segment.nodes]


@dataclass(frozen=True)
class Placement:
    capacity: Capacity
    layers: range
    stages: Mapping[graph.Node, int]
    homes: Sequence[str]
    """The device of each layer, and last of the head, unless another rank has it."""
    elsewhere: Mapping[str, str]
    """The device of each tensor that need not be its layer's."""
    shares: Mapping[str, Share]
    """For the CPU, and then for each GPU that was on offer."""
    streamed: Mapping[str, str] = field(default_factory=dict)
    """For the CPU's tensors that prompts may send to a GPU, which one."""
    cached: Mapping[str, int] = field(default_factory=dict)
    """How many of the CPU's experts their layer's GPU caches, by the name of their `down`."""

    @classmethod
    def of(
        cls,
        recording: Recording,
        weights: Weights,
        memories: Sequence[Memory],
        capacity: Capacity,
        snapshot_bytes: int,
        homes: Sequence[str],
        elsewhere: Mapping[str, str],
        streamed: Mapping[str, str] | None = None,
        cached: Mapping[str, int] | None = None,
    ) -> "Placement":
        """`snapshot_bytes` are those of windows, which are in RAM wherever their layers are."""
        home_of = dict(enumerate(homes, recording.layers.start))
        segments = _by_device(recording.cut(home_of, elsewhere))
        short = (
            _by_device(recording.with_cached_experts(cached).cut(home_of, elsewhere)) if cached else segments
        )
        long = _by_device(recording.cut(home_of, elsewhere, (), streamed) if streamed else ())
        shares, for_offload = {}, 0
        for memory in sorted(memories, key=lambda memory: memory.device == CPU):
            own, footprint, extra = segments[memory.device], Footprint(0, 0, 0), 0
            programs = [short[memory.device], long[memory.device]]
            if own and memory.device == CPU:
                footprint = cpu_memory.footprint(weights, own, capacity)
                for_offload += cpu_memory.footprint(weights, programs[1], capacity).work_bytes
            elif own:
                footprint = gpu_memory.footprint(weights, programs[0], capacity, programs[1])
                for_offload += footprint.pinned_bytes
            if own:
                extra = _COMPILER_BYTES if memory.device == CPU else memory.overhead_for(capacity.rows)
            if memory.device == CPU:
                extra += memory.overhead_for(capacity.rows) + _PYTHON_BYTES + for_offload
                extra += 0 if recording.hidden else _BYTES_PER_TOKEN * recording.vocabulary
                extra += _TORCH_BYTES if recording.hidden or not recording.has_head else 0
                footprint = replace(footprint, state_bytes=footprint.state_bytes + snapshot_bytes)
            footprint = replace(footprint, work_bytes=footprint.work_bytes + extra)
            shares[memory.device] = Share(memory, own, footprint, programs if footprint.pinned_bytes else ())
        shares = {memory.device: shares[memory.device] for memory in memories}
        return cls(
            capacity,
            recording.layers,
            recording.stages,
            homes,
            elsewhere,
            shares,
            streamed or {},
            cached or {},
        )

    @property
    def fits(self) -> bool:
        return all(share.excess <= 0 for share in self.shares.values())

    @property
    def overfull_gpus(self) -> list[Share]:
        return [share for device, share in self.shares.items() if device != CPU and share.excess > 0]

    @property
    def home_of(self) -> dict[int, str]:
        """By stage."""
        return dict(enumerate(self.homes, self.layers.start))

    @property
    def used(self) -> list[str]:
        return [device for device, share in self.shares.items() if share.segments]

    def ranges(self) -> list[tuple[str, range]]:
        """Layers by device, as a Plan takes them."""
        runs = [(device, list(run)) for device, run in groupby(self.home_of, self.home_of.__getitem__)]
        return [(device, range(run[0], min(run[-1] + 1, self.layers.stop))) for device, run in runs]

    @property
    def offloaded(self) -> list[graph.Node]:
        """The CPU's nodes whose weights a GPU streams or caches."""
        return [
            node
            for node in self.shares[CPU].nodes
            if isinstance(node, graph.Matmul | graph.Experts)
            if source_of(node.weights[0]) in self.streamed or node.weights[-1] in self.cached
        ]

    def cached_on(self, device: str) -> list[graph.Experts]:
        nodes = (n for n in self.offloaded if isinstance(n, graph.Experts) and n.down in self.cached)
        return [node for node in nodes if self.homes[self.stages[node] - self.layers.start] == device]

    def mapped(self, weights: Weights) -> set[str]:
        """The weights that RAM has no room for, which are multiplied straight from the file.

        Routed experts go first, and all of them: the system's file cache then keeps those in most use.
        """
        host = self.shares[CPU]
        if host.excess <= 0:
            return set()
        experts = {name for node in host.nodes if isinstance(node, graph.Experts) for name in node.weights}
        rest = host.footprint.total - sum(weights.form(name).nbytes for name in experts)
        if experts and 2 * rest <= host.memory.capacity:
            return experts
        return {name for node in host.nodes for name in node.weights if source_of(name) == name}


def _by_device(cut: Iterable[tuple[str, Segment]]) -> defaultdict[str, list[Segment]]:
    segments = defaultdict(list)
    for device, segment in cut:
        segments[device].append(segment)
    return segments
