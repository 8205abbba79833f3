"""What the manager knows of a running sequence, and how its rows are cut into runs and steps."""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from quantkit.runtime.cache.disk import Trail
from quantkit.runtime.cache.pages import Page, PageTree
from quantkit.runtime.cache.snapshots import Snapshot, StateSlots
from quantkit.runtime.cache.step import NO_SLOT, PAGE, pages_for
from quantkit.runtime.cache.windows import View, WindowPool


@dataclass(eq=False)
class Running:
    root: Page | None
    """None if it shares nothing."""
    prompt_length: int
    tokens: list[int]
    """Those computed."""
    path: list[Page]
    """Its first pages, which are in the tree."""
    table: NDArray[np.int64]
    page_count: int
    view: View | None = None
    trail: Trail | None = None
    slot: int = NO_SLOT
    """Where its next step leaves the state."""
    source: int = NO_SLOT
    """Where the state is now: there, or in a snapshot."""
    marks: set[int] = field(default_factory=set)
    """The positions at which it is to leave snapshots."""
    held: list[Snapshot] = field(default_factory=list)

    def grow(self, tree: PageTree, length: int) -> None:
        while self.page_count * PAGE < length:
            self.table[self.page_count] = tree.take()
            self.page_count += 1

    def start_state(self, slots: StateSlots, snapshot: Snapshot | None) -> None:
        if snapshot:
            snapshot.users += 1
            slots.touch(snapshot)
            self.source, self.held = snapshot.slot, [snapshot]
        slot = slots.take()
        self.slot = slots.claim(self.held.pop()) if slot is None else slot

    def runs(self, slots: StateSlots, stop: int, drafted: int, interval: int) -> list[tuple[int, int, int]]:
        """Cuts the rows wherever a snapshot is wanted, and a slot can be had to go on in."""
        start, runs = len(self.tokens), []
        cuts = [
            position
            for position in range(start - start % PAGE + PAGE, stop - drafted + 1, PAGE)
            if self.root and (position in self.marks or not position % interval)
        ]
        is_all_draft = drafted == stop - start and self.source == self.slot
        if is_all_draft and (slot := slots.take()) is not None:
            self.held.append(Snapshot(self.slot, start, is_spare=True))
            self.slot = slot
        for cut in [*cuts, stop - drafted] if drafted else cuts:
            if cut > start and (slot := slots.take()) is not None:
                runs.append((cut - start, self.source, self.slot))
                self.held.append(Snapshot(self.slot, cut, is_spare=cut not in self.marks))
                start, self.source, self.slot = cut, self.slot, slot
        if start < stop:
            runs.append((stop - start, self.source, self.slot))
            self.source = self.slot
        return runs


class Follower(Protocol):
    """Writes cells of its own into the sequences' pages, later than the model: a draft head."""

    def follow(self, sequence: Running, first_row: int, count: int) -> None:
        """Those rows of the step that has just run come after the sequence's tokens."""

    def catch_up(self, sequence: Running, tokens: Sequence[int], length: int, *, whole_pages: bool) -> None:
        """Up to `length`. With `whole_pages` it may wait until that completes a page."""


def within_windows(
    additions: Mapping[Hashable, Sequence[int]],
    sequences: Mapping[Hashable, Running],
    windows: WindowPool,
    drafted: Mapping[Hashable, int],
) -> Iterator[dict[Hashable, Sequence[int]]]:
    """The rows in order, in steps for which there are window pages. Each must run before the next is made.

    A draft stays whole. So does a run of negative tokens, which is an image, if its rows see each other.
    """
    rest = deque(additions.items())
    while rest:
        part: dict[Hashable, Sequence[int]] = {}
        room = windows.available
        while rest:
            name, tokens = rest.popleft()
            view, start = sequences[name].view, len(sequences[name].tokens)
            assert view
            if (cut := (view.stop + room) * PAGE - start) < len(tokens):
                cut = min(cut, len(tokens) - drafted.get(name, 0) - 1)
                while windows.sizes.keeps_images_whole and cut > 0 and max(tokens[cut - 1 : cut + 1]) < 0:
                    cut -= 1
                part |= {name: tokens[:cut]} if cut > 0 else {}
                rest.appendleft((name, tokens[max(cut, 0) :]))
                break
            part[name] = tokens
            room -= max(pages_for(start + len(tokens)) - view.stop, 0)
        yield part or dict([rest.popleft()])  # which then fails as any step does
