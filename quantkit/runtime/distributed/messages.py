"""A step as named arrays, which is how it goes from rank to rank."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.runtime.cache.step import Step

Message: TypeAlias = dict[str, NDArray[Any]]

_TAIL = 64
"""Of a history, so many tokens travel. Models look back only a few, as for n-grams."""
_GIVEN = "given."


class _Tail(Sequence[int]):
    """A history of which only the end is known."""

    def __init__(self, length: int, last: list[int]) -> None:
        self._length, self._last = length, dict(enumerate(last, length - len(last)))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        places = range(self._length)[index]
        return self._last[places] if isinstance(places, int) else [self._last[place] for place in places]


def message_of(step: Step) -> Message:
    values = {field.name: getattr(step, field.name) for field in fields(step)}
    message = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    message |= {_GIVEN + name: rows for name, rows in step.given.items()}
    tails = np.zeros((len(step.histories), 1 + _TAIL), np.int64)
    for row, history in zip(tails, step.histories, strict=True):
        row[: 1 + min(len(history), _TAIL)] = len(history), *history[-_TAIL:]
    return message | {"histories": tails}


def step_in(message: Mapping[str, NDArray[Any]]) -> Step:
    values: dict[str, Any] = {f.name: message[f.name] for f in fields(Step) if f.name in message}
    values["histories"] = [_Tail(length, last[:length]) for length, *last in message["histories"].tolist()]
    values["given"] = {name.removeprefix(_GIVEN): x for name, x in message.items() if name.startswith(_GIVEN)}
    return Step(**values)
