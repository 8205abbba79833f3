"""A step in GPU memory, sent in one copy to the addresses that recorded launches read."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from quantkit.kernels.cuda.attention import SHORT_CONTEXT, Places
from quantkit.kernels.cuda.recurrent import Runs, run_tables, table_bytes
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.launch import Buffer
from quantkit.kernels.gpu.matrix import FEW_TOKENS
from quantkit.runtime.cache.step import PAGE, Step
from quantkit.runtime.devices.device import Capacity

BLOCK_ROWS = 64


class StepShape(NamedTuple):
    """All that the launches of a step depend on. The rest is data."""

    rows: int
    kept: int
    block_count: int
    block_rows: int
    """1 if each row is of another sequence."""
    reach: int
    """The longest sequence, rounded far up, since each reach has its own graph."""
    chain_count: int = 1
    """The sequences, where there is recurrent state."""

    @property
    def is_decoding(self) -> bool:
        return self.rows <= FEW_TOKENS


class StepParts(NamedTuple):
    tokens: Buffer
    logit_rows: Buffer
    places: Places
    runs: Runs


def reach_of(length: int) -> int:
    reach = SHORT_CONTEXT
    while reach < length:
        reach *= 4
    return reach


def _sizes(rows: int, block_count: int, chain_count: int, page_count: int) -> list[int]:
    """Tokens, positions, cells, rows of logits, blocks, runs; last the pages, of which few are sent."""
    return [*[4 * rows] * 4, 12 * block_count, table_bytes(rows, chain_count), 4 * rows * page_count]


def step_bytes(capacity: Capacity) -> int:
    return sum(_sizes(capacity.rows, capacity.rows, capacity.rows, capacity.page_count))


class StepBuffer:
    def __init__(self, gpu: Gpu, capacity: Capacity, views: object = (), *, has_state: bool = False) -> None:
        self._gpu, self._page_count, self._has_state = gpu, capacity.page_count, has_state
        self._buffer, self._arrivals = gpu.allocate(step_bytes(capacity)), gpu.allocate(4 * gpu.processors)
        gpu.zero(self._buffer)
        gpu.zero(self._arrivals)
        block, place, chain = (0, 1, 0), (0, 0, 0), (0, 1, 0)
        self._one_row = np.array([0, 0, 0, 0, *block, *place, *chain, *[0] * capacity.page_count], np.int32)

    def parts(self, shape: StepShape) -> StepParts:
        sizes = _sizes(shape.rows, shape.block_count, shape.chain_count, self._page_count)
        tokens, positions, cells, logit_rows, blocks, runs, pages = (
            self._buffer.part(start, size)
            for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
        )
        blocking = (blocks, shape.block_count, shape.block_rows)
        places = Places(positions, cells, *blocking, pages, self._page_count, shape.reach, self._arrivals)
        return StepParts(tokens, logit_rows, places, Runs(runs, shape.rows, shape.chain_count))

    def send(self, step: Step) -> StepShape:
        rows = len(step.tokens)
        if rows == 1:
            return self._send_one(step)
        if len(np.unique(step.sequences)) == rows:
            numbers, block_rows, owned = np.arange(rows), 1, step.pages[step.sequences]
            blocks = np.stack([numbers, np.ones_like(numbers), numbers], axis=1)
        else:
            blocks, block_rows, owned = step.blocks(BLOCK_ROWS), min(rows, BLOCK_ROWS), step.pages
        pages = np.zeros((len(owned), self._page_count), np.int32)
        pages[:, : owned.shape[1]] = owned
        logit_rows = np.zeros(rows, np.int32)
        logit_rows[: len(step.logit_rows)] = step.logit_rows
        runs, chain_count = np.zeros(table_bytes(rows, 1) // 4, np.int32), 1
        if self._has_state:
            runs, chain_count = run_tables(step.state_runs)
            assert runs.nbytes == table_bytes(rows, chain_count), "the runs must cover the rows"
        parts = (step.tokens, step.positions, step.cells, logit_rows, blocks.ravel(), runs, pages.ravel())
        self._gpu.upload(np.concatenate(parts, dtype=np.int32), self._buffer)
        reach = reach_of(int(step.positions.max()) + 1)
        return StepShape(rows, len(step.logit_rows), len(blocks), block_rows, reach, chain_count)

    def _send_one(self, step: Step) -> StepShape:
        """The same words in a tenth of the time, all of which the GPU spends idle."""
        position, pages = step.positions.item(), step.pages[step.sequences.item()]
        words = self._one_row[: 13 + len(pages)]
        words[0], words[1] = step.tokens.item(), position
        words[2] = pages.item(position // PAGE) * PAGE + position % PAGE
        if self._has_state:
            words[9], words[12] = step.state_runs.item(3), step.state_runs.item(2)
        words[13:] = pages
        self._gpu.upload(words, self._buffer)
        return StepShape(1, len(step.logit_rows), 1, 1, reach_of(position + 1))
