"""Finds a full disk before the work that would fill it."""

import shutil
from pathlib import Path

from quantkit.errors import StorageError


def require_room(folder: Path, size: int) -> None:
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return  # the write itself will say what is wrong
    if usage.total and usage.free < size:  # some network file systems report no sizes at all
        raise StorageError(
            f"No space left in {folder}: the model needs {size / 1e6:,.1f} MB and {usage.free / 1e6:,.1f} MB "
            "is free. Free some space, or use another disk (QUANTKIT_CACHE and HF_HOME move the caches)."
        )
