"""Rows that the host works out from a step, for whichever devices read them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from quantkit.graph.nodes import Node
from quantkit.graph.weights import Weights


class StepRows(Protocol):
    """See `Step`."""

    @property
    def tokens(self) -> NDArray[np.int64]: ...
    @property
    def positions(self) -> NDArray[np.int64]: ...
    @property
    def sequences(self) -> NDArray[np.int64]: ...
    @property
    def histories(self) -> Sequence[Sequence[int]]: ...
    @property
    def given(self) -> Mapping[str, NDArray[np.float32]]: ...


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """Like `Hidden`, it belongs to no device. The tensors that it reads stay in the file's memory map."""

    make: Callable[[StepRows, Weights], NDArray[np.float32]]
    """Gives [rows of the step, width]."""
