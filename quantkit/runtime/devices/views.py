"""What attention needs to know of a step. Layers that agree on it share their tables."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.graph import Attention, Sight
from quantkit.runtime.cache.step import PAGE, Step
from quantkit.runtime.devices.device import Capacity

_SPAN = Sight.SPAN  # an enum's members are slow to look up


class View(NamedTuple):
    sight: Sight = Sight.CAUSAL
    window: int | None = None
    windowed: bool = False
    """Its pages are the window pages."""
    kept: bool = False
    """It has only the rows that need logits."""

    @classmethod
    def of(cls, node: Attention, capacity: Capacity, kept: bool = False) -> "View":
        return cls(node.sight, node.window, capacity.is_windowed(node.reads), kept)

    def bounds(self, step: Step) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """`Step.visible`, for its rows."""
        firsts, stops = step.visible(self.sight, self.window)
        return (firsts[step.logit_rows], stops[step.logit_rows]) if self.kept else (firsts, stops)

    def bounds_of_one(self, step: Step, position: int) -> tuple[int, int]:
        """The same for a step of one row, in a tenth of the time."""
        if self.sight is _SPAN:
            return step.visible(self.sight, self.window)[0].item(), position + 1
        return max(position + 1 - self.window, 0) if self.window else 0, position + 1


def page_table(step: Step, windowed: bool) -> NDArray[np.int64]:
    if not windowed:
        return step.pages
    if step.window_pages is None:
        raise ValueError("The windowed layers have pages of their own, but the step names none.")
    return step.window_pages


def cells_of(step: Step, windowed: bool) -> NDArray[np.int64]:
    """Each row's place in the cache, as `page * PAGE + offset`."""
    pages, offsets = np.divmod(step.positions, PAGE)
    return page_table(step, windowed)[step.sequences, pages] * PAGE + offsets


def kept_part(step: Step) -> Step:
    """Only the rows that need logits. What they see must be asked of the whole step."""
    rows = step.logit_rows
    if len(rows) == len(step.tokens) == 1:
        return step
    own = step.tokens[rows], step.positions[rows], step.sequences[rows]
    coordinates = None if step.coordinates is None else step.coordinates[rows]
    return Step(*own, step.pages, rows[:0], coordinates=coordinates)
