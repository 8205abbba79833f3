"""Reuses a segment's working arrays once the nodes that need them have run."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

_Array = TypeVar("_Array")


class Buffers:
    def __init__(self) -> None:
        self._free: defaultdict[tuple[object, ...], list[Any]] = defaultdict(list)
        self._lent: dict[int, tuple[tuple[object, ...], Any]] = {}

    def take(self, make: Callable[..., _Array], *sizes: int) -> _Array:
        """Prefers the array given back last, which is still in cache."""
        free = self._free[(make, *sizes)]
        array: _Array = free.pop() if free else make(*sizes)
        self._lent[id(array)] = (make, *sizes), array
        return array

    def give_back(self, *arrays: object) -> None:
        """Anything that is not on loan is ignored."""
        for array in arrays:
            if id(array) in self._lent:
                self._free[self._lent.pop(id(array))[0]].append(array)

    def give_all_back(self) -> None:
        self.give_back(*(array for _, array in list(self._lent.values())))
