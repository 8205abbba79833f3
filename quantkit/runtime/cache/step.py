"""The run-time input of a step, and plain ways to make one for callers that reuse no prefix."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError, ContextFullError
from quantkit.graph import Sight
from quantkit.runtime.cache.handover import Handover

PAGE = 64
"""Positions in a page of the KV cache."""
CPU_ROWS = 256
"""Enough to make a prompt bound by arithmetic, and few enough to keep its activations in cache."""
GPU_ROWS = 1024
"""The most rows in a step of a plan that has only GPUs."""
NO_SLOT = -1
_ROWS, _ZEROS = np.arange(GPU_ROWS, dtype=np.int64), np.zeros(GPU_ROWS, np.int64)
_NO_RUNS = np.empty((0, 4), np.int64)


class Store(Enum):
    """What a device keeps between steps, each in numbered items."""

    PAGES = auto()
    WINDOW_PAGES = auto()
    STATES = auto()


@dataclass(frozen=True)
class Step:
    """Rows of (token, position, sequence). A row sees its sequence up to its own position."""

    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    sequences: NDArray[np.int64]
    """For each row, its row of `pages`."""
    pages: NDArray[np.int64]
    """[sequences in the step, pages]: position p is at `p % PAGE` in page `pages[sequence, p // PAGE]`."""
    logit_rows: NDArray[np.int64]
    state_runs: NDArray[np.int64] = field(default_factory=lambda: _NO_RUNS)
    """[runs, 4] for a model with recurrent state: (first row, rows, source slot, target slot).

    The runs cover all rows in order, and each is consecutive positions of one sequence. It starts from the
    state in its source, or from zeros with NO_SLOT, and leaves its last state in its target. The two may be
    the same; otherwise the source stays as it was, which makes it a snapshot. A sequence's further runs
    follow at once, each with the last one's target as its source. Sequences may share a source that no run
    writes.
    """
    histories: Sequence[Sequence[int]] = ()
    """For each sequence, its tokens before the step."""
    spans: NDArray[np.int64] | None = None
    """[rows, 2]: the positions at which each row's span starts and stops. By default it is the row alone."""
    coordinates: NDArray[np.int64] | None = None
    """[rows, 4]: what RoPE turns by, where that is not the position, as in and after an image."""
    given: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    """By name, [rows, any width] for the model's `Input` nodes."""
    window_pages: NDArray[np.int64] | None = None
    """Like `pages`, for windowed layers where they have pages of their own. Those out of sight are any."""
    handover: Handover | None = None

    @property
    def rope_positions(self) -> NDArray[np.int64]:
        return self.positions if self.coordinates is None else self.coordinates

    def visible(self, sight: Sight, window: int | None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The first position that each row sees, and the one after its last. Neither ever falls."""
        firsts = np.maximum(self.positions + 1 - window, 0) if window else np.zeros_like(self.positions)
        stops = self.positions + 1
        if sight is Sight.SEQUENCE:
            lengths = np.zeros(len(self.pages), np.int64)
            np.maximum.at(lengths, self.sequences, stops)
            stops = np.minimum(lengths[self.sequences], self.positions + (window or lengths.max()))
        elif sight is not Sight.CAUSAL and self.spans is not None:
            stops = self.spans[:, 1]
        if sight is Sight.SPAN:
            firsts = np.maximum(firsts, self.positions if self.spans is None else self.spans[:, 0])
        return firsts, stops

    @property
    def cells(self) -> NDArray[np.int64]:
        """Each row's place in the cache, as `page * PAGE + offset`."""
        return self.pages[self.sequences, self.positions // PAGE] * PAGE + self.positions % PAGE

    def blocks(self, most_rows: int) -> NDArray[np.int64]:
        """(first row, rows, sequence) for each run of rows at consecutive positions of one sequence."""
        if len(self.tokens) == 1:
            return np.array([[0, 1, self.sequences[0]]], np.int64)
        blocks: list[list[int]] = []
        expected = None
        for row, (sequence, position) in enumerate(
            zip(self.sequences.tolist(), self.positions.tolist(), strict=True)
        ):
            if (sequence, position) == expected and blocks[-1][1] < most_rows:
                blocks[-1][1] += 1
            else:
                blocks.append([row, 1, sequence])
            expected = sequence, position + 1
        return np.array(blocks, np.int64)


class Span(NamedTuple):
    """One sequence's part of a step."""

    tokens: Sequence[int]
    first_position: int
    pages: NDArray[np.int64]
    runs: Sequence[tuple[int, int, int]]
    """(rows, source slot, target slot)."""
    history: Sequence[int] = ()
    window_pages: NDArray[np.int64] | None = None


def step_of(spans: Sequence[Span], logit_rows: Sequence[int], handover: Handover | None = None) -> Step:
    runs, row = [], 0
    for span in spans:
        for run in span.runs:
            runs.append((row, *run))
            row += run[0]
    histories = [span.history for span in spans]
    last = np.array(logit_rows, np.int64), np.array(runs, np.int64) if runs else _NO_RUNS, histories
    windows = [span.window_pages for span in spans if span.window_pages is not None]
    pages, window_pages = _stacked([span.pages for span in spans]), _stacked(windows) if windows else None
    if len(spans) == 1 and (rows := len(spans[0].tokens)) <= GPU_ROWS:  # a GPU is idle while this runs
        ids = np.array(spans[0].tokens, np.int64)
        positions, sequences = _ROWS[:rows] + spans[0].first_position, _ZEROS[:rows]
    else:
        triples = [
            (token, position, number)
            for number, span in enumerate(spans)
            for position, token in enumerate(span.tokens, span.first_position)
        ]
        ids, positions, sequences = np.array(triples, np.int64).T
    return Step(ids, positions, sequences, pages, *last, window_pages=window_pages, handover=handover)


def _stacked(tables: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    if len(tables) == 1:
        return tables[0][None]
    stack = np.zeros((len(tables), max(map(len, tables))), np.int64)
    for row, table in zip(stack, tables, strict=True):
        row[: len(table)] = table
    return stack


class OneSequence:
    """Makes the steps of a sequence that has all the pages, and the first slot."""

    def __init__(self, page_count: int) -> None:
        self._pages = np.arange(page_count, dtype=np.int64)
        self._tokens: list[int] = []

    def step(self, tokens: Sequence[int], first_position: int, logit_rows: slice) -> Step:
        pages = self._pages[: pages_for(first_position + len(tokens))]
        run = len(tokens), 0 if first_position else NO_SLOT, 0
        history = self._tokens[:first_position]
        self._tokens = [*history, *tokens]
        span = Span(tokens, first_position, pages, [run], history)
        return step_of([span], range(len(tokens))[logit_rows])


class PageTable:
    """Deals pages to sequences that share none, and to each the lowest slot that is free."""

    def __init__(self, page_count: int) -> None:
        self._free = list(reversed(range(page_count)))
        self._tokens: dict[Hashable, list[int]] = {}
        self._pages: dict[Hashable, list[int]] = {}
        self._slots: dict[Hashable, int] = {}

    def extend(self, additions: Mapping[Hashable, Sequence[int]], logit_rows: Sequence[int]) -> Step:
        """Make room for tokens at the end of each sequence, and give the step that computes them."""
        rows = sum(map(len, additions.values()))
        if not rows or not all(additions.values()):
            raise ArgumentError(f"A step has {rows} rows. Give some for each sequence.")
        if len(logit_rows) > rows or not all(0 <= row < rows for row in logit_rows):
            raise ArgumentError(f"Logits are asked of rows that a step of {rows} lacks. Name its own rows.")
        lacking = {
            name: pages_for(len(self._tokens.get(name, ())) + len(tokens)) - len(self._pages.get(name, ()))
            for name, tokens in additions.items()
        }
        if sum(lacking.values()) > len(self._free):
            raise cache_full()
        spans, taken = [], set(self._slots.values())
        free_slots = (slot for slot in count() if slot not in taken)
        for name, tokens in additions.items():
            history, owned = self._tokens.get(name, []), self._pages.setdefault(name, [])
            owned += [self._free.pop() for _ in range(lacking[name])]
            first, self._tokens[name] = len(history), [*history, *tokens]
            slot = self._slots[name] = self._slots[name] if first else next(free_slots)
            run = len(tokens), slot if first else NO_SLOT, slot
            spans.append(Span(tokens, first, np.array(owned, np.int64), [run], history))
        return step_of(spans, logit_rows)

    def truncate(self, sequence: Hashable, length: int) -> None:
        """Forget a sequence from position `length` on. Recurrent state can only be forgotten whole."""
        length = len(kept := self._tokens.pop(sequence, [])[:length])
        owned = self._pages.pop(sequence, [])
        self._free += reversed(owned[pages_for(length) :])
        if length:
            self._tokens[sequence], self._pages[sequence] = kept, owned[: pages_for(length)]
        else:
            self._slots.pop(sequence, None)


def first_step(tokens: Sequence[int]) -> Step:
    """Of a new sequence for each token. Each takes a page and a slot."""
    return PageTable(len(tokens)).extend({row: [one] for row, one in enumerate(tokens)}, range(len(tokens)))


def cache_full() -> ContextFullError:
    return ContextFullError("The KV cache is full. End a sequence, or load with a larger context.")


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)
