"""Keeps on a GPU the experts that have lately been chosen most, of layers whose experts the CPU holds.

Only counts of tokens steer it, never a clock, so the same steps leave it in the same state.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.gpu.gpu import Gpu
from quantkit.reference.router import Router
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.devices.gpu.conveyor import Conveyor, Load
from quantkit.runtime.devices.gpu.slots import Slots

if TYPE_CHECKING:
    from quantkit.runtime.devices.gpu.host_weights import HostWeights

ROUND_STEPS = 16
"""Experts are swapped after so many steps, and after a prompt."""
_ROUND_SHARE = 4  # a round sends at most a quarter of the bytes of experts that one token reads
_HALF_LIFE_TOKENS = 512
_MARGIN = 2.0  # in standard deviations of the two counts, so that chance alone swaps few


class CachedLayer:
    def __init__(self, gpu: Gpu, slots: Slots, router: Router) -> None:
        self.slots, self.router = slots, router
        self.slot_of = np.full(router.experts, -1, np.int32)
        """Only ever names a slot whose loading has been queued in full."""
        self.table = gpu.upload(self.slot_of)
        self.counts = np.zeros(router.experts)
        self.choices: list[Floats] = []
        """Rows of `Choices` that have not been counted yet."""

    def count(self, experts: NDArray[np.int32]) -> None:
        self.counts *= 0.5 ** (experts.size / self.router.used / _HALF_LIFE_TOKENS)
        self.counts += np.bincount(experts.ravel(), minlength=self.router.experts)

    def count_choices(self) -> None:
        if choices := self.choices:
            self.choices = []
            self.count(np.concatenate(choices).view(np.int32)[:, : self.router.used] % self.router.experts)

    def wishes(self) -> list[tuple[float, int, int]]:
        """(gain, expert, slot) for each swap that is worth making. An empty slot's gain is infinite."""
        ranking = np.argsort(-self.counts, kind="stable")
        is_held = self.slot_of[ranking] >= 0
        outside, inside = ranking[~is_held], ranking[is_held][::-1]
        empty = np.setdiff1d(np.arange(self.slots.count), self.slot_of).tolist()
        found = [(np.inf, int(expert), slot) for expert, slot in zip(outside, empty, strict=False)]
        for new, old in zip(outside[len(empty) :], inside, strict=False):
            gain = self.counts[new] - self.counts[old]
            if gain <= _MARGIN * np.sqrt(self.counts[new] + self.counts[old]):
                break
            found.append((gain, int(new), int(self.slot_of[old])))
        return found


class ExpertCache:
    def __init__(self) -> None:
        self.layers: dict[str, CachedLayer] = {}
        """By the name of their `down`."""
        self.is_unsettled = False
        """A layer is new, or a round was interrupted. `swap` must then come before any step."""

    @property
    def round_bytes(self) -> int:
        layers = self.layers.values()
        usual = sum(layer.router.used * layer.slots.each_bytes for layer in layers) // _ROUND_SHARE
        return max([usual, *(layer.slots.each_bytes for layer in layers)])

    def swap(self, gpu: Gpu, conveyor: Conveyor, host: "HostWeights") -> None:
        """Fills the empty slots, and makes a round's best swaps."""
        chosen = self._best_swaps()
        changed = list(self.layers.values() if self.is_unsettled else chosen)
        self.is_unsettled = True
        waves: list[list[Load]] = []
        room = 0
        for layer, swaps in chosen.items():
            layer.slot_of[np.isin(layer.slot_of, list(swaps.values()))] = -1
            for loads in layer.slots.loads(host, [([expert], slot) for expert, slot in swaps.items()]):
                if (room := room - layer.slots.each_bytes) < 0:
                    waves.append([])
                    room = conveyor.tiles.size - layer.slots.each_bytes
                waves[-1] += loads
        for _ in conveyor.deliver(gpu, waves):
            pass
        for layer, swaps in chosen.items():
            layer.slot_of[list(swaps)] = list(swaps.values())
        for layer in changed:
            gpu.upload(layer.slot_of, layer.table)
        self.is_unsettled = False

    def _best_swaps(self) -> dict[CachedLayer, dict[int, int]]:
        """The slot of each new expert."""
        wishes = []
        for layer in self.layers.values():
            layer.count_choices()
            wishes += [(gain, layer, expert, slot) for gain, expert, slot in layer.wishes()]
        chosen: dict[CachedLayer, dict[int, int]] = {}
        budget = self.round_bytes
        for gain, layer, expert, slot in sorted(wishes, key=lambda wish: -wish[0]):
            if gain < np.inf and (budget := budget - layer.slots.each_bytes) < 0:
                break
            chosen.setdefault(layer, {})[expert] = slot
        return chosen
