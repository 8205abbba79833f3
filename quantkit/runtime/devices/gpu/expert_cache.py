"""Keeps on a GPU the experts that have lately been chosen most, of layers whose experts the CPU holds."""

from typing import TYPE_CHECKING

from quantkit.kernels.gpu.gpu import Gpu
from quantkit.reference.router import Router
from quantkit.runtime.devices.gpu.conveyor import Conveyor, Load
from quantkit.runtime.devices.gpu.expert_tally import Tally, best_swaps
from quantkit.runtime.devices.gpu.slots import Slots

if TYPE_CHECKING:
    from quantkit.runtime.devices.gpu.host_weights import HostWeights


class CachedLayer(Tally):
    """`slot_of` only ever names a slot whose loading has been queued in full."""

    def __init__(self, gpu: Gpu, slots: Slots, router: Router) -> None:
        super().__init__(router, slots.count, slots.each_bytes)
        self.slots, self.table = slots, gpu.upload(self.slot_of)


class ExpertCache:
    def __init__(self) -> None:
        self.layers: dict[str, CachedLayer] = {}
        """By the name of their `down`."""
        self.is_unsettled = False
        """A layer is new, or a round was interrupted. `swap` must then come before any step."""

    def swap(self, gpu: Gpu, conveyor: Conveyor, host: "HostWeights") -> None:
        """Fills the empty slots, and makes a round's best swaps."""
        chosen = best_swaps(self.layers.values())
        changed = list(self.layers.values() if self.is_unsettled else chosen)
        self.is_unsettled = True
        waves: list[list[Load]] = []
        room = 0
        for layer, swaps in chosen.items():
            layer.vacate(swaps.values())
            for loads in layer.slots.loads(host, [([expert], slot) for expert, slot in swaps.items()]):
                if (room := room - layer.each_bytes) < 0:
                    waves.append([])
                    room = conveyor.tiles.size - layer.each_bytes
                waves[-1] += loads
        for _ in conveyor.deliver(gpu, waves):
            pass
        for layer, swaps in chosen.items():
            layer.slot_of[list(swaps)] = list(swaps.values())
        for layer in changed:
            gpu.upload(layer.slot_of, layer.table)
        self.is_unsettled = False
