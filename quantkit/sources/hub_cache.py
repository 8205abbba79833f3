"""Finds a repository's model in the cache, and reviews entries that are older than their checksums.

Those could hold a draft head in place of the model, or a checkpoint without its adapter, and only the hub can
tell. Nothing heavy is imported unless there is one to review.
"""

import json
import logging
import time
from contextlib import suppress
from pathlib import Path

from quantkit.errors import StorageError
from quantkit.sources.cache import _RECORD, cached_model, hub_entry

_REVIEWED, _POSTPONED = "reviewed", "postponed"
_POSTPONED_SECONDS = 3600  # so that a machine with no network does not wait for the hub at every start


def cached_from_hub(repo: str, quant: str, repairs: bool = True) -> Path | None:
    entry = hub_entry(repo, quant)
    if (size := _size_to_review(entry)) is not None and _is_wrong(repo, entry, size):
        logging.getLogger("quantkit").info(f"The cached copy of {repo} is not its model, and is replaced")
        (entry / _RECORD).unlink(missing_ok=True)
    return cached_model(entry, repairs=repairs)


def _size_to_review(entry: Path) -> int | None:
    with suppress(OSError):
        if time.time() - (entry / _POSTPONED).stat().st_mtime < _POSTPONED_SECONDS:
            return None
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((entry / _RECORD).read_bytes())
        if "source" in record and "checksums" not in record and not (entry / _REVIEWED).exists():
            return int(record["sizes"][0])
    return None


def _is_wrong(repo: str, entry: Path, size: int) -> bool:
    """`size` is that of the entry's first file, which tells the file that it was downloaded from."""
    from quantkit.format.sidecars import models_among
    from quantkit.sources import hub

    mark = _REVIEWED
    try:
        repository = hub.list_repository(repo)
    except hub.UnreachableError:
        mark = _POSTPONED
    except StorageError:  # it is gone or closed, and the cached copy is all that there is
        pass
    else:
        files = [name for name in repository.sizes if name.lower().endswith(".gguf")]
        sources = {name for name in files if repository.sizes[name] == size}
        if sources.isdisjoint(models_among(files, entry.name)) if sources else repository.has_adapter:
            return True
    with suppress(OSError):
        (entry / mark).touch()
    return False
