"""A step in GPU memory, sent in one copy to the addresses that recorded launches read."""

from collections.abc import Hashable, Iterable
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cuda.attention import BLOCK_ROWS, Places
from quantkit.kernels.cuda.recurrent import Runs, run_tables, table_bytes
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.launch import Buffer
from quantkit.kernels.gpu.matrix import FEW_TOKENS
from quantkit.runtime.cache.step import PAGE, Step
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.gpu.shapes import StepShape, reach_of
from quantkit.runtime.devices.views import View, cells_of, kept_part, page_table


class StepParts(NamedTuple):
    tokens: Buffer
    logit_rows: Buffer
    places: dict[View, Places]
    runs: Runs
    sources: Buffer | None
    """If there may be padding: each row's number, or for padding that of the last real row."""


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

    def __init__(self, views: Iterable[View], has_state: bool) -> None:
        self._has_state = has_state
        self.views = list(dict.fromkeys(views))
        self.row_sets = sorted({view.kept for view in self.views})
        self.pagings = sorted({view.windowed for view in self.views})

    def starts(self, rows: int, chain_count: int) -> dict[Hashable, int]:
        sizes: dict[Hashable, int] = {"tokens": rows, "logit_rows": rows, "sources": rows}
        sizes["runs"] = table_bytes(rows, chain_count) // 4 * self._has_state
        for kept in self.row_sets:
            sizes["blocks", kept], sizes["coordinates", kept] = 3 * rows, 4 * rows
        sizes.update(dict.fromkeys(self.views, 2 * rows))
        sizes.update({("cells", windowed): rows for windowed in self.pagings})
        return dict(zip([*sizes, "pages"], accumulate(sizes.values(), initial=0), strict=True))


def step_bytes(capacity: Capacity, views: Iterable[View]) -> int:
    words = _Words(views, has_state=True)
    sequences = min(capacity.rows, capacity.page_count)  # each writes a page
    pages = sequences * len(words.pagings) * capacity.page_count
    return 4 * (words.starts(capacity.rows, capacity.rows)["pages"] + pages)


def _blocks(step: Step) -> tuple[NDArray[np.int64], int]:
    """With `StepShape.block_rows`."""
    rows = len(step.tokens)
    if len(set(step.sequences.tolist())) == rows:
        return np.stack([np.arange(rows), np.ones(rows, np.int64), step.sequences], axis=1), 1
    return step.blocks(BLOCK_ROWS), min(rows, BLOCK_ROWS)


def _repeating(values: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Filled up with the last."""
    return values.take(np.arange(count), mode="clip") if count > len(values) else values


class StepBuffer:
    """It starts with the tokens. If it `pads`, steps that suit a graph take few shapes."""

    def __init__(
        self,
        gpu: Gpu,
        capacity: Capacity,
        views: Iterable[View],
        *,
        has_state: bool = False,
        pads: bool = False,
    ) -> None:
        self._gpu, self._page_count, self._has_state = gpu, capacity.page_count, has_state
        self._most_rows, self._pads = capacity.rows, pads
        self._words = words = _Words(views, has_state)
        self.buffer = gpu.allocate(step_bytes(capacity, words.views))
        self._arrivals = gpu.allocate(4 * gpu.processors)
        gpu.zero(self.buffer)
        gpu.zero(self._arrivals)
        at = words.starts(1, 1)
        self._one_row = np.zeros(at["pages"] + len(words.pagings) * capacity.page_count, np.int32)
        row_counts = [at["runs"] + 4] * has_state + [at["blocks", kept] + 1 for kept in words.row_sets]
        self._one_row[row_counts] = 1
        self._one_view, self._one_runs, self._one_pages = self._one_row.data, at["runs"], at["pages"]
        self._one_coordinates = [at["coordinates", kept] for kept in words.row_sets]
        self._one_bounds = [(view.bounds_of_one, at[view]) for view in words.views]
        self._one_cells = [(windowed, at["cells", windowed]) for windowed in words.pagings]

    def parts(self, shape: StepShape) -> StepParts:
        starts, pagings = self._words.starts(shape.rows, shape.chain_count), self._words.pagings
        width = _width(shape.reach, self._page_count)

        def part(name: Hashable, offset: int = 0) -> Buffer:
            return self.buffer.part(4 * (starts[name] + offset))

        def places(view: View) -> Places:
            rows = part(("coordinates", view.kept)), part(view), part(("cells", view.windowed))
            counts = shape.kept_blocks if view.kept else (shape.block_count, shape.block_rows)
            pages = part("pages", pagings.index(view.windowed) * width), len(pagings) * width
            return Places(*rows, part(("blocks", view.kept)), *counts, *pages, shape.reach, self._arrivals)

        is_padded = self._pads and shape.suits_graph
        spare_chains = shape.chain_count - 1 if is_padded and shape.block_rows > 1 else 0
        runs = Runs(part("runs"), shape.rows, shape.chain_count, spare_chains)
        sources = part("sources") if is_padded and shape.rows > FEW_TOKENS else None
        all_places = {view: places(view) for view in self._words.views}
        return StepParts(part("tokens"), part("logit_rows"), all_places, runs, sources)

    def send(self, step: Step) -> StepShape:
        if len(step.tokens) == 1:
            return self._send_one(step)
        parts = {is_kept: kept_part(step) if is_kept else step for is_kept in {False, *self._words.row_sets}}
        blocks = {is_kept: _blocks(own) for is_kept, own in parts.items()}
        shape, rows = self._shape(step, blocks), len(step.tokens)
        tables: dict[Hashable, NDArray[np.integer]] = {
            "tokens": _repeating(step.tokens, shape.rows),
            "logit_rows": _repeating(step.logit_rows, shape.kept),
            "sources": _repeating(np.arange(rows), shape.rows),
        }
        if self._has_state:
            tables["runs"], chain_count = run_tables(step.state_runs, shape.rows, shape.chain_count)
            assert tables["runs"].nbytes == table_bytes(shape.rows, chain_count), (
                "the runs must cover the rows"
            )
            shape = shape._replace(chain_count=chain_count)
        for is_kept in self._words.row_sets:
            own, (found, _) = parts[is_kept], blocks[is_kept]
            count = shape.kept_blocks[0] if is_kept else shape.block_count
            tables["blocks", is_kept] = padded = np.zeros((min(count, shape.rows), 3), np.int32)
            padded[: len(found)], padded[len(found) :, 0] = found, shape.rows
            tables["coordinates", is_kept] = (
                own.positions.repeat(4) if own.coordinates is None else own.coordinates
            )
        tables.update({view: np.array(view.bounds(step)).T for view in self._words.views})
        width = _width(shape.reach, self._page_count)
        pages = tables["pages"] = np.zeros((len(step.pages), len(self._words.pagings), width), np.int32)
        for index, windowed in enumerate(self._words.pagings):
            table = page_table(step, windowed)[:, :width]
            tables["cells", windowed] = cells = np.full(shape.rows, -1, np.int32)
            pages[:, index, : table.shape[1]], cells[:rows] = table, cells_of(step, windowed)
        starts = self._words.starts(shape.rows, shape.chain_count)
        words = np.zeros(starts["pages"] + pages.size, np.int32)
        for name, values in tables.items():
            words[starts[name] : starts[name] + values.size] = values.ravel()
        self._upload(words, step)
        return shape

    def _shape(self, step: Step, blocks: dict[bool, tuple[NDArray[np.int64], int]]) -> StepShape:
        counts = {is_kept: (max(len(found), 1), rows) for is_kept, (found, rows) in blocks.items()}
        sizes = len(step.tokens), len(step.logit_rows), *counts[False]
        shape = StepShape(*sizes, reach_of(int(step.positions.max()) + 1), 1, counts.get(True, (1, 1)))
        if self._pads and shape.suits_graph:
            return shape.padded(self._most_rows, has_state=self._has_state, has_kept_blocks=True in counts)
        return shape

    def _upload(self, words: NDArray[np.int32], step: Step) -> None:
        """The tokens of a step that is fed are there already."""
        if step.handover and step.handover.earlier:
            self._gpu.upload(words[len(step.tokens) :], self.buffer.part(4 * len(step.tokens)))
        else:
            self._gpu.upload(words, self.buffer)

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
        self._upload(self._one_row[:stop], step)
        return shape
