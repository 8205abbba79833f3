"""What the cache manager needs of a loaded model."""

from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.runtime.cache.step import Step, Store

Bytes: TypeAlias = NDArray[np.uint8]


class Runner(Protocol):
    """Gives a step's logits: a plan, or a pipeline of them.

    Window pages that are numbered past the devices' own are in host memory, and no step may name them.
    """

    rows: int

    @property
    def layout(self) -> str:
        """Differs between runners that would understand `read`'s bytes differently."""

    def run(self, step: Step) -> NDArray[np.float32]: ...

    def copy_page(self, source: int, target: int, windowed: bool = False) -> None: ...

    def read(self, kind: Store, number: int) -> Bytes:
        """One page or slot, with all layers. Nothing changes the result later."""

    def write(self, kind: Store, number: int, data: Bytes) -> None: ...
