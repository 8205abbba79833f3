"""The run-time input of a step, and the table that says where each sequence's keys and values live."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError, ContextFullError

PAGE = 64
"""Positions in a page of the KV cache."""
CPU_ROWS = 256
"""Enough to make a prompt bound by arithmetic, and few enough to keep its activations in cache."""
GPU_ROWS = 1024
"""The most rows in a step of a plan that has only GPUs."""
NO_SLOT = -1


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
    state_runs: NDArray[np.int64] = field(default_factory=lambda: np.empty((0, 4), np.int64))
    """[runs, 4] for a model with recurrent state: (first row, rows, source slot, target slot).

    The runs cover all rows in order, and each is consecutive positions of one sequence. It starts from the
    state in its source, or from zeros with NO_SLOT, and leaves its last state in its target. The two may be
    the same; otherwise the source stays as it was, which makes it a snapshot. A sequence's further runs
    follow at once, each with the last one's target as its source. Sequences may share a source that no run
    writes.
    """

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


class OneSequence:
    """Makes the steps of a sequence that has all the pages, in a time that its length does not change."""

    def __init__(self, page_count: int) -> None:
        self._pages = np.arange(page_count, dtype=np.int64)[None]
        self._rows, self._zeros = np.arange(GPU_ROWS, dtype=np.int64), np.zeros(GPU_ROWS, np.int64)

    def step(self, tokens: Sequence[int], first_position: int, logit_rows: slice) -> Step:
        rows, pages = self._rows[: len(tokens)], self._pages[:, : pages_for(first_position + len(tokens))]
        ids = np.array(tokens, np.int64)
        runs = np.array([[0, len(tokens), 0 if first_position else NO_SLOT, 0]], np.int64)
        return Step(ids, rows + first_position, self._zeros[: len(tokens)], pages, rows[logit_rows], runs)


class PageTable:
    """Deals the cache's pages to sequences. Every device's cache has the same pages."""

    def __init__(self, page_count: int) -> None:
        self._free = list(reversed(range(page_count)))
        self._lengths: dict[Hashable, int] = {}
        self._pages: dict[Hashable, list[int]] = {}

    def _take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def extend(self, additions: Mapping[Hashable, Sequence[int]], logit_rows: Sequence[int]) -> Step:
        """Make room for tokens at the end of each sequence, and give the step that computes them."""
        rows = [
            (token, self._lengths.get(name, 0) + offset, number)
            for number, (name, tokens) in enumerate(additions.items())
            for offset, token in enumerate(tokens)
        ]
        if not rows or not all(additions.values()):
            raise ArgumentError(f"A step has {len(rows)} rows. Give some for each sequence.")
        if len(logit_rows) > len(rows) or not all(0 <= row < len(rows) for row in logit_rows):
            raise ArgumentError(
                f"Logits are asked of rows that a step of {len(rows)} lacks. Name its own rows."
            )
        lengths = {name: self._lengths.get(name, 0) + len(tokens) for name, tokens in additions.items()}
        lacking = {
            name: pages_for(length) - len(self._pages.get(name, ())) for name, length in lengths.items()
        }
        if sum(lacking.values()) > len(self._free):
            raise ContextFullError("The KV cache is full. End a sequence, or load with a larger context.")
        self._lengths |= lengths
        pages = np.zeros((len(lengths), pages_for(max(lengths.values()))), np.int64)
        for row, (name, count) in zip(pages, lacking.items(), strict=True):
            owned = self._pages.setdefault(name, [])
            owned += self._take(count)
            row[: len(owned)] = owned
        tokens, positions, sequences = np.array(rows, np.int64).T
        return Step(tokens, positions, sequences, pages, np.array(logit_rows, np.int64))

    def truncate(self, sequence: Hashable, length: int) -> None:
        """Forget a sequence from position `length` on."""
        length = min(length, self._lengths.pop(sequence, 0))
        owned = self._pages.pop(sequence, [])
        self._free += reversed(owned[pages_for(length) :])
        if length:
            self._lengths[sequence], self._pages[sequence] = length, owned[: pages_for(length)]


def first_step(tokens: Sequence[int]) -> Step:
    """Of a new sequence for each token."""
    return PageTable(len(tokens)).extend({row: [one] for row, one in enumerate(tokens)}, range(len(tokens)))


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)
