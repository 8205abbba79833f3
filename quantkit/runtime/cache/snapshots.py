"""Deals the slots of recurrent state: one to each running sequence, and the rest to snapshots."""

from collections import OrderedDict
from dataclasses import dataclass


@dataclass(eq=False)
class Snapshot:
    """The state after `position` tokens, in a slot that no step writes."""

    slot: int
    position: int
    is_spare: bool = False
    """Nobody is expected to resume from it, so it is the first to go."""
    users: int = 1
    home: "dict[int, Snapshot] | None" = None
    """Where other sequences find it, by position."""


class StateSlots:
    """A slot is free again once its snapshot has neither a home nor a user."""

    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))
        self._kept: OrderedDict[Snapshot, None] = OrderedDict()
        """The least recently used first."""

    @property
    def available(self) -> int:
        return len(self._free) + sum(not snapshot.users for snapshot in self._kept)

    def take(self) -> int | None:
        if not self._free and (idle := [snapshot for snapshot in self._kept if not snapshot.users]):
            self.evict(next((snapshot for snapshot in idle if snapshot.is_spare), idle[0]))
        return self._free.pop() if self._free else None

    def give_back(self, slot: int) -> None:
        self._free.append(slot)

    def keep(self, snapshot: Snapshot, home: dict[int, Snapshot]) -> None:
        if (kept := home.setdefault(snapshot.position, snapshot)) is snapshot:
            snapshot.home, self._kept[snapshot] = home, None
        elif not snapshot.is_spare:
            self.touch(kept)

    def touch(self, snapshot: Snapshot) -> None:
        snapshot.is_spare = False
        self._kept.move_to_end(snapshot)

    def release(self, snapshot: Snapshot) -> None:
        snapshot.users -= 1
        if not snapshot.users and snapshot.home is None:
            self._free.append(snapshot.slot)

    def evict(self, snapshot: Snapshot) -> None:
        if snapshot.home is not None:
            del snapshot.home[snapshot.position], self._kept[snapshot]
            snapshot.home = None
            if not snapshot.users:
                self._free.append(snapshot.slot)

    def claim(self, snapshot: Snapshot) -> int:
        """Ends it, and gives its slot to its only user, to write on."""
        assert snapshot.users == 1
        self.evict(snapshot)
        return snapshot.slot
