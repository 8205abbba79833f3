"""What a GPU keeps in order to work on weights that the CPU holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from quantkit import graph
from quantkit.graph.derived import source_of
from quantkit.graph.offload import ChosenExperts
from quantkit.graph.weights import Weights
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.runtime.devices.buffers import Buffers
from quantkit.runtime.devices.gpu import slots
from quantkit.runtime.devices.gpu.conveyor import Conveyor
from quantkit.runtime.devices.gpu.expert_cache import CachedLayer, ExpertCache
from quantkit.runtime.devices.gpu.layout import GpuLayout

if TYPE_CHECKING:
    from quantkit.runtime.devices.gpu.host_weights import HostWeights


def cache_sizes(layout: GpuLayout, weights: Weights) -> dict[graph.Experts, int]:
    counts = {node.down: node.slots for node in layout.nodes if isinstance(node, ChosenExperts)}
    return {
        node: slots.slots_bytes(stacks, weights, counts[node.down])
        for node, stacks in layout.offloaded.items()
        if isinstance(node, graph.Experts) and node not in layout.streamed
    }


class Offload:
    def __init__(self, gpu: Gpu, host: "HostWeights", wave_bytes: int | None = None) -> None:
        self.host, self.cache = host, ExpertCache()
        self.buffers, self.workspace = Buffers(), Workspace(gpu)
        self.is_shared = False
        """Whether a program that is loaded now gets those two."""
        self._wave_bytes = wave_bytes or slots.WAVE_BYTES
        self._conveyor: Conveyor | None = None
        self._cache_bytes: dict[str, int] = {}

    @property
    def conveyor(self) -> Conveyor:
        assert self._conveyor
        return self._conveyor

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """For programs that stand in for each other. A draft head's runs while another holds logits."""
        self.is_shared = True
        try:
            yield
        finally:
            self.is_shared = False

    def load(self, gpu: Gpu, layout: GpuLayout, weights: Weights) -> None:
        size = slots.wave_bytes(layout, weights, self._wave_bytes)
        if size > (self._conveyor.tiles.size if self._conveyor else 0):
            self._conveyor = None
            self._conveyor = Conveyor(gpu, size, self.host.cpu.batch_threads)
        for node, size in cache_sizes(layout, weights).items():
            if node.down not in self.cache.layers:
                stacks = layout.offloaded[node]
                least = slots.slots_bytes(stacks, weights, slots.LEAST_SLOTS)
                # Replaced weights of another type get the room of the old ones.
                size = max(self._cache_bytes.setdefault(node.down, size), least)
                held = slots.Slots(stacks, weights, gpu.allocate(size, "the cache of experts"))
                self.cache.is_unsettled = True
                self.cache.layers[node.down] = CachedLayer(gpu, held, node.router)

    def swap(self, gpu: Gpu) -> None:
        if self.cache.layers:
            with gpu:
                self.cache.swap(gpu, self.conveyor, self.host)

    def forget(self, name: str) -> None:
        """Drops the cached experts that have this tensor."""
        self.cache.layers = {
            down: layer
            for down, layer in self.cache.layers.items()
            if all(source_of(each) != name for stack in layer.slots.stacks for each in stack.names)
        }
