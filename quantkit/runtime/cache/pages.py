"""The KV cache's pages, in a tree of prefixes that keeps those of ended sequences while there is room."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from quantkit.runtime.cache.snapshots import Snapshot
from quantkit.runtime.cache.step import PAGE, cache_full


@dataclass(eq=False)
class Page:
    """Known by its tokens and all before them. Nothing writes it while it is in the tree."""

    number: int
    tokens: tuple[int, ...]
    parent: "Page | None"
    children: "dict[tuple[int, ...], Page]" = field(default_factory=dict)
    users: int = 0
    ends: set[int] = field(default_factory=set)
    """After so many of its tokens, a prompt or a reply ended."""
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    """Those taken after one of its tokens."""

    def path(self, tokens: Sequence[int]) -> "list[Page]":
        """From a root, the whole pages that `tokens` start with."""
        page, pages = self, []
        for start in range(0, len(tokens) - PAGE + 1, PAGE):
            if not (child := page.children.get(tuple(tokens[start : start + PAGE]))):
                break
            pages.append(page := child)
        return pages


class PageTree:
    def __init__(
        self,
        page_count: int,
        evict_snapshot: Callable[[Snapshot], None],
        evict_window: Callable[[Page], None] | None = None,
    ) -> None:
        self._free = list(reversed(range(page_count)))
        self._evict_snapshot, self._evict_window = evict_snapshot, evict_window
        self._roots: WeakValueDictionary[Hashable, Page] = WeakValueDictionary()  # gone with their last page
        # A page falls idle after its children, so the oldest is always a leaf.
        self._idle: OrderedDict[Page, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def root(self, tenant: Hashable) -> Page:
        return self._roots.setdefault(tenant, Page(-1, (), None))

    def take(self) -> int:
        if self._free:
            return self._free.pop()
        if not self._idle:
            raise cache_full()
        leaf, _ = self._idle.popitem(last=False)
        assert leaf.parent
        del leaf.parent.children[leaf.tokens]
        for snapshot in list(leaf.snapshots.values()):
            self._evict_snapshot(snapshot)
        if self._evict_window:
            self._evict_window(leaf)
        return leaf.number

    def give_back(self, numbers: list[int]) -> None:
        self._free += reversed(numbers)

    def add(self, parent: Page, number: int, tokens: Sequence[int]) -> Page:
        """Gives it held; or, if another sequence computed the same, that one's page in its place."""
        own = Page(number, tuple(map(int, tokens)), parent)  # an image's tokens carry its pixels
        if (page := parent.children.setdefault(own.tokens, own)) is not own:
            self._free.append(number)
        self.hold(page)
        return page

    def hold(self, page: Page) -> None:
        page.users += 1
        self._idle.pop(page, None)

    def release(self, path: Sequence[Page]) -> None:
        for page in reversed(path):
            page.users -= 1
            if not page.users:
                self._idle[page] = None


def common_length(one: Sequence[int], other: Sequence[int], known: int = 0) -> int:
    """Of their starts. The first `known` tokens are not compared."""
    count = min(len(one), len(other))
    for start in range(known, count, PAGE):
        stop = min(start + PAGE, count)
        if one[start:stop] != other[start:stop]:
            return next(index for index in range(start, stop) if one[index] != other[index])
    return count
