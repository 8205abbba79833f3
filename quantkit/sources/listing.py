"""The models that are on this machine already. Nothing here reaches the hub."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from quantkit.convert.folder import file_names
from quantkit.errors import StorageError
from quantkit.format.sidecars import models_among
from quantkit.sources.ollama import ollama_model

_NAME = re.compile(r"(.+?)(?:-(\d{5})-of-\d{5})?\.gguf", re.IGNORECASE)


class Stored(NamedTuple):
    name: str
    path: Path
    projector: Path | None = None


def cached_models() -> Iterator[Stored]:
    """Those of `quantkit list`, each name once. A converted folder goes by its last part."""
    from quantkit.sources.inventory import OLLAMA, inventory

    items, seen = inventory(), set[str]()
    projectors = {one.source.lower(): one.path for one in reversed(items) if one.kind == "projector"}
    for item in items:
        if item.kind != "model" or item.name.lower() in seen:
            continue
        seen.add(item.name.lower())
        if item.place == OLLAMA:
            stored = ollama_model(item.name)
            if not stored or "adapter" in stored.layers:
                continue
        folder = Path(item.source)
        name = item.name.replace(item.source, folder.name) if folder.is_absolute() else item.name
        yield Stored(name, item.path, projectors.get(item.source.lower()))


def models_in(folder: Path) -> Iterator[Stored]:
    """Its GGUF files, and its folders that hold some."""
    if not folder.is_dir():
        raise StorageError(f"{folder} is not a folder. Give one that holds GGUF files.")
    for name in models_among(sorted(name for name in file_names(folder) if not name.startswith("."))):
        if (match := _NAME.fullmatch(name)) and int(match[2] or 1) == 1:
            yield Stored(match[1], folder / name)
    for inner in sorted(folder.iterdir()):
        if inner.is_dir() and not inner.name.startswith(".") and any(inner.glob("*.gguf")):
            yield Stored(inner.name, inner)
