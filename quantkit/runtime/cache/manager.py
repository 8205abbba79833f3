"""Keeps the pages, recurrent state and snapshots of sequences, and knows from where tokens can resume.

Keys and values can be cut back to any position. Recurrent state cannot, so a model that has some resumes only
from a snapshot. Taking one copies nothing: the step leaves the state in its slot, and goes on in another.

A client can see how much of its prompt was reused. If any common prefix counted, it could guess another's
prompt a token at a time. So tenants share nothing, and one tenant's sequences share only whole pages, or all
of an earlier prompt, or all of that and its reply. Snapshots are taken nowhere else.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ContextFullError
from quantkit.runtime.cache.pages import Page, PageTree, common_length
from quantkit.runtime.cache.snapshots import Snapshot, StateSlots
from quantkit.runtime.cache.step import NO_SLOT, PAGE, Span, Step, pages_for, step_of

_SPARE_INTERVAL = 16 * PAGE
"""Snapshots so far apart bound the loss from an interrupt, or from a change that nobody foresaw."""


class Runner(Protocol):
    """Gives a step's logits: a plan, or a pipeline of them."""

    rows: int

    def run(self, step: Step) -> NDArray[np.float32]: ...

    def copy_page(self, source: int, target: int) -> None: ...


class Match(NamedTuple):
    """What the cache has of some tokens."""

    length: int
    """They can resume from here."""
    pages: list[Page]
    """Those that hold the tokens before, the last perhaps among others."""
    snapshot: Snapshot | None = None
    branch: int = 0
    """Up to here an earlier sequence had the same pages, whether or not it left a snapshot."""


@dataclass(eq=False)
class _Sequence:
    root: Page | None
    """None if it shares nothing."""
    prompt_length: int
    tokens: list[int]
    """Those computed."""
    path: list[Page]
    """Its first pages, which are in the tree."""
    table: NDArray[np.int64]
    page_count: int
    slot: int = NO_SLOT
    """Where its next step leaves the state."""
    source: int = NO_SLOT
    """Where the state is now: there, or in a snapshot."""
    marks: set[int] = field(default_factory=set)
    """The positions at which it is to leave snapshots."""
    held: list[Snapshot] = field(default_factory=list)


class CacheManager:
    """A sequence goes `begin`, `run` for each step, and `end`. With no tenant it reuses and leaves nothing.

    `state_slots` is 0 for a model without recurrent state. With `one_user` there is nobody to keep a prompt
    from, and any common prefix counts.
    """

    def __init__(self, runner: Runner, page_count: int, state_slots: int, *, one_user: bool = False) -> None:
        self.page_count, self._slot_count = page_count, state_slots
        self._runner, self._one_user = runner, one_user
        self.clear()

    def clear(self) -> None:
        self._is_changing = True
        self._slots = StateSlots(self._slot_count)
        self._tree = PageTree(self.page_count, self._slots.evict)
        self._sequences: dict[Hashable, _Sequence] = {}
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
        """For the state of one more sequence."""
        return not self._slot_count or self._slots.available > 0

    def tokens(self, name: Hashable) -> list[int]:
        """Those that it has computed. The list is the manager's own."""
        return self._sequences[name].tokens

    def lacking(self, name: Hashable, length: int) -> int:
        """The pages that it would take to reach `length`."""
        return max(pages_for(length) - self._sequences[name].page_count, 0)

    def match(self, tenant: Hashable, tokens: Sequence[int], most: int) -> Match:
        """From which position, up to `most`, can these tokens resume?"""
        if tenant is None:
            return Match(0, [])
        root = self._tree.root(tenant)
        path = root.path(tokens)
        if self._slot_count:
            return _latest_snapshot([root, *path], tokens, most)
        start, count = len(path) * PAGE, 0
        rest, best = tuple(tokens[start : start + PAGE]), root
        for page in (path[-1] if path else root).children.values():
            common = common_length(page.tokens, rest)
            usable = common if self._one_user else max((e for e in page.ends if e <= common), default=0)
            if usable > count:
                count, best = usable, page
        length = min(start + count, most)
        return Match(length, [*path, best][: pages_for(length)])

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
        length, pages, snapshot, branch = self.match(tenant, tokens, most)
        root, path = None if tenant is None else self._tree.root(tenant), pages[: length // PAGE]
        table = np.zeros(self.page_count, np.int64)
        table[: len(path)] = [page.number for page in path]
        sequence = _Sequence(root, prompt_length, list(tokens[:length]), path, table, len(pages))
        self._sequences[name] = sequence
        for page in path:
            self._tree.hold(page)
        if self._slot_count:
            self.mark(name, (*marks, prompt_length - 1, branch))
            self._start_state(sequence, snapshot)
        if length % PAGE:  # it will write the rest of that page, so it needs a copy
            table[len(path)] = copy = self._tree.take()
            if copy != pages[-1].number:
                self._runner.copy_page(pages[-1].number, copy)
        self._is_changing = False
        return length

    def mark(self, name: Hashable, positions: Iterable[int]) -> None:
        """Asks for a snapshot at the start of each one's page. If that is past, renews the nearest before."""
        sequence = self._sequences[name]
        if not (self._slot_count and sequence.root):
            return
        path, tokens = [sequence.root, *sequence.path], sequence.tokens
        for position in sorted(positions):
            if (start := position - position % PAGE) > len(tokens):
                sequence.marks.add(start)
            elif snapshot := _latest_snapshot(path, tokens, min(position, len(tokens))).snapshot:
                self._slots.touch(snapshot)

    def _start_state(self, sequence: _Sequence, snapshot: Snapshot | None) -> None:
        if snapshot:
            snapshot.users += 1
            self._slots.touch(snapshot)
            sequence.source, sequence.held = snapshot.slot, [snapshot]
        slot = self._slots.take()
        sequence.slot = self._slots.claim(sequence.held.pop()) if slot is None else slot

    def run(
        self, additions: Mapping[Hashable, Sequence[int]], logit_rows: Sequence[int], drafted: int = 0
    ) -> NDArray[np.float32]:
        """Compute tokens at the end of each sequence. `rewind` can take back the last `drafted` of them.

        If the step fails or is interrupted, its sequences are ended: their state may be half written.
        """
        self._is_changing = True
        spans = [self._span(self._sequences[name], tokens, drafted) for name, tokens in additions.items()]
        try:
            logits = self._runner.run(step_of(spans, logit_rows))
        except BaseException:
            for name in additions:
                self._release(self._sequences.pop(name))
            self._is_changing = False
            raise
        for name, tokens in additions.items():
            sequence = self._sequences[name]
            sequence.tokens += tokens
            self._publish(sequence, len(sequence.tokens) - drafted)
        self._is_changing = False
        return logits

    def _span(self, sequence: _Sequence, tokens: Sequence[int], drafted: int) -> Span:
        start = len(sequence.tokens)
        stop = start + len(tokens)
        while sequence.page_count * PAGE < stop:
            if not self._tree.available:
                raise ContextFullError("The KV cache is full. End a sequence, or load with a larger context.")
            sequence.table[sequence.page_count] = self._tree.take()
            sequence.page_count += 1
        runs = self._runs(sequence, start, stop, drafted) if self._slot_count else ()
        return Span(tokens, start, sequence.table[: pages_for(stop)], runs, sequence.tokens)

    def _runs(self, sequence: _Sequence, start: int, stop: int, drafted: int) -> list[tuple[int, int, int]]:
        """Cuts the rows wherever a snapshot is wanted, and a slot can be had to go on in."""
        cuts = [
            position
            for position in range(start - start % PAGE + PAGE, stop - drafted + 1, PAGE)
            if sequence.root and (position in sequence.marks or not position % _SPARE_INTERVAL)
        ]
        runs = []
        for cut in [*cuts, stop - drafted] if drafted else cuts:
            if cut > start and (slot := self._slots.take()) is not None:
                runs.append((cut - start, sequence.source, sequence.slot))
                sequence.held.append(Snapshot(sequence.slot, cut, is_spare=cut not in sequence.marks))
                start, sequence.source, sequence.slot = cut, sequence.slot, slot
        if start < stop:
            runs.append((stop - start, sequence.source, sequence.slot))
            sequence.source = sequence.slot
        return runs

    def _publish(self, sequence: _Sequence, length: int) -> None:
        """Offer others the whole pages before `length`, and their snapshots."""
        while sequence.root and (start := len(sequence.path) * PAGE) + PAGE <= length:
            self._add(sequence, sequence.tokens[start : start + PAGE])
        if held := sequence.held:
            sequence.held = [snapshot for snapshot in held if snapshot.position >= length]
            for snapshot in held:
                if not snapshot.position % PAGE:
                    self._keep(sequence, snapshot)
                if snapshot.position < length:
                    self._slots.release(snapshot)

    def rewind(self, name: Hashable, length: int) -> bool:
        """Take a draft back to `length`, or with recurrent state all of it. Gives whether that could be."""
        sequence = self._sequences[name]
        snapshot = sequence.held[-1] if sequence.held else None
        if length < len(sequence.path) * PAGE:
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
        """What it computed stays while there is room. Its state becomes a snapshot."""
        self._is_changing = True
        sequence = self._sequences.pop(name)
        if sequence.root and (length := len(sequence.tokens)) >= sequence.prompt_length:
            for start in range(len(sequence.path) * PAGE, length, PAGE):
                rest = sequence.tokens[start : start + PAGE]
                self._add(sequence, rest).ends.add(len(rest))
            if sequence.source == sequence.slot != NO_SLOT:
                sequence.held.append(Snapshot(sequence.slot, length))
                sequence.slot = NO_SLOT
            for snapshot in sequence.held:
                self._keep(sequence, snapshot)
        self._release(sequence)
        self._is_changing = False

    def _add(self, sequence: _Sequence, tokens: Sequence[int]) -> Page:
        index, parent = len(sequence.path), sequence.path[-1] if sequence.path else sequence.root
        assert parent
        page = self._tree.add(parent, sequence.table.item(index), tokens)
        sequence.table[index] = page.number
        sequence.path.append(page)
        if index == sequence.prompt_length // PAGE:
            page.ends.add(sequence.prompt_length % PAGE)
        return page

    def _keep(self, sequence: _Sequence, snapshot: Snapshot) -> None:
        if snapshot.home is None:
            self._slots.keep(snapshot, sequence.path[(snapshot.position - 1) // PAGE].snapshots)

    def _release(self, sequence: _Sequence) -> None:
        self._tree.give_back(sequence.table[len(sequence.path) : sequence.page_count].tolist())
        self._tree.release(sequence.path)
        for snapshot in sequence.held:
            self._slots.release(snapshot)
        if sequence.slot != NO_SLOT:
            self._slots.give_back(sequence.slot)


def _latest_snapshot(path: list[Page], tokens: Sequence[int], most: int) -> Match:
    """`path` starts with the root. A snapshot may be in a page that leaves it, if it comes early enough."""
    branch = min((len(path) - 1) * PAGE, len(tokens) - 1)
    for depth in reversed(range(min(len(path), pages_for(most)))):
        start = depth * PAGE
        own = tuple(tokens[start : min(start + PAGE, most)])
        found = {
            position: page
            for page in path[depth].children.values()
            for position in page.snapshots
            if page.tokens[: position - start] == own[: position - start]
        }
        if length := max(found, default=0):
            return Match(
                length, [*path[1 : depth + 1], found[length]], found[length].snapshots[length], branch
            )
    return Match(0, [], None, branch)
