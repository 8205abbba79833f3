"""Turns any form of MODEL into the path of a local GGUF."""

import os
from collections.abc import Callable
from pathlib import Path


def resolve_model(spec: str | os.PathLike[str], progress: Callable[[int, int], None] | None = None) -> Path:
    return Path(spec).expanduser()
