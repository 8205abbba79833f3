"""The models that are on this machine already. Nothing here reaches the hub."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quantkit.convert.folder import file_names
from quantkit.errors import StorageError
from quantkit.format.sidecars import models_among
from quantkit.sources.cache import _RECORD, PROJECTOR, _root, cached_model
from quantkit.sources.spec import ONLY_MODEL

_NAME = re.compile(r"(.+?)(?:-(\d{5})-of-\d{5})?\.gguf", re.IGNORECASE)


class Stored(NamedTuple):
    name: str
    path: Path
    projector: Path | None = None


def cached_models() -> Iterator[Stored]:
    """A hub model is named as MODEL would name it, and a converted folder by its last part."""
    for entry in sorted([*_root().glob("hub/*/*/"), *_root().glob("local/*/*/")]):
        if entry.name.startswith(PROJECTOR) or not (path := cached_model(entry, repairs=False)):
            continue
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            source = json.loads((entry / _RECORD).read_bytes())["source"]
            if entry.parent.parent.name == "hub":
                name, quant = source.partition("@")[0], entry.name
            else:
                name, quant = Path(source).name, entry.name.rpartition("-")[0]
            projectors = (cached_model(one, repairs=False) for one in entry.parent.glob(f"{PROJECTOR}*"))
            tag = "" if quant == ONLY_MODEL else f":{quant.upper()}"
            yield Stored(name + tag, path, next(filter(None, projectors), None))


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
