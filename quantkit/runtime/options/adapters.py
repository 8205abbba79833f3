"""Which LoRA adapters to apply, and how strongly."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

from quantkit.checks import check_number
from quantkit.errors import ArgumentError, StorageError

_Path: TypeAlias = str | os.PathLike[str]
Lora: TypeAlias = _Path | Iterable[_Path | tuple[_Path, float]] | Mapping[str, float] | None

_LARGEST_SCALE = 10**6


class ScaledAdapter(NamedTuple):
    path: Path
    scale: float = 1.0


def parse_adapters(lora: Lora) -> tuple[ScaledAdapter, ...]:
    """Without those whose scale is 0."""
    if lora is None:
        return ()
    is_one = isinstance(lora, str) or not isinstance(lora, Iterable) or _is_pair(lora)
    entries = [lora] if is_one else lora.items() if isinstance(lora, Mapping) else lora
    return tuple(adapter for adapter in map(_parsed, entries) if adapter.scale)  # type: ignore[arg-type]


def _is_pair(entry: object) -> bool:
    return isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], int | float)


def _parsed(entry: object) -> ScaledAdapter:
    name, scale = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, 1.0)
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise ArgumentError(f"An adapter is given as {name!r:.60}. Give a path, or a path and a scale.")
    check_number("An adapter's scale", scale, -_LARGEST_SCALE, _LARGEST_SCALE)
    if not os.path.exists(path := Path(os.path.expanduser(name))):
        raise StorageError(
            f"The adapter {path} does not exist. Give a GGUF file or a PEFT folder; download one from the "
            "hub first, with `hf download`."
        )
    return ScaledAdapter(path, float(scale))
