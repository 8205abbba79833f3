"""Counts how often experts are chosen, and says which should take whose place in a cache.

Only counts of tokens steer it, never a clock, so the same steps leave it in the same state.
"""

from collections.abc import Collection
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from quantkit.reference.router import Router
from quantkit.runtime.devices.device import Floats

ROUND_STEPS = 16
"""Experts are swapped after so many steps, and after a prompt."""
_ROUND_SHARE = 4  # a round sends at most a quarter of the bytes of experts that one token reads
_HALF_LIFE_TOKENS = 512
_MARGIN = 2.0  # in standard deviations of the two counts, so that chance alone swaps few

_Tally = TypeVar("_Tally", bound="Tally")


class Tally:
    """One layer's."""

    def __init__(self, router: Router, slot_count: int, each_bytes: int) -> None:
        self.router, self.slot_count, self.each_bytes = router, slot_count, each_bytes
        self.slot_of = np.full(router.experts, -1, np.int32)
        self.counts = np.zeros(router.experts)
        self.choices: list[Floats] = []
        """Rows of `ChosenExperts` that have not been counted yet."""

    def count(self, experts: NDArray[np.int32]) -> None:
        self.counts *= 0.5 ** (experts.size / self.router.used / _HALF_LIFE_TOKENS)
        self.counts += np.bincount(experts.ravel(), minlength=self.router.experts)

    def _count_choices(self) -> None:
        if choices := self.choices:
            self.choices = []
            self.count(np.concatenate(choices).view(np.int32)[:, : self.router.used] % self.router.experts)

    def vacate(self, slots: Collection[int]) -> None:
        self.slot_of[np.isin(self.slot_of, list(slots))] = -1

    def wishes(self) -> list[tuple[float, int, int]]:
        """(gain, expert, slot) for each swap that is worth making. An empty slot's gain is infinite."""
        self._count_choices()
        ranking = np.argsort(-self.counts, kind="stable")
        is_held = self.slot_of[ranking] >= 0
        outside, inside = ranking[~is_held], ranking[is_held][::-1]
        empty = np.setdiff1d(np.arange(self.slot_count), self.slot_of).tolist()
        found = [(np.inf, int(expert), slot) for expert, slot in zip(outside, empty, strict=False)]
        for new, old in zip(outside[len(empty) :], inside, strict=False):
            gain = self.counts[new] - self.counts[old]
            if gain <= _MARGIN * np.sqrt(self.counts[new] + self.counts[old]):
                break
            found.append((gain, int(new), int(self.slot_of[old])))
        return found


def best_swaps(layers: Collection[_Tally]) -> dict[_Tally, dict[int, int]]:
    """The slot of each new expert: for all empty slots, and for as many others as a round may send."""
    usual = sum(layer.router.used * layer.each_bytes for layer in layers) // _ROUND_SHARE
    budget = max([usual, *(layer.each_bytes for layer in layers)])
    wishes = [(gain, layer, expert, slot) for layer in layers for gain, expert, slot in layer.wishes()]
    chosen: dict[_Tally, dict[int, int]] = {}
    for gain, layer, expert, slot in sorted(wishes, key=lambda wish: -wish[0]):
        if gain < np.inf and (budget := budget - layer.each_bytes) < 0:
            break
        chosen.setdefault(layer, {})[expert] = slot
    return chosen
