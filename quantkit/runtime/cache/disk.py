"""Prefixes on disk: a file for each whole page, and at the marks for each window page and for the state.

A page's key is a digest of the model, the tenant and all tokens up to its end. So a name tells nothing, and
whatever is found under it is right.
"""

import hashlib
import time
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from quantkit.runtime.cache.folder import Folder
from quantkit.runtime.cache.pages import Page, PageTree
from quantkit.runtime.cache.runner import Runner
from quantkit.runtime.cache.snapshots import Snapshot, StateSlots
from quantkit.runtime.cache.step import PAGE, Store
from quantkit.runtime.cache.windows import WindowPool


class Archive(NamedTuple):
    folder: Folder
    identity: bytes
    """A digest of all that shapes the cache, but for the tokens."""


class Trail:
    """The files of one sequence, by the index of the page at whose end they stand."""

    def __init__(self, identity: bytes, tenant: Hashable) -> None:
        self._keys = [hashlib.sha256(identity + ascii(tenant).encode()).digest()]
        self._begun = time.time_ns()

    def __len__(self) -> int:
        return len(self._keys) - 1

    def follow(self, tokens: Sequence[int], count: int) -> None:
        """To the end of so many pages. The last of them may differ from what was foreseen."""
        del self._keys[max(count, 1) :]
        for start in range(len(self) * PAGE, count * PAGE, PAGE):
            page = np.array(tokens[start : start + PAGE], "<i8")
            self._keys.append(hashlib.sha256(self._keys[-1] + page.tobytes()).digest())

    def name(self, index: int, kind: Store) -> str:
        return f"{self._keys[index + 1].hex()}.{kind.name.lower()}"

    def used(self, index: int) -> int:
        """Later pages count as a little older, so they are evicted before those that they depend on."""
        return self._begun - 1000 * index


class Disk:
    """Moves prefixes between the folder and the manager's books."""

    def __init__(
        self,
        archive: Archive,
        runner: Runner,
        tree: PageTree,
        slots: StateSlots | None,
        windows: WindowPool | None,
    ) -> None:
        self._folder, self._identity = archive
        self._runner, self._tree, self._slots, self._windows = runner, tree, slots, windows

    def recall(self, root: Page, tenant: Hashable, tokens: Sequence[int], most: int, cached: int) -> Trail:
        """Brings in the longest prefix that can resume, if it is longer than the `cached` one."""
        trail = Trail(self._identity, tenant)
        trail.follow(tokens, most // PAGE)
        while count := self._longest(trail, path := root.path(tokens[:most]), cached // PAGE):
            held = path[:count]
            for page in held:
                self._tree.hold(page)
            is_whole = (
                self._load_pages(trail, root, held, tokens, count)
                and self._load_window(trail, held)
                and self._load_state(trail, held)
            )
            self._tree.release(held)
            if is_whole:  # or else a damaged file is gone now
                break
        return trail

    def _seen(self, count: int) -> range:
        """The window pages that are needed after so many."""
        return range(max(count - self._windows.reach, 0), count) if self._windows else range(0)

    def _longest(self, trail: Trail, path: Sequence[Page], known: int) -> int:
        def has_state(count: int) -> bool:
            is_here = count <= len(path) and count * PAGE in path[count - 1].snapshots
            return not self._slots or is_here or trail.name(count - 1, Store.STATES) in self._folder

        def has_window(index: int) -> bool:
            is_here = self._windows and index < len(path) and path[index] in self._windows
            return is_here or trail.name(index, Store.WINDOW_PAGES) in self._folder

        stop, room = len(path), self._tree.available - sum(not page.users for page in path)
        while stop < min(len(trail), len(path) + room) and trail.name(stop, Store.PAGES) in self._folder:
            stop += 1
        counts = filter(has_state, range(stop, known, -1))
        return next((count for count in counts if all(map(has_window, reversed(self._seen(count))))), 0)

    def _load_pages(
        self, trail: Trail, root: Page, path: list[Page], tokens: Sequence[int], count: int
    ) -> bool:
        for index in range(len(path), count):
            if (data := self._folder.read(trail.name(index, Store.PAGES))) is None:
                return False
            self._runner.write(Store.PAGES, number := self._tree.take(), data)
            own = tokens[index * PAGE : (index + 1) * PAGE]
            path.append(self._tree.add(path[-1] if path else root, number, own))
        return True

    def _load_window(self, trail: Trail, path: Sequence[Page]) -> bool:
        if not (windows := self._windows):
            return True
        windows.hold(seen := [path[index] for index in self._seen(len(path))])
        for index in self._seen(len(path)):
            if path[index] not in windows:
                if (data := self._folder.read(trail.name(index, Store.WINDOW_PAGES))) is None:
                    break
                windows.write(path[index], data)
        windows.keep(path, len(path) - 1)
        windows.release(seen)
        return all(page in windows for page in seen)

    def _load_state(self, trail: Trail, path: Sequence[Page]) -> bool:
        position = len(path) * PAGE
        if self._slots and position not in path[-1].snapshots:
            if (data := self._folder.read(trail.name(len(path) - 1, Store.STATES))) is None:
                return False
            if (slot := self._slots.take()) is not None:
                self._runner.write(Store.STATES, slot, data)
                self._slots.keep(Snapshot(slot, position, users=0), path[-1].snapshots)
        return True

    def _keep(self, trail: Trail, index: int, kind: Store, number: int) -> None:
        self._folder.keep(
            trail.name(index, kind), trail.used(index), partial(self._runner.read, kind, number)
        )

    def keep_pages(self, trail: Trail, path: Sequence[Page], tokens: Sequence[int], first: int) -> None:
        """Writes those from `first` on, or renews their files."""
        trail.follow(tokens, len(path))
        for index in range(first, len(path)):
            self._keep(trail, index, Store.PAGES, path[index].number)

    def keep_mark(self, trail: Trail, path: Sequence[Page], count: int, slot: int | None = None) -> None:
        """The same for what else it takes to resume after so many pages, as far as that is at hand."""
        for index in self._seen(count):
            name, used = trail.name(index, Store.WINDOW_PAGES), trail.used(count - 1)
            if self._windows and path[index] in self._windows:
                self._folder.keep(name, used, partial(self._windows.read, path[index]))
            else:
                self._folder.touch(name, used)
        if slot is not None:
            self._keep(trail, count - 1, Store.STATES, slot)
        elif self._slots and count:
            self._folder.touch(trail.name(count - 1, Store.STATES), trail.used(count - 1))

    def forget(self, trail: Trail) -> None:
        self._folder.remove([trail.name(index, kind) for index in range(len(trail)) for kind in Store])
