"""Keeps the pages, windows, recurrent state and snapshots of sequences, and knows from where tokens resume.

Keys and values can be cut back to any position. Recurrent state cannot, so a model that has some resumes only
from a snapshot. Taking one copies nothing: the step leaves the state in its slot, and goes on in another.
Windows have snapshots at the same marks: see `windows.py`.

A client can see how much of its prompt was reused. If any common prefix counted, it could guess another's
prompt a token at a time. So tenants share nothing, and one tenant's sequences share only whole pages, or all
of an earlier prompt, or all of that and its reply. Snapshots are taken nowhere else.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import Error
from quantkit.runtime.cache.books import Books
from quantkit.runtime.cache.disk import Archive, Disk
from quantkit.runtime.cache.handover import Handover
from quantkit.runtime.cache.matching import Match, common_pages, latest_snapshot
from quantkit.runtime.cache.pages import PageTree
from quantkit.runtime.cache.runner import Runner
from quantkit.runtime.cache.sequences import Follower, Running, within_windows
from quantkit.runtime.cache.snapshots import Snapshot, StateSlots
from quantkit.runtime.cache.step import NO_SLOT, PAGE, Span, pages_for, step_of
from quantkit.runtime.cache.windows import WindowPool, WindowSizes

_SPARE_PAGES = 16
"""Snapshots so far apart bound the loss from an interrupt, or from a change that nobody foresaw."""
_SPARE_WINDOWS = 4
"""Or so far, since each copies a window."""


class CacheManager(Books):
    """A sequence goes `begin`, `run` for each step, and `end`. With no tenant it reuses and leaves nothing.

    `state_slots` is 0 for a model without recurrent state. With `one_user` there is nobody to keep a prompt
    from, and any common prefix counts.
    """

    def __init__(
        self,
        runner: Runner,
        page_count: int,
        state_slots: int,
        windows: WindowSizes | None = None,
        archive: Archive | None = None,
        follower: Follower | None = None,
        *,
        one_user: bool = False,
    ) -> None:
        self.page_count, self._slot_count, self._window_sizes = page_count, state_slots, windows
        self._runner, self._archive, self._one_user = runner, archive, one_user
        self._follower = follower
        self._interval = PAGE * max(_SPARE_PAGES, _SPARE_WINDOWS * windows.reach if windows else 0)
        self.clear()

    def clear(self) -> None:
        self._is_changing = True
        self._slots = StateSlots(self._slot_count)
        self._windows = WindowPool(self._runner, self._window_sizes) if self._window_sizes else None
        evict_window = self._windows.evict if self._windows else None
        self._tree = PageTree(self.page_count, self._slots.evict, evict_window)
        books = self._tree, self._slots if self._slot_count else None, self._windows
        self._disk = Disk(self._archive, self._runner, *books) if self._archive else None
        self._sequences: dict[Hashable, Running] = {}
        self._is_changing = False

    def recover(self) -> None:
        """Call it first, where Ctrl-C is possible. Books that were left half written are thrown away."""
        if self._is_changing:
            self.clear()

    def __contains__(self, name: Hashable) -> bool:
        return name in self._sequences

    @property
    def available_pages(self) -> int:
        return self._tree.available

    @property
    def has_slot(self) -> bool:
        """For the state and the window of one more sequence."""
        if self._window_sizes and len(self._sequences) >= self._window_sizes.sequences:
            return False
        return not self._slot_count or self._slots.available > 0

    @property
    def spare_slots(self) -> int | None:
        """Taking a draft back needs one. None without recurrent state."""
        return self._slots.available if self._slot_count else None

    def tokens(self, name: Hashable) -> list[int]:
        """Those that it has computed. The list is the manager's own."""
        return self._sequences[name].tokens

    def lacking(self, name: Hashable, length: int) -> int:
        """The pages that it would take to reach `length`."""
        return max(pages_for(length) - self._sequences[name].page_count, 0)

    def match(self, tenant: Hashable, tokens: Sequence[int], most: int) -> Match:
        """From which position, up to `most`, can these tokens resume? The disk is not asked."""
        if tenant is None:
            return Match(0, [])
        path = [root := self._tree.root(tenant), *root.path(tokens)]
        if self._slot_count:
            return latest_snapshot(path, tokens, most, self._windows)
        return common_pages(path, tokens, most, self._windows, anywhere=self._one_user)

    def begin(
        self,
        name: Hashable,
        tenant: Hashable,
        tokens: Sequence[int],
        prompt_length: int,
        most: int,
        marks: Iterable[int] = (),
    ) -> int:
        """Start with up to `most` of `tokens` computed, and give that number. It needs a page and a slot.

        `marks` are the positions at which later prompts are likely to part from this one.
        """
        self._is_changing = True
        root, trail = None if tenant is None else self._tree.root(tenant), None
        if self._disk and root and prompt_length:
            trail = self._disk.recall(root, tenant, tokens, most, self.match(tenant, tokens, most).length)
        length, pages, snapshot, branch = self.match(tenant, tokens, most)
        path, table = pages[: length // PAGE], np.zeros(self.page_count, np.int64)
        table[: len(path)] = [page.number for page in path]
        view = self._windows.open(pages, length, self.page_count) if self._windows else None
        sequence = Running(root, prompt_length, list(tokens[:length]), path, table, len(pages), view, trail)
        self._sequences[name] = sequence
        for page in path:
            self._tree.hold(page)
        if self._disk and trail is not None:
            self._disk.keep_pages(trail, path, tokens, 0)
        self.mark(name, (*marks, prompt_length - 1, branch))
        if self._slot_count:
            sequence.start_state(self._slots, snapshot)
        if length % PAGE:  # it will write the rest of that page, so it needs a copy
            table[len(path)] = copy = self._tree.take()
            if copy != pages[-1].number:
                self._runner.copy_page(pages[-1].number, copy)
        self._is_changing = False
        return length

    def mark(self, name: Hashable, positions: Iterable[int]) -> None:
        """Asks for a snapshot at the start of each one's page. If that is past, renews the nearest before."""
        sequence, windows = self._sequences[name], self._windows
        if not (sequence.root and (self._slot_count or windows)):
            return
        path, tokens = sequence.path, sequence.tokens
        for position in sorted(position for position in positions if position > 0):
            sequence.marks.add(start := position - position % PAGE)
            if start > len(tokens):
                continue
            self._keep_on_disk(sequence, min(start // PAGE, len(path)))
            if self._slot_count:
                found = latest_snapshot([sequence.root, *path], tokens, min(position, len(tokens)), windows)
                if found.snapshot:
                    self._slots.touch(found.snapshot)
                self._keep_window(found.pages, found.length)
            elif windows:
                self._keep_window(path, windows.latest(path, min(position, len(path) * PAGE)))

    def run(
        self,
        additions: Mapping[Hashable, Sequence[int]],
        logit_rows: Sequence[int],
        drafted: Mapping[Hashable, int] | None = None,
        handover: Handover | None = None,
    ) -> NDArray[np.float32]:
        """Compute tokens at the end of each sequence. `rewind` can take back its last `drafted` ones.

        If the step fails or is interrupted, its sequences are ended: their state may be half written.
        """
        drafted = drafted or {}
        if not self._windows:
            return self._run(additions, additions, logit_rows, drafted, handover)
        results, first, rows = [], 0, sum(map(len, additions.values()))
        ends = {name: len(self.tokens(name)) + len(tokens) for name, tokens in additions.items()}
        for part in within_windows(additions, self._sequences, self._windows, drafted):
            stop = first + sum(map(len, part.values()))
            if stop - first == rows:
                return self._run(additions, additions, logit_rows, drafted, handover)
            own = [row - first for row in sorted(logit_rows) if first <= row < stop]
            whole = [name for name in part if len(self.tokens(name)) + len(part[name]) == ends[name]]
            results.append(self._run(additions, part, own, {name: drafted.get(name, 0) for name in whole}))
            first = stop
        return np.concatenate(results)[np.argsort(np.argsort(logit_rows))]

    def _run(
        self,
        names: Iterable[Hashable],
        additions: Mapping[Hashable, Sequence[int]],
        logit_rows: Sequence[int],
        drafted: Mapping[Hashable, int],
        handover: Handover | None = None,
    ) -> NDArray[np.float32]:
        self._is_changing, step = True, None
        try:
            spans = [
                self._span(self._sequences[name], tokens, drafted.get(name, 0))
                for name, tokens in additions.items()
            ]
            logits = self._runner.run(step := step_of(spans, logit_rows, handover))
            if handover and handover.earlier:
                additions = dict(zip(additions, handover.fed_tokens(), strict=True))
            row = 0
            for name, tokens in additions.items():
                sequence = self._sequences[name]
                if self._follower:
                    self._follower.follow(sequence, row, len(tokens))
                sequence.tokens += tokens
                row += len(tokens)
                if self._follower:
                    length = len(sequence.tokens) - drafted.get(name, 0)
                    self._follower.catch_up(sequence, sequence.tokens, length, whole_pages=True)
        except BaseException as error:
            if step or isinstance(error, Exception):  # an interrupt may have left the books half written
                for name in names:
                    self._release(self._sequences.pop(name))
                self._is_changing = False
            raise
        has_failed = self._disk and not np.isfinite(logits[:, :1]).all()
        for name in additions:
            sequence = self._sequences[name]
            if has_failed:
                self.distrust(name)
            self._publish(sequence, len(sequence.tokens) - drafted.get(name, 0))
        self._is_changing = False
        return logits

    def distrust(self, name: Hashable) -> None:
        """Its logits were not finite. What it has left on disk would outlast a restart."""
        if self._disk and (trail := self._sequences[name].trail) is not None:
            self._disk.forget(trail)
            self._sequences[name].trail = None

    def reserve(self, name: Hashable, length: int) -> Running:
        """Takes the pages to reach `length` now, for the follower to write ahead in."""
        self._is_changing = True
        (sequence := self._sequences[name]).grow(self._tree, length)
        self._is_changing = False
        return sequence

    def _span(self, sequence: Running, tokens: Sequence[int], drafted: int) -> Span:
        start = len(sequence.tokens)
        stop = start + len(tokens)
        sequence.grow(self._tree, stop)
        window = self._windows.grow(sequence.view, stop) if self._windows and sequence.view else None
        runs = sequence.runs(self._slots, stop, drafted, self._interval) if self._slot_count else ()
        return Span(tokens, start, sequence.table[: pages_for(stop)], runs, sequence.tokens, window)

    def rewind(self, name: Hashable, length: int) -> bool:
        """Take a draft back to `length`, or with recurrent state all of it. Gives whether that could be."""
        sequence = self._sequences[name]
        if length == len(sequence.tokens):  # all was right, and the next draft needs the slot
            self._is_changing = True
            while sequence.held and sequence.held[-1].position < length:
                self._slots.release(sequence.held.pop())
            self._is_changing = False
            return True
        snapshot = sequence.held[-1] if sequence.held else None
        if length < len(sequence.path) * PAGE:
            return False
        if self._windows and sequence.view and not self._windows.covers(sequence.view, length):
            return False
        if self._slot_count and not (snapshot and snapshot.position <= length and snapshot.users == 1):
            return False
        self._is_changing = True
        if snapshot:
            self._slots.give_back(sequence.slot)
            sequence.slot = sequence.source = self._slots.claim(sequence.held.pop())
        del sequence.tokens[snapshot.position if snapshot else length :]
        self._is_changing = False
        return True

    def end(self, name: Hashable) -> None:
        """What it computed stays while there is room. Its state and its window become snapshots."""
        self._is_changing = True
        sequence = self._sequences.pop(name)
        if sequence.root and (length := len(sequence.tokens)) >= sequence.prompt_length:
            if self._follower:
                with suppress(Error):  # the next step will meet it too
                    self._follower.catch_up(sequence, sequence.tokens, length, whole_pages=False)
            for start in range(len(sequence.path) * PAGE, length, PAGE):
                rest = sequence.tokens[start : start + PAGE]
                self._add(sequence, rest).ends.add(len(rest))
            if sequence.source == sequence.slot != NO_SLOT:
                sequence.held.append(Snapshot(sequence.slot, length))
                sequence.slot = NO_SLOT
            for snapshot in sequence.held:
                self._keep(sequence, snapshot)
        if not self._slot_count:
            self._keep_on_disk(sequence, min(len(sequence.tokens) // PAGE, len(sequence.path)))
        self._release(sequence)
        self._is_changing = False
