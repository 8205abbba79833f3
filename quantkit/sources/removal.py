"""Deletes models. Nothing outside a cache is touched, whatever links lead there."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import Timeout

from quantkit.errors import ArgumentError, Error, StorageError
from quantkit.sources import cache, snapshots
from quantkit.sources.hub_cache import at_hand
from quantkit.sources.inventory import HUGGING_FACE, OLLAMA, OURS, Item, inventory
from quantkit.sources.spec import parse_spec, split_revision


def items_named(spec: str, items: Sequence[Item], *, checkpoint_only: bool = False) -> list[Item]:
    """With no QUANT, all of a repository's. The last model takes its projector and checkpoint with it."""
    source, quant = _source_and_quant(spec, items)
    family = [item for item in items if item.source.lower() == source.lower()]
    if os.path.isabs(source):
        family = [item for item in family if os.path.normcase(item.source) == os.path.normcase(source)]
    repository = source if os.path.isabs(source) else split_revision(source)[0].lower()
    related = [item for item in items if item.repository == repository and item.place != OLLAMA]
    downloads = [
        one for one in related if one.place == HUGGING_FACE and one.kind not in ("model", "projector")
    ]
    if checkpoint_only:
        if not downloads:
            raise ArgumentError(f"{spec} has no downloaded checkpoint. `quantkit list` shows what is here.")
        return downloads

    named = [item for item in family if item not in downloads]
    if quant:
        used = None if os.path.isabs(source) else at_hand(source, quant, repairs=False)
        named = [item for item in named if (item.quant or "").lower() == quant.lower() or item.path == used]
    elif any(item.kind == "model" and item.place == OURS and not item.quant for item in named):
        named = [item for item in named if not item.quant and item.kind != "projector"]  # as it is listed
    chosen = [item for item in named if item.place != OLLAMA]
    if named and not chosen:
        raise ArgumentError(f"{spec} is in Ollama's store, which quantkit never changes. Use `ollama rm`.")
    staying = [item for item in related if item not in chosen + downloads and item.kind != "projector"]
    if (chosen or not quant) and not any(item in family for item in staying):
        chosen += [item for item in family if item.kind == "projector" and item not in chosen]
        chosen += [] if staying else downloads
    if not chosen:
        raise ArgumentError(f"{spec} is not among the models on disk. `quantkit list` shows them.")
    return chosen


def _source_and_quant(spec: str, items: Sequence[Item]) -> tuple[str, str | None]:
    """A name from the list comes first: the folder that it was converted from may be gone."""
    for item in items:
        if spec.lower().removesuffix(":latest") in (item.name.lower(), item.source.lower()):
            has_quant = item.quant and spec.lower() == item.name.lower()
            return (spec[: len(item.source)], item.quant if has_quant else None)
    try:
        model = parse_spec(spec)
    except Error:
        return spec, None
    if isinstance(model.location, str):
        return model.location, model.quant
    if not model.location.is_dir():
        raise ArgumentError(f"{spec} is a file, and `rm` takes only the names that `quantkit list` shows.")
    return str(model.location.resolve()), model.quant


def remove(items: Sequence[Item], *, foreign_too: bool) -> int:
    """Gives the bytes freed. Nothing is deleted if another process is filling one of the items."""
    with ExitStack() as locks:
        try:
            _lock(items, locks)
        except Timeout:
            raise StorageError(
                f"Another process is downloading or converting {items[0].source}. Stop it, or let it finish."
            ) from None
        freed = 0
        for item in items:
            files = item.files if foreign_too else item.own
            if item.folder and files:
                freed += (_from_entry if item.place == OURS else _from_repository)(item.folder, files)
        return freed


@contextmanager
def dropping_outdated_downloads(repo: str) -> Iterator[None]:
    """Deletes our downloads of the commits that the block leaves no cached model of."""
    name = split_revision(repo)[0].lower()

    def commits() -> set[str]:
        sources = (split_revision(str(cache.record_of(entry).get("source"))) for entry in cache.entries())
        return {commit for source, commit in sources if commit and source.lower() == name}

    before = commits()
    yield
    if outdated := before - commits():
        for item in inventory():
            if item.kind == "checkpoint" and item.repository == name:
                old = [file for file in item.own if outdated.intersection(file.parts)]
                with suppress(StorageError):  # they are in use, and `list` goes on showing them
                    remove([replace(item, own=old)], foreign_too=False)


def _lock(items: Sequence[Item], locks: ExitStack) -> None:
    entries, repositories = set[Path](), set[Path]()
    for item in items:
        assert item.folder
        root = cache.root() if item.place == OURS else snapshots.hf_root()
        if not item.folder.resolve().is_relative_to(root.resolve()):
            raise StorageError(f"{item.folder} is a link that leads out of the cache. Delete it yourself.")
        (entries if item.place == OURS else repositories).add(item.folder)
        if item.kind == "checkpoint":  # any conversion of it may be reading it
            sources = {entry: split_revision(cache.source_of(entry))[0] for entry in cache.entries()}
            entries |= {entry for entry, source in sources.items() if source.lower() == item.repository}
    for lock in [*map(cache.lock_of, entries), *map(snapshots.download_lock, repositories)]:
        locks.enter_context(lock.acquire(blocking=False))


def _from_entry(entry: Path, files: Sequence[Path]) -> int:
    # The weights go first: Windows refuses while they are open, and the entry then stays whole.
    freed = unlink_all(sorted(files, key=lambda file: file.suffix != ".gguf"), entry)
    for mark in entry.parent.glob(f"{cache.PROJECTOR}.*"):
        if mark.suffix in (".absent", ".postponed"):
            mark.unlink(missing_ok=True)
    _prune(entry)
    return freed


def _from_repository(folder: Path, files: Sequence[Path]) -> int:
    """A snapshot's file links to a blob, which may link to one that several repositories share."""
    root, blobs = snapshots.hf_root(), _targets(files)
    freed = unlink_all(files, folder)
    blobs -= _targets(snapshots.files_under(folder / "snapshots").values())
    blobs = {blob for blob in blobs if blob.parent == folder.resolve() / "blobs"}
    shared = {blob for blob in _targets(blobs) if blob.parent.parent == root.resolve() / "blobs"}
    freed += unlink_all(blobs, folder)
    if shared:
        shared -= _targets(root.glob("*/blobs/*"))
        freed += unlink_all([*shared, *(blob.with_suffix(".refs") for blob in shared)], root)
    _prune(folder / "snapshots")
    if not any(snapshots.files_under(folder / name) for name in ("snapshots", "blobs")):
        for name in ("refs", "trees", ".no_exist", "blobs"):  # huggingface_hub's notes on what is now gone
            shutil.rmtree(folder / name, ignore_errors=True)
        with suppress(OSError):
            folder.rmdir()
        snapshots.forget_downloads(folder)
        return freed
    for ref in snapshots.files_under(folder / "refs").values():  # or its scans would call the folder corrupt
        if not (folder / "snapshots" / ref.read_text("utf-8", "replace").strip()).exists():
            unlink_all([ref], folder)
    return freed


def unlink_all(files: Iterable[Path], within: Path) -> int:
    """Gives the bytes freed, which for a file with several hard links come with the last."""
    freed = 0
    for file in files:
        if _is_inside(file, within):
            try:
                status, is_link = file.lstat(), file.is_symlink()
                file.unlink()
                freed += 0 if is_link or status.st_nlink > 1 else status.st_size
            except FileNotFoundError:
                continue
            except OSError as error:
                raise StorageError(
                    f"Cannot delete {file}: {error.strerror or error}. Stop any program that has it open, "
                    "and check that its folder is writable."
                ) from error
    return freed


def _targets(files: Iterable[Path]) -> set[Path]:
    """Where those that are links point, by one step."""
    found = (file.parent / os.readlink(file) for file in files if file.is_symlink())
    return {path.parent.resolve() / path.name for path in found}


def _is_inside(file: Path, folder: Path) -> bool:
    return file.parent.resolve().is_relative_to(folder.resolve())


def _prune(folder: Path) -> None:
    """Removes the folders that are empty."""
    if not folder.is_symlink():
        for parent, _, _ in os.walk(folder, topdown=False):
            with suppress(OSError):
                os.rmdir(parent)
