"""A step in GPU memory, sent in one copy to the addresses that recorded launches read."""

from collections.abc import Hashable, Iterable
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cuda.attention import SHORT_CONTEXT, Places
from quantkit.kernels.cuda.recurrent import Runs, run_tables, table_bytes
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.launch import Buffer
from quantkit.kernels.gpu.matrix import FEW_TOKENS
from quantkit.runtime.cache.step import PAGE, Step
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.views import View, cells_of, kept_part, page_table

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
    kept_blocks: tuple[int, int] = (1, 1)
    """`block_count` and `block_rows` of the rows that need logits, where those attend by themselves."""

    @property
    def is_decoding(self) -> bool:
        return self.rows <= FEW_TOKENS


class StepParts(NamedTuple):
    tokens: Buffer
    logit_rows: Buffer
    places: dict[View, Places]
    runs: Runs


def reach_of(length: int) -> int:
    reach = SHORT_CONTEXT
    while reach < length:
        reach *= 4
    return reach


def _width(reach: int, page_count: int) -> int:
    """Of a sequence's table of pages."""
    return min(reach // PAGE, page_count)


@lru_cache
def _one_row_shape(kept: int, page: int, page_count: int) -> tuple[StepShape, int]:
    reach = reach_of((page + 1) * PAGE)
    return StepShape(1, kept, 1, 1, reach), _width(reach, page_count)


class _Words:
    """Where each table of a step lies, in int32. The pages come last, since few of them are sent.

    They are [sequence][full pages, window pages][as many as the reach has], less a kind that no view uses.
    """

    def __init__(self, views: Iterable[View]) -> None:
        self.views = list(dict.fromkeys(views))
        self.row_sets = sorted({view.kept for view in self.views})
        self.pagings = sorted({view.windowed for view in self.views})

    def starts(self, rows: int, chain_count: int) -> dict[Hashable, int]:
        sizes: dict[Hashable, int] = {"tokens": rows, "logit_rows": rows}
        sizes["runs"] = table_bytes(rows, chain_count) // 4
        for kept in self.row_sets:
            sizes["blocks", kept], sizes["coordinates", kept] = 3 * rows, 4 * rows
        sizes.update(dict.fromkeys(self.views, 2 * rows))
        sizes.update({("cells", windowed): rows for windowed in self.pagings})
        return dict(zip([*sizes, "pages"], accumulate(sizes.values(), initial=0), strict=True))


def step_bytes(capacity: Capacity, views: Iterable[View]) -> int:
    words, sequences = _Words(views), min(capacity.rows, capacity.page_count)  # each writes a page
    pages = sequences * len(words.pagings) * capacity.page_count
    return 4 * (words.starts(capacity.rows, capacity.rows)["pages"] + pages)


def _blocks(step: Step) -> tuple[NDArray[np.int64], int]:
    """With `StepShape.block_rows`."""
    rows = len(step.tokens)
    if len(np.unique(step.sequences)) == rows:
        return np.stack([np.arange(rows), np.ones(rows, np.int64), step.sequences], axis=1), 1
    return step.blocks(BLOCK_ROWS), min(rows, BLOCK_ROWS)


class StepBuffer:
    def __init__(
        self, gpu: Gpu, capacity: Capacity, views: Iterable[View], *, has_state: bool = False
    ) -> None:
        self._gpu, self._page_count, self._has_state = gpu, capacity.page_count, has_state
        self._words = words = _Words(views)
        self._buffer = gpu.allocate(step_bytes(capacity, words.views))
        self._arrivals = gpu.allocate(4 * gpu.processors)
        gpu.zero(self._buffer)
        gpu.zero(self._arrivals)
        at = words.starts(1, 1)
        self._one_row = np.zeros(at["pages"] + len(words.pagings) * capacity.page_count, np.int32)
        self._one_row[[at["runs"] + 4, *(at["blocks", kept] + 1 for kept in words.row_sets)]] = (
            1  # row counts
        )
        self._one_view, self._one_runs, self._one_pages = self._one_row.data, at["runs"], at["pages"]
        self._one_coordinates = [at["coordinates", kept] for kept in words.row_sets]
        self._one_bounds = [(view.bounds_of_one, at[view]) for view in words.views]
        self._one_cells = [(windowed, at["cells", windowed]) for windowed in words.pagings]

    def parts(self, shape: StepShape) -> StepParts:
        starts, pagings = self._words.starts(shape.rows, shape.chain_count), self._words.pagings
        width = _width(shape.reach, self._page_count)

        def part(name: Hashable, offset: int = 0) -> Buffer:
            return self._buffer.part(4 * (starts[name] + offset))

        def places(view: View) -> Places:
            rows = part(("coordinates", view.kept)), part(view), part(("cells", view.windowed))
            counts = shape.kept_blocks if view.kept else (shape.block_count, shape.block_rows)
            pages = part("pages", pagings.index(view.windowed) * width), len(pagings) * width
            return Places(*rows, part(("blocks", view.kept)), *counts, *pages, shape.reach, self._arrivals)

        runs = Runs(part("runs"), shape.rows, shape.chain_count)
        return StepParts(part("tokens"), part("logit_rows"), {v: places(v) for v in self._words.views}, runs)

    def send(self, step: Step) -> StepShape:
        rows, kept = len(step.tokens), len(step.logit_rows)
        if rows == 1:
            return self._send_one(step)
        blocks, block_rows = _blocks(step)
        shape = StepShape(rows, kept, len(blocks), block_rows, reach_of(int(step.positions.max()) + 1))
        tables: dict[Hashable, NDArray[np.integer]] = {"tokens": step.tokens, "logit_rows": step.logit_rows}
        if self._has_state:
            tables["runs"], chain_count = run_tables(step.state_runs)
            assert tables["runs"].nbytes == table_bytes(rows, chain_count), "the runs must cover the rows"
            shape = shape._replace(chain_count=chain_count)
        for is_kept in self._words.row_sets:
            own = kept_part(step) if is_kept else step
            if is_kept:
                blocks, block_rows = _blocks(own)
                shape = shape._replace(kept_blocks=(max(len(blocks), 1), block_rows))
            tables["blocks", is_kept] = blocks
            tables["coordinates", is_kept] = (
                own.positions.repeat(4) if own.coordinates is None else own.coordinates
            )
        tables.update({view: np.array(view.bounds(step)).T for view in self._words.views})
        width = _width(shape.reach, self._page_count)
        pages = tables["pages"] = np.zeros((len(step.pages), len(self._words.pagings), width), np.int32)
        for index, windowed in enumerate(self._words.pagings):
            table = page_table(step, windowed)[:, :width]
            pages[:, index, : table.shape[1]], tables["cells", windowed] = table, cells_of(step, windowed)
        starts = self._words.starts(rows, shape.chain_count)
        words = np.zeros(starts["pages"] + pages.size, np.int32)
        for name, values in tables.items():
            words[starts[name] : starts[name] + values.size] = values.ravel()
        self._gpu.upload(words, self._buffer)
        return shape

    def _send_one(self, step: Step) -> StepShape:
        """The same words in a tenth of the time, all of which the GPU spends idle."""
        words, position = self._one_view, step.positions.item()
        page = position // PAGE
        shape, width = _one_row_shape(len(step.logit_rows), page, self._page_count)
        words[0] = step.tokens.item()
        if self._has_state:
            words[self._one_runs + 2] = step.state_runs.item(3)
            words[self._one_runs + 5] = step.state_runs.item(2)
        for at in self._one_coordinates:
            if step.coordinates is None:
                words[at] = words[at + 1] = words[at + 2] = words[at + 3] = position
            else:
                self._one_row[at : at + 4] = step.coordinates[0]
        for bounds_of_one, at in self._one_bounds:
            words[at], words[at + 1] = bounds_of_one(step, position)
        start = stop = self._one_pages
        for windowed, at in self._one_cells:
            stop = start + page + 1
            self._one_row[start:stop] = page_table(step, windowed)[step.sequences.item(), : stop - start]
            words[at] = words[stop - 1] * PAGE + position % PAGE
            start += width
        self._gpu.upload(self._one_row[:stop], self._buffer)
        return shape
