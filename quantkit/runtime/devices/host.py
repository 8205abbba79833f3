"""What the devices that keep their pages and states in NumPy arrays have in common."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from quantkit.graph import CacheShape, StateShape
from quantkit.graph.weights import Weights
from quantkit.runtime.devices.device import Bytes, Capacity, Device, Floats, Store


class HostDevice(Device):
    def __init__(self, weights: Weights, capacity: Capacity) -> None:
        super().__init__(weights, capacity)
        self._states: dict[StateShape, Floats] = {}

    @abstractmethod
    def _cache_arrays(self) -> list[tuple[CacheShape, Bytes]]:
        """Each is contiguous, and holds one page after another."""

    def _tables(self, kind: Store) -> list[Bytes]:
        """Views with a row for each page or slot."""
        if kind is Store.STATES:
            return [states.view(np.uint8) for states in self._states.values()]
        return [
            array.reshape(self.capacity.pages_of(shape), -1)
            for shape, array in self._cache_arrays()
            if self.capacity.is_windowed(shape) == (kind is Store.WINDOW_PAGES)
        ]

    def copy_page(self, source: int, target: int, windowed: bool = False) -> None:
        for pages in self._tables(Store.WINDOW_PAGES if windowed else Store.PAGES):
            pages[target] = pages[source]

    def item_bytes(self, kind: Store) -> int:
        return sum(table.shape[1] for table in self._tables(kind))

    def read(self, kind: Store, numbers: Sequence[int]) -> Bytes:
        data, tables = np.empty((len(numbers), self.item_bytes(kind)), np.uint8), self._tables(kind)
        for table, part in zip(tables, self._parts(data, [t.shape[1] for t in tables]), strict=True):
            part[:] = table[list(numbers)]
        return data

    def write(self, kind: Store, numbers: Sequence[int], data: Bytes) -> None:
        tables = self._tables(kind)
        for table, part in zip(tables, self._parts(data, [t.shape[1] for t in tables]), strict=True):
            table[list(numbers)] = part
