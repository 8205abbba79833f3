"""A step in GPU memory, sent in one copy to the addresses that recorded launches read."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from quantkit.kernels.cuda.attention import Places
from quantkit.kernels.cuda.gpu import Gpu
from quantkit.kernels.cuda.launch import Buffer
from quantkit.kernels.cuda.matrix import FEW_TOKENS
from quantkit.runtime.rope import Rope
from quantkit.runtime.step import MAX_ROWS, Step

BLOCK_ROWS = 8


@dataclass(frozen=True)
class StepShape:
    """All that the launches of a step depend on. The rest is data."""

    rows: int
    kept: int
    block_count: int

    @property
    def is_decoding(self) -> bool:
        return self.rows <= FEW_TOKENS


def _block_rows(rows: int) -> int:
    """When decoding each row is its own block, so that one graph serves any mix of sequences."""
    return 1 if rows <= FEW_TOKENS else BLOCK_ROWS


@dataclass(frozen=True)
class StepParts:
    tokens: Buffer
    logit_rows: Buffer
    places: Places
    turns: dict[tuple[Rope, int], Buffer]


class StepBuffer:
    def __init__(self, gpu: Gpu, page_count: int, ropes: list[tuple[Rope, int]]) -> None:
        """`ropes` has the head size for each rotation in use."""
        self._gpu, self._page_count, self._ropes = gpu, page_count, ropes
        self._buffer = gpu.allocate(sum(self._sizes(StepShape(MAX_ROWS, MAX_ROWS, MAX_ROWS))))

    def _sizes(self, shape: StepShape) -> list[int]:
        """Pages come last, since only the sequences in the step are sent."""
        turns = [2 * size * shape.rows for _, size in self._ropes]
        words = [*[shape.rows] * 3, shape.kept, 3 * shape.block_count, *turns, shape.rows * self._page_count]
        return [4 * count for count in words]

    def parts(self, shape: StepShape) -> StepParts:
        sizes = self._sizes(shape)
        tokens, positions, cells, logit_rows, blocks, *turns, pages = (
            self._buffer.part(start, size)
            for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
        )
        places = Places(
            positions, cells, blocks, shape.block_count, _block_rows(shape.rows), pages, self._page_count
        )
        return StepParts(tokens, logit_rows, places, dict(zip(self._ropes, turns, strict=True)))

    def send(self, step: Step) -> StepShape:
        blocks = step.blocks(_block_rows(len(step.tokens)))
        turns = [rope.table(step.positions, size).view(np.int32) for rope, size in self._ropes]
        pages = np.zeros((len(step.pages), self._page_count), np.int32)
        pages[:, : step.pages.shape[1]] = step.pages
        parts: list[ArrayLike] = [
            step.tokens,
            step.positions,
            step.cells,
            step.logit_rows,
            blocks,
            *turns,
            pages,
        ]
        self._gpu.upload(np.concatenate([np.ravel(part) for part in parts], dtype=np.int32), self._buffer)
        return StepShape(len(step.tokens), len(step.logit_rows), len(blocks))
