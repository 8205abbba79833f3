"""Reads Hugging Face's cache, which other programs fill too, and notes which of its files we put there."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock
from huggingface_hub import constants

from quantkit.files import cache_folder
from quantkit.sources.spec import split_revision

_MAIN = "main"


def hf_root() -> Path:
    return Path(constants.HF_HUB_CACHE)


def folder_for(repo: str) -> Path:
    return hf_root() / f"models--{repo.replace('/', '--')}"


def repository_of(folder: Path) -> str:
    return folder.name.removeprefix("models--").replace("--", "/")


def repository_folders(repo: str | None = None) -> list[Path]:
    """All of them, or those of `repo` in any letter case."""
    with suppress(OSError):
        wanted = repo and folder_for(split_revision(repo)[0]).name.lower()
        return [one for one in sorted(hf_root().glob("models--*--*")) if wanted in (None, one.name.lower())]
    return []


def revisions_in(folder: Path) -> dict[Path, str | None]:
    """Each snapshot with its branch or tag: main's first, then the newest.

    None stands for main, and for a snapshot without a name, which main has usually moved on from.
    """
    names: dict[str, str] = {}
    with suppress(OSError, ValueError):
        for name, ref in sorted(files_under(folder / "refs").items(), key=lambda item: item[0] == _MAIN):
            names[ref.read_text("utf-8").strip()] = name
    with suppress(OSError):
        found = sorted(
            folder.glob("snapshots/*"), key=lambda one: (names.get(one.name) != _MAIN, -one.stat().st_mtime)
        )
        return {one: None if names.get(one.name) == _MAIN else names.get(one.name) for one in found}
    return {}


def snapshots_of(repo: str) -> Iterator[dict[str, Path]]:
    """The files of each snapshot that may stand for `repo`, which may have an @revision."""
    revision = split_revision(repo)[1]
    for folder in repository_folders(repo):
        commit = revision
        with suppress(OSError, ValueError):
            commit = (folder / "refs" / revision).read_text("utf-8").strip() if revision else None
        for snapshot, name in revisions_in(folder).items():
            if (len(commit) >= 7 and snapshot.name.startswith(commit)) if commit else name is None:
                yield {name: path for name, path in files_under(snapshot).items() if os.path.isfile(path)}


def files_under(folder: Path) -> dict[str, Path]:
    """By relative name. A link counts as a file, and is not followed."""
    found: list[Path] = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(Path(parent, name))]
        found += [Path(parent, name) for name in [*files, *links]]
    return {path.relative_to(folder).as_posix(): path for path in sorted(found)}


def download_lock(folder: Path) -> BaseFileLock:
    """Held by whichever quantkit process adds to the repository's folder or takes from it."""
    (locks := hf_root() / ".locks" / folder.name).mkdir(parents=True, exist_ok=True)
    return FileLock(locks / "quantkit.lock")


def note_download(folder: Path, file: Path) -> None:
    with suppress(OSError):  # it then counts as another program's, which is the safe side
        _ledger(folder).parent.mkdir(parents=True, exist_ok=True)
        with _ledger(folder).open("a", encoding="utf-8") as ledger:
            ledger.write(f"{_identity(file)}\n")


def our_downloads(folder: Path, files: Iterable[Path]) -> list[Path]:
    """A file that was deleted and then fetched by another program has a new time, and so is not ours."""
    with suppress(OSError, ValueError):
        noted = set(_ledger(folder).read_text("utf-8").splitlines())
        return [file for file in files if os.path.exists(file) and _identity(file) in noted]
    return []


def forget_downloads(folder: Path) -> None:
    _ledger(folder).unlink(missing_ok=True)


def _identity(file: Path) -> str:
    status = file.stat()
    return json.dumps([str(file.parent.resolve() / file.name), status.st_size, status.st_mtime_ns])


def _ledger(folder: Path) -> Path:
    return cache_folder() / "downloads" / f"{folder.name}.jsonl"
