"""A step in the fixed arrays that a recorded CPU program reads."""

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.attention import BLOCK_ROWS, SHARES, SPAN
from quantkit.kernels.cpu.matmul import token_blocks
from quantkit.runtime.device import Floats
from quantkit.runtime.rope import Rope
from quantkit.runtime.step import MAX_ROWS, Step


def _integers(*shape: int) -> NDArray[np.int64]:
    return np.zeros(shape, np.int64)


class RowCount:
    """How many rows some stages have, and how many blocks of tokens that makes for a matmul."""

    def __init__(self) -> None:
        self.rows, self.blocks = _integers(1), _integers(1)

    def set(self, rows: int) -> None:
        self.rows[0], self.blocks[0] = rows, token_blocks(rows)


class StepArrays:
    def __init__(self, page_count: int) -> None:
        self.all_rows, self.kept_rows = RowCount(), RowCount()
        self.tokens, self.positions, self.cells, self.logit_rows = _integers(4, MAX_ROWS)
        self.pages = _integers(MAX_ROWS, page_count)
        self.blocks, self.attention_jobs = _integers(MAX_ROWS, 3), _integers(2)
        self._turns: dict[tuple[Rope, int], Floats] = {}

    def turns(self, rope: Rope, head_size: int) -> Floats:
        return self._turns.setdefault((rope, head_size), np.zeros((MAX_ROWS, 2 * head_size), np.float32))

    def fill(self, step: Step) -> None:
        rows, kept = len(step.tokens), len(step.logit_rows)
        self.all_rows.set(rows)
        self.kept_rows.set(kept)
        self.tokens[:rows], self.positions[:rows], self.cells[:rows] = step.tokens, step.positions, step.cells
        self.logit_rows[:kept] = step.logit_rows
        self.pages[: len(step.pages), : step.pages.shape[1]] = step.pages
        blocks, shares = step.blocks(BLOCK_ROWS), min(step.positions.max() // SPAN + 1, SHARES)
        self.blocks[: len(blocks)] = blocks
        self.attention_jobs[:] = len(blocks) * shares, shares
        for (rope, size), table in self._turns.items():
            table[:rows] = rope.table(step.positions, size)
