"""A step in the fixed arrays that a recorded CPU program reads."""

import numpy as np

from quantkit.graph.rope import Rope
from quantkit.kernels.cpu.shapes import BLOCK_ROWS, KV_SPLITS, SPAN, Batches, partial_rows
from quantkit.runtime.cache.step import Step
from quantkit.runtime.devices.cpu.workspace import Integers
from quantkit.runtime.devices.device import Capacity, Floats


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


class StepArrays:
    def __init__(self, capacity: Capacity) -> None:
        self.all_rows, self.kept_rows = RowCount(capacity.rows), RowCount(capacity.rows)
        self.tokens, self.positions, self.cells, self.logit_rows = _integers(4, capacity.rows)
        self.pages = _integers(capacity.rows, capacity.page_count)
        self.blocks, self.attention_counts = _integers(capacity.rows, 3), _integers(4)
        self._most = capacity.rows
        self._state_runs: StateRuns | None = None
        self._rope_tables: dict[tuple[Rope, int], Floats] = {}

    def rope_table(self, rope: Rope, head_size: int) -> Floats:
        if (rope, head_size) not in self._rope_tables:
            self._rope_tables[rope, head_size] = np.zeros((self._most, 2 * head_size), np.float32)
        return self._rope_tables[rope, head_size]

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
        if not self._rope_tables:  # no attention runs here
            return
        self.positions[:rows], self.cells[:rows] = step.positions, step.cells
        self.pages[: len(step.pages), : step.pages.shape[1]] = step.pages
        blocks, splits = step.blocks(BLOCK_ROWS), min(int(step.positions.max()) // SPAN + 1, KV_SPLITS)
        workers = splits if rows * splits <= partial_rows(self._most) else 1
        self.blocks[: len(blocks)] = blocks
        self.attention_counts[:] = len(blocks) * workers, workers, splits, rows
        for (rope, size), table in self._rope_tables.items():
            table[:rows] = rope.table(step.positions, size)
