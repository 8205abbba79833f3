"""Finds a full disk before the work that would fill it."""

import math
import shutil
from pathlib import Path

from quantkit.errors import StorageError


def free_bytes(folder: Path) -> float:
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return math.inf  # the write itself will say what is wrong
    return usage.free if usage.total else math.inf  # some network file systems report no sizes at all


def require_room(folder: Path, size: int) -> None:
    if (free := free_bytes(folder)) < size:
        raise StorageError(
            f"No space left in {folder}: the model needs {size / 1e6:,.1f} MB and {free / 1e6:,.1f} MB "
            "is free. Free some space, or use another disk (QUANTKIT_CACHE and HF_HOME move the caches)."
        )
