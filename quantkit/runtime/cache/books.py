"""What sequences leave for others: pages in the tree, snapshots of state and windows, and files."""

from collections.abc import Sequence

from quantkit.runtime.cache.disk import Disk
from quantkit.runtime.cache.pages import Page, PageTree
from quantkit.runtime.cache.sequences import Running
from quantkit.runtime.cache.snapshots import Snapshot, StateSlots
from quantkit.runtime.cache.step import NO_SLOT, PAGE
from quantkit.runtime.cache.windows import WindowPool


class Books:
    """The cache manager's stores, and how a sequence's work goes into them."""

    _tree: PageTree
    _slots: StateSlots
    _slot_count: int
    _windows: WindowPool | None
    _disk: Disk | None
    _interval: int

    def _publish(self, sequence: Running, length: int) -> None:
        """Offer others the whole pages before `length`, and their snapshots."""
        while sequence.root and (start := len(sequence.path) * PAGE) + PAGE <= length:
            self._add(sequence, sequence.tokens[start : start + PAGE])
        if held := sequence.held:
            sequence.held = [snapshot for snapshot in held if snapshot.position >= length]
            for snapshot in held:
                if sequence.root and not snapshot.position % PAGE:
                    self._keep(sequence, snapshot)
                if snapshot.position < length:
                    self._slots.release(snapshot)
        if self._windows and sequence.view:
            self._windows.slide(sequence.view, sequence.path, length // PAGE - self._windows.reach)

    def _add(self, sequence: Running, tokens: Sequence[int]) -> Page:
        index, parent = len(sequence.path), sequence.path[-1] if sequence.path else sequence.root
        assert parent
        page = self._tree.add(parent, sequence.table.item(index), tokens)
        sequence.table[index] = page.number
        sequence.path.append(page)
        if index == sequence.prompt_length // PAGE:
            page.ends.add(sequence.prompt_length % PAGE)
        if self._disk and sequence.trail is not None and len(tokens) == PAGE:
            self._disk.keep_pages(sequence.trail, sequence.path, sequence.tokens, index)
        if self._windows and sequence.view:
            self._windows.share(sequence.view, index, page)
        if self._windows and not self._slot_count:  # with state, a window is of use only beside its snapshot
            if (start := index * PAGE) in sequence.marks or (start and not start % self._interval):
                self._windows.keep(sequence.path, index, is_spare=start not in sequence.marks)
            if start + len(tokens) in sequence.marks:
                self._keep_on_disk(sequence, index + 1)
        return page

    def _keep(self, sequence: Running, snapshot: Snapshot) -> None:
        if snapshot.home is None:
            self._slots.keep(snapshot, sequence.path[(snapshot.position - 1) // PAGE].snapshots)
            self._keep_window(sequence.path, snapshot.position, is_spare=snapshot.is_spare)
            if not (snapshot.is_spare or snapshot.position % PAGE):
                self._keep_on_disk(sequence, snapshot.position // PAGE, snapshot.slot)

    def _keep_window(self, path: Sequence[Page], position: int, *, is_spare: bool = False) -> None:
        if self._windows and position:
            self._windows.keep(path, (position - 1) // PAGE, is_spare=is_spare)

    def _keep_on_disk(self, sequence: Running, count: int, slot: int | None = None) -> None:
        if self._disk and sequence.trail is not None:
            self._disk.keep_mark(sequence.trail, sequence.path, count, slot)

    def _release(self, sequence: Running) -> None:
        if self._windows and sequence.view:
            if not self._slot_count:  # even after a failed step, which wrote only later positions
                self._keep_window(sequence.path, len(sequence.path) * PAGE)
            self._windows.slide(sequence.view, sequence.path, sequence.view.stop)
        self._tree.give_back(sequence.table[len(sequence.path) : sequence.page_count].tolist())
        self._tree.release(sequence.path)
        for snapshot in sequence.held:
            self._slots.release(snapshot)
        if sequence.slot != NO_SLOT:
            self._slots.give_back(sequence.slot)
