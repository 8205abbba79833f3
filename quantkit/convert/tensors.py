"""Reads each matched tensor as pieces, with its rows and columns in GGUF's order."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from quantkit.convert.matching import Match, Run
from quantkit.models.mapping.slots import Slot
from quantkit.quantizer.source import Piece, Stored, as_stored, row_ranges


def matched_pieces(match: Match) -> Iterator[Piece]:
    slot, done = match.slot, 0
    for run in match.runs:
        origin = f"{run.weight.path}, tensor {run.weight.name!r}"
        is_whole = run.transposed or run.columns or len(run.weight.shape) == 1
        parts = [run.rows] if is_whole else row_ranges(run.rows, slot.shape[-1], slot.rotary_head_size or 1)
        for rows in parts:
            row_size = len(range(run.weight.row_size)[run.columns or slice(None)])
            count = len(rows) * row_size // slot.shape[-1]
            yield Piece(range(done, done + count), partial(_read, slot, run, rows, count), origin)
            done += count


def computed_pieces(values: NDArray[np.float32], origin: str) -> Iterator[Piece]:
    yield Piece(range(1), partial(as_stored, values.reshape(1, -1)), origin)


def _read(slot: Slot, run: Run, rows: range, count: int) -> Stored:
    if run.transposed or run.columns or slot.adjust:
        values = run.weight.read(rows.start, rows[-1] + 1)[:: rows.step][..., run.columns or slice(None)]
        values = values.T if run.transposed else values
        data, stored = as_stored(slot.adjust(values) if slot.adjust else values)
    else:
        data, stored = run.weight.read_stored(rows.start, rows[-1] + 1)
        data = data.reshape(rows[-1] + 1 - rows.start, -1)[:: rows.step]
    if slot.columns:
        columns = data.reshape(count, slot.shape[-1], -1)
        data = np.concatenate([columns[:, part.start : part.stop] for part in slot.columns], axis=1)
    if head_size := slot.rotary_head_size:
        data = data.reshape(len(rows) // head_size, 2, head_size // 2, -1).swapaxes(1, 2)
    return np.ascontiguousarray(data).reshape(count, -1), stored
