"""A step in GPU memory, sent in one copy to the addresses that recorded launches read."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from quantkit.kernels.cuda.attention import SHORT_CONTEXT, Places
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

    @property
    def is_decoding(self) -> bool:
        return self.rows <= FEW_TOKENS


class StepParts(NamedTuple):
    tokens: Buffer
    logit_rows: Buffer
    places: Places


def reach_of(length: int) -> int:
    reach = SHORT_CONTEXT
    while reach < length:
        reach *= 4
    return reach


def _sizes(rows: int, block_count: int, page_count: int) -> list[int]:
    """Tokens, positions, cells, rows of logits, blocks; last the pages, of which few are sent."""
    return [4 * count for count in (rows, rows, rows, rows, 3 * block_count, rows * page_count)]


def step_bytes(capacity: Capacity) -> int:
    return sum(_sizes(capacity.rows, capacity.rows, capacity.page_count))


class StepBuffer:
    def __init__(self, gpu: Gpu, capacity: Capacity) -> None:
        self._gpu, self._page_count = gpu, capacity.page_count
        self._buffer, self._arrivals = gpu.allocate(step_bytes(capacity)), gpu.allocate(4 * gpu.processors)
        gpu.zero(self._buffer)
        gpu.zero(self._arrivals)
        self._one_row = np.array([0, 0, 0, 0, 0, 1, 0, *[0] * capacity.page_count], np.int32)

    def parts(self, shape: StepShape) -> StepParts:
        sizes = _sizes(shape.rows, shape.block_count, self._page_count)
        tokens, positions, cells, logit_rows, blocks, pages = (
            self._buffer.part(start, size)
            for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
        )
        blocking = (blocks, shape.block_count, shape.block_rows)
        places = Places(positions, cells, *blocking, pages, self._page_count, shape.reach, self._arrivals)
        return StepParts(tokens, logit_rows, places)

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
        parts = (step.tokens, step.positions, step.cells, logit_rows, blocks.ravel(), pages.ravel())
        self._gpu.upload(np.concatenate(parts, dtype=np.int32), self._buffer)
        reach = reach_of(int(step.positions.max()) + 1)
        return StepShape(rows, len(step.logit_rows), len(blocks), block_rows, reach)

    def _send_one(self, step: Step) -> StepShape:
        """The same words in a tenth of the time, all of which the GPU spends idle."""
        position, pages = step.positions.item(), step.pages[step.sequences.item()]
        words = self._one_row[: 7 + len(pages)]
        words[0], words[1] = step.tokens.item(), position
        words[2] = pages.item(position // PAGE) * PAGE + position % PAGE
        words[7:] = pages
        self._gpu.upload(words, self._buffer)
        return StepShape(1, len(step.logit_rows), 1, 1, reach_of(position + 1))
