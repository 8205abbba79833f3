"""The few pages of the layers that see only a window, and their snapshots in host memory.

A sequence holds the pages that it can still see. Those behind it stay, each with its page of the tree, until
their room is needed. Only then is one copied to the host, and only if it belongs to a snapshot.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.runtime.cache.pages import Page
from quantkit.runtime.cache.runner import Bytes, Runner
from quantkit.runtime.cache.step import PAGE, Store, cache_full, pages_for


@dataclass(frozen=True)
class WindowSizes:
    reach: int
    """How many pages before its own a row can see."""
    sequences: int
    page_count: int
    """`reach + 1` for each sequence, and enough more for one of them to take a step."""
    host_page_count: int
    keeps_images_whole: bool = False


@dataclass
class View:
    """A sequence holds the pages from `first` to `stop`: within its path as a viewer, else as its own."""

    table: NDArray[np.int64]
    first: int
    stop: int


class WindowPool:
    def __init__(self, runner: Runner, sizes: WindowSizes) -> None:
        self._runner, self.sizes, self.reach = runner, sizes, sizes.reach
        self._free = list(reversed(range(sizes.page_count)))
        self._free_on_host = [sizes.page_count + n for n in reversed(range(sizes.host_page_count))]
        self._numbers: dict[Page, int] = {}
        self._viewers: Counter[Page] = Counter()
        self._idle: OrderedDict[Page, None] = OrderedDict()
        """On the devices, with no viewer."""
        self._snapshots: OrderedDict[Page, list[Page]] = OrderedDict()
        """By the last page, and the least recently used first."""
        self._spares: dict[Page, None] = {}
        self._keepers: Counter[Page] = Counter()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def __contains__(self, page: Page) -> bool:
        return page in self._numbers

    def latest(self, pages: Sequence[Page], length: int) -> int:
        """The last position, up to `length`, whose window is at hand."""
        for index in reversed(range(pages_for(length))):
            if index < length // PAGE - self.reach:
                break
            if pages[index] not in self:
                length = index * PAGE
        return length

    def open(self, pages: Sequence[Page], length: int, most_pages: int) -> View:
        """For a position that `latest` gave. `pages` hold the tokens before it."""
        view = View(np.zeros(most_pages, np.int64), max(length // PAGE - self.reach, 0), len(pages))
        self.hold(seen := pages[view.first :])
        for index, page in enumerate(seen, view.first):
            number = self._numbers[page]
            if index == length // PAGE:  # it will write the rest of this one, so it needs a copy
                view.table[index] = self._copy_of(number)
                self.release([page])
                continue
            if number >= self.sizes.page_count:
                self._numbers[page] = self._copy_of(number)
                self._free_on_host.append(number)
            view.table[index] = self._numbers[page]
        return view

    def _copy_of(self, number: int) -> int:
        self._runner.copy_page(number, copy := self._take(), True)
        return copy

    def covers(self, view: View, position: int) -> bool:
        return view.first <= max(position // PAGE - self.reach, 0)

    def grow(self, view: View, length: int) -> NDArray[np.int64]:
        """Gives the table for a step that ends there."""
        while view.stop * PAGE < length:
            view.table[view.stop] = self._take()
            view.stop += 1
        return view.table[: pages_for(length)]

    def share(self, view: View, index: int, page: Page) -> None:
        """The view's own page has joined the tree. If another sequence left the same, one of the two goes."""
        own, other = view.table.item(index), self._numbers.get(page)
        if other is not None and other < self.sizes.page_count:
            self._free.append(own)
            view.table[index] = other
        else:
            self._numbers[page] = own
            self._free_on_host += [] if other is None else [other]
        self.hold([page])

    def slide(self, view: View, path: Sequence[Page], first: int) -> None:
        """Lets go of the pages before `first`."""
        if first > view.first:
            self.release(path[view.first : first])
            self._free += view.table[max(view.first, len(path)) : first].tolist()
            view.first = first

    def hold(self, pages: Sequence[Page]) -> None:
        for page in pages:
            self._viewers[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[Page]) -> None:
        for page in pages:
            self._viewers[page] -= 1
            if not self._viewers[page]:
                del self._viewers[page]
                self._settle(page)

    def _settle(self, page: Page) -> None:
        if page not in self or page in self._viewers:
            return
        if self._numbers[page] < self.sizes.page_count:
            self._idle.setdefault(page)
        elif page not in self._keepers:
            self._free_on_host.append(self._numbers.pop(page))

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if not self._idle:
            raise cache_full()
        page = next(iter(self._idle))
        while page in self._keepers and not self._free_on_host:
            self._drop(next(iter(self._spares or self._snapshots)))
        number = self._numbers[page]
        if page in self._keepers:
            self._runner.copy_page(number, self._free_on_host[-1], True)
            self._numbers[page] = self._free_on_host.pop()
        else:
            del self._numbers[page]
        del self._idle[page]
        return number

    def keep(self, path: Sequence[Page], index: int, *, is_spare: bool = False) -> None:
        """Takes or renews the snapshot from which any position in that page can resume."""
        last = path[index]
        if last not in self._snapshots:
            self._snapshots[last] = list(path[max(index - self.reach, 0) : index + 1])
            self._keepers.update(self._snapshots[last])
            self._spares[last] = None
        if not is_spare:
            self._spares.pop(last, None)
            self._snapshots.move_to_end(last)

    def _drop(self, last: Page) -> None:
        self._spares.pop(last, None)
        for page in self._snapshots.pop(last, ()):
            self._keepers[page] -= 1
            if not self._keepers[page]:
                del self._keepers[page]
                self._settle(page)

    def evict(self, leaf: Page) -> None:
        """It has left the tree."""
        self._drop(leaf)
        if leaf in self:
            del self._idle[leaf]
            self._free.append(self._numbers.pop(leaf))

    def read(self, page: Page) -> Bytes:
        return self._runner.read(Store.WINDOW_PAGES, self._numbers[page])

    def write(self, page: Page, data: Bytes) -> None:
        """For a page that is held, and not at hand."""
        self._runner.write(Store.WINDOW_PAGES, number := self._take(), data)
        self._numbers[page] = number
