"""A step in the fixed arrays that a recorded CPU program reads."""

from typing import NamedTuple

import numpy as np

from quantkit.graph.rope import Rope
from quantkit.kernels.cpu.shapes import BLOCK_ROWS, KV_SPLITS, SPAN, Batches, workers_for
from quantkit.runtime.cache.step import Step
from quantkit.runtime.devices.cpu.workspace import Integers
from quantkit.runtime.devices.device import Capacity, Floats
from quantkit.runtime.devices.views import View, cells_of, kept_part, page_table


def _integers(*shape: int) -> Integers:
    return np.zeros(shape, np.int64)


class RowCount:
    """How many rows some stages have, and what follows from that."""

    def __init__(self, most: int) -> None:
        self.rows = _integers(1)
        self.not_one = _integers(1)
        """1, or 0 if there is exactly one row."""
        self._most = most
        self._batches: dict[int, Batches] = {}
        self._settled: int | None = None

    def batches(self, matrices: int = 1) -> Batches:
        """In which each matrix of a stack multiplies every row."""
        if matrices not in self._batches:
            self._batches[matrices] = Batches.empty(self._most, matrices)
        return self._batches[matrices]

    def set(self, rows: int) -> None:
        if rows == self._settled:
            return
        self._settled = None  # an interrupt may come before all is written
        self.rows[0], self.not_one[0] = rows, rows != 1
        for matrices, batches in self._batches.items():
            batches.cover(rows, matrices)
        self._settled = rows


class StateRuns:
    """`Step.state_runs`, cut into the chains that `kernels/cpu/recurrent.py` describes."""

    def __init__(self, most: int) -> None:
        self.table, self.chains, self.chain_count = _integers(most, 4), _integers(most + 1), _integers(1)

    def set(self, runs: Integers) -> None:
        listed = runs.tolist()
        starts = [index for index, run in enumerate(listed) if not index or run[2] != listed[index - 1][3]]
        self.table[: len(runs)], self.chains[: len(starts) + 1] = runs, [*starts, len(runs)]
        self.chain_count[0] = len(starts)


class Blocks:
    """The rows that attend, as `kernels/cpu/attention.py` takes them."""

    def __init__(self, most: int) -> None:
        self.table, self.counts, self._most = _integers(most, 3), _integers(4), most
        self._rope_tables: dict[tuple[Rope, int], Floats] = {}

    def rope_table(self, rope: Rope, head_size: int) -> Floats:
        if (rope, head_size) not in self._rope_tables:
            self._rope_tables[rope, head_size] = np.zeros((self._most, 2 * head_size), np.float32)
        return self._rope_tables[rope, head_size]

    def set(self, step: Step, splits: int) -> None:
        if not (rows := len(step.tokens)):
            self.counts[0] = 0
            return
        blocks, workers = step.blocks(BLOCK_ROWS), workers_for(rows, splits, self._most)
        self.table[: len(blocks)] = blocks
        self.counts[:] = len(blocks) * workers, workers, splits, rows
        for (rope, size), table in self._rope_tables.items():
            table[:rows] = rope.table(step.rope_positions, size)


class Paging(NamedTuple):
    cells: Integers
    pages: Integers


class StepArrays:
    """The tables that nodes have asked for are filled in each step."""

    def __init__(self, capacity: Capacity) -> None:
        self.all_rows, self.kept_rows = RowCount(capacity.rows), RowCount(capacity.rows)
        self.tokens, self.logit_rows = _integers(2, capacity.rows)
        self._most, self._page_count = capacity.rows, capacity.page_count
        self._state_runs: StateRuns | None = None
        self._places: Integers | None = None
        self._blocks: dict[bool, Blocks] = {}
        self._pagings: dict[bool, Paging] = {}
        self._bounds: dict[View, tuple[Integers, Integers]] = {}

    def blocks(self, kept: bool) -> Blocks:
        return self._blocks.setdefault(kept, Blocks(self._most))

    def paging(self, windowed: bool) -> Paging:
        pages = _integers(min(self._most, self._page_count), self._page_count)  # each sequence writes a page
        return self._pagings.setdefault(windowed, Paging(_integers(self._most), pages))

    def bounds(self, view: View) -> tuple[Integers, Integers]:
        return self._bounds.setdefault(view, (_integers(self._most), _integers(self._most)))

    def places(self) -> tuple[Integers, Integers]:
        """Each row's position, and its sequence."""
        if self._places is None:
            self._places = _integers(2, self._most)
        return self._places[0], self._places[1]

    def state_runs(self) -> StateRuns:
        self._state_runs = self._state_runs or StateRuns(self._most)
        return self._state_runs

    def fill(self, step: Step) -> None:
        rows, kept = len(step.tokens), len(step.logit_rows)
        self.all_rows.set(rows)
        self.kept_rows.set(kept)
        self.tokens[:rows], self.logit_rows[:kept] = step.tokens, step.logit_rows
        if self._state_runs:
            assert len(step.state_runs), "a step of a recurrent model must name its states"
            self._state_runs.set(step.state_runs)
        if self._places is not None:
            self._places[:, :rows] = step.positions, step.sequences
        if self._blocks or self._pagings:
            self._fill_for_attention(step, rows)

    def _fill_for_attention(self, step: Step, rows: int) -> None:
        last = step.positions.item() if rows == 1 else int(step.positions.max())
        for kept, blocks in self._blocks.items():
            blocks.set(kept_part(step) if kept else step, min(last // SPAN + 1, KV_SPLITS))
        for windowed, (cells, pages) in self._pagings.items():
            table = page_table(step, windowed)
            cells[:rows], pages[: len(table), : table.shape[1]] = cells_of(step, windowed), table
        for view, (firsts, stops) in self._bounds.items():
            if rows == 1:
                firsts[0], stops[0] = view.bounds_of_one(step, last)
            else:
                count = len(step.logit_rows) if view.kept else rows
                firsts[:count], stops[:count] = view.bounds(step)
