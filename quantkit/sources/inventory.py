"""All that models take on disk: in our cache, in Hugging Face's and in Ollama's store."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from quantkit.convert.folder import CARD, PROCESSOR_FILES, is_checkpoint_file, is_small_file
from quantkit.errors import StorageError
from quantkit.files import cache_folder
from quantkit.sources import cache, snapshots
from quantkit.sources.gguf_choice import GGUFChoice
from quantkit.sources.ollama import ollama_models
from quantkit.sources.projector_names import projectors_for
from quantkit.sources.snapshots import files_under
from quantkit.sources.spec import ONLY_MODEL, split_revision
from quantkit.sources.transfer import UNFINISHED

OURS, HUGGING_FACE, OLLAMA = "quantkit", "Hugging Face", "Ollama"
WORK_CACHES = ("kernels", "texts", "sensitivities", "logits")
_HAS_KEY = re.compile(r"[^/]*[0-9a-f]{16}.*(?<!\.lock)(?<!\.partial)")


@dataclass
class Item:
    source: str
    """owner/repo[@revision], a checkpoint's folder, or Ollama's name."""
    quant: str | None
    kind: Literal["model", "projector", "checkpoint", "unfinished"]
    place: str
    path: Path
    """The file to open, or else the folder."""
    own: list[Path] = field(default_factory=list)
    foreign: list[Path] = field(default_factory=list)
    """Files that quantkit is not known to have put there."""
    folder: Path | None = None
    """Our entry, or the repository's folder in Hugging Face's cache."""

    @property
    def name(self) -> str:
        return f"{self.source}:{self.quant}" if self.quant else self.source

    @property
    def repository(self) -> str:
        """The same for all of its revisions."""
        return self.source if os.path.isabs(self.source) else split_revision(self.source)[0].lower()

    @property
    def files(self) -> list[Path]:
        return [*self.own, *self.foreign]


def inventory() -> list[Item]:
    """In the order in which a name is looked up."""
    items = [item for entry in cache.entries() for item in _of_entry(entry)]
    converted = {item.repository for item in items}
    for folder in snapshots.repository_folders():
        items += _ggufs_in(folder)
        items += _checkpoint_in(folder, snapshots.repository_of(folder).lower() in converted)
    for model in ollama_models():
        source, _, tag = model.name.partition(":")
        files = list(model.layers.values())
        items.append(Item(source, tag or None, "model", OLLAMA, model.layers["model"], foreign=files))
    return items


def work_files() -> list[Path]:
    """What is computed again when it is missing. Each has a key in its name, unlike a file of the user's."""
    folders = [folder for name in WORK_CACHES if not os.path.islink(folder := cache_folder() / name)]
    return [
        path
        for folder in folders
        for name, path in files_under(folder).items()
        if _HAS_KEY.fullmatch(name) and not (folder.name == "texts" and "/" in name)  # one is being written
    ]


def size_of(files: Iterable[Path]) -> int:
    """Bytes that several names share, by links of either kind, count once."""
    sizes = {}
    for file in files:
        with suppress(OSError):
            status = file.stat()
            sizes[(status.st_dev, status.st_ino) if status.st_ino else file.resolve()] = status.st_size
    return sum(sizes.values())


def _of_entry(entry: Path) -> Iterator[Item]:
    source, quant = cache.source_of(entry), cache.quant_of(entry)
    is_projector = quant.startswith(cache.PROJECTOR)
    tag = None if is_projector or quant == ONLY_MODEL else quant.upper()
    files = files_under(entry)
    own = [path for name, path in files.items() if cache.is_own(name.partition("/")[0])]
    foreign = [path for path in files.values() if path not in own]
    if path := cache.cached_model(entry, repairs=False):
        whole = [file for file in own if file.parent == entry]
        yield Item(source, tag, "projector" if is_projector else "model", OURS, path, whole, foreign, entry)
        own, foreign = [file for file in own if file not in whole], []
    if own:
        yield Item(source, tag, "unfinished", OURS, entry, own, foreign, entry)


def _ggufs_in(folder: Path) -> Iterable[Item]:
    """A file's copies in several snapshots are one item."""
    repo, items = snapshots.repository_of(folder), dict[tuple[str, str], Item]()
    revisions = snapshots.revisions_in(folder)
    held = {snapshot: files_under(snapshot) for snapshot in revisions}
    everything = GGUFChoice(repo, {name for files in held.values() for name in files})
    for snapshot, revision in revisions.items():
        source = f"{repo}@{revision}" if revision else repo
        files = {name: path for name, path in held[snapshot].items() if os.path.isfile(path)}
        choice = GGUFChoice(repo, files)
        for model in set(choice.models) & set(everything.models):
            with suppress(StorageError):  # another program has yet to fetch a shard
                shards = [files[name] for name in choice.files(model)]
                new = Item(source, everything.label(model), "model", HUGGING_FACE, shards[0], folder=folder)
                items.setdefault((source, model), new).foreign += shards
        for name in projectors_for(None, files):
            new = Item(source, None, "projector", HUGGING_FACE, files[name], folder=folder)
            items.setdefault((source, ""), new).foreign.append(files[name])
    return [items[key] for key in sorted(items)]


def _checkpoint_in(folder: Path, is_converted: bool) -> Iterator[Item]:
    """Checkpoints that quantkit has had nothing to do with are left out."""
    repo = snapshots.repository_of(folder)
    files = {path: name.partition("/")[2] for name, path in files_under(folder / "snapshots").items()}
    own = snapshots.our_downloads(folder, files)
    has_weights = any(name.endswith(".safetensors") for name in files.values())
    foreign = [
        path
        for path, name in files.items()
        if is_converted and has_weights and path not in own and _is_read_by_conversion(name)
    ]
    if own or foreign:
        yield Item(repo, None, "checkpoint", HUGGING_FACE, folder, own, foreign, folder)
    if partial := sorted(folder.glob(f"blobs/*{UNFINISHED}")):
        yield Item(repo, None, "unfinished", HUGGING_FACE, folder, partial, folder=folder)


def _is_read_by_conversion(name: str) -> bool:
    return is_checkpoint_file(name) or is_small_file(name) or name in (CARD, *PROCESSOR_FILES)
