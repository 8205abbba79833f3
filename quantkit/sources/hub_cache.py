"""Finds a repository's model on this machine: in our cache, in Hugging Face's or in Ollama's store.

Our entries that are older than their checksums could hold a draft head in place of the model, or a checkpoint
without its adapter, and only the hub can tell. A plain hit in our cache imports nothing heavy.
"""

import json
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quantkit.errors import StorageError
from quantkit.sources.cache import _RECORD, PROJECTOR, cached_model, hub_entry, record_of
from quantkit.sources.ollama import ollama_models
from quantkit.sources.spec import DEFAULT_QUANT, ONLY_MODEL

_REVIEWED, _POSTPONED = "reviewed", "postponed"
_POSTPONED_SECONDS = 3600  # so that a machine with no network does not wait for the hub at every start


class Held(NamedTuple):
    files: list[Path]
    quant: str | None
    """What selects the same model on the hub."""


def at_hand(repo: str, quant: str | None, *, repairs: bool = True, loosely: bool = False) -> Path | None:
    """`loosely` also takes a model that the hub's listing might not have led to."""
    for entry in entries_for(repo, quant, loosely=loosely):
        if path := _reviewed(repo, entry, repairs):
            return path
    held = held_by_others(repo, quant, loosely=loosely)
    return held.files[0] if held else None


def entries_for(repo: str, quant: str | None, *, loosely: bool = False) -> Iterator[Path]:
    """With no QUANT the oldest comes first, so that a name keeps its meaning as more types are added."""
    if quant:
        yield hub_entry(repo, quant)
    usual = [hub_entry(repo, name) for name in (ONLY_MODEL, DEFAULT_QUANT)]
    records = {entry: record_of(entry) for entry in [*usual, *sorted(usual[0].parent.glob("*"))]}
    for entry, record in sorted(records.items(), key=lambda item: item[1].get("added", 0)):
        if not record or entry.name == PROJECTOR:
            continue
        if quant:
            if "files" in record and _chosen(repo, record["files"], quant, loosely):
                yield entry
        elif loosely or entry in usual or "files" in record:  # another conversion is not the default one
            yield entry


def held_by_others(repo: str, quant: str | None, *, loosely: bool = False) -> Held | None:
    from quantkit.sources.snapshots import snapshots_of

    for files in snapshots_of(repo):
        if chosen := _chosen(repo, files, quant, loosely):
            return Held([files[name] for name in chosen[1]], chosen[0])
    for model in ollama_models():
        name, _, tag = model.name.partition(":")
        if name.lower() == repo.lower() and (quant or tag).lower() == tag.lower():
            return Held([model.weights()], tag or None)
    return None


def _chosen(
    repo: str, names: Iterable[str], quant: str | None, loosely: bool
) -> tuple[str, list[str]] | None:
    """A model and its files, if they are all there."""
    from quantkit.sources.gguf_choice import GGUFChoice

    choice = GGUFChoice(repo, names)
    model = (choice.matching(quant) if quant else choice.default()) if loosely else choice.certain(quant)
    with suppress(StorageError):
        return (model, choice.files(model)) if model else None
    return None


def _reviewed(repo: str, entry: Path, repairs: bool) -> Path | None:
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
    from quantkit.sources.hub_errors import UnreachableError

    mark = _REVIEWED
    try:
        repository = hub.list_repository(repo)
    except UnreachableError:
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
