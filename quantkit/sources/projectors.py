"""Finds the projector of any form of MODEL. A model that cannot have one costs no look at disk or hub."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from quantkit.convert.folder import file_names, is_checkpoint
from quantkit.errors import Error
from quantkit.format import GGUFFile, open_gguf
from quantkit.sources import cache
from quantkit.sources.ollama import model_of_blob
from quantkit.sources.projector_names import projectors_for
from quantkit.sources.spec import parse_spec, split_revision

if TYPE_CHECKING:
    from quantkit.convert.checkpoint import Checkpoint
    from quantkit.sources.hub import Repository
    from quantkit.vision.projector import Projector

ARCHITECTURES = ("gemma3", "gemma4", "qwen2vl", "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
"""Those that may have one. So may a llama whose vocabulary has SmolVLM's marker."""
_SMOLVLM_MARKER = "<fake_token_around_image>"
_POSTPONED_SECONDS = 3600  # so that a machine with no network does not wait for the hub at every start
_LOG = logging.getLogger("quantkit")
Progress = Callable[[int, int], None] | None


def projector_for(
    spec: str | os.PathLike[str],
    model: GGUFFile,
    asked: str | os.PathLike[str] | bool,
    progress: Progress = None,
    *,
    headers_only: bool = False,
) -> "Projector | str":
    """Or why there is none, as `Engine` takes it. Only a file that was asked for can stop the model."""
    if asked is False:
        return "It was loaded without a projector: leave out --no-mmproj."
    if asked is not True:
        return _opened(open_gguf(os.path.expanduser(asked)), model)
    is_smolvlm = model.architecture == "llama" and _SMOLVLM_MARKER in model.get(
        "tokenizer.ggml.tokens", list, []
    )
    if model.architecture not in ARCHITECTURES and not is_smolvlm:
        return f"Use SmolVLM, or a model of architecture {', '.join(ARCHITECTURES)} with its projector."
    try:
        found = _Search(model, progress, headers_only).at(parse_spec(spec).location)
        return (
            _opened(found, model) if found else "No projector was found for it. Give one with --mmproj FILE."
        )
    except Error as error:
        _LOG.warning("The model will take no images. %s", error)
        return str(error)


def update_projector(repo: str, model: GGUFFile, progress: Progress) -> None:
    """Replaces a cached one that the hub has changed, and forgets that the repository had none."""
    entry = cache.hub_entry(repo, cache.PROJECTOR)
    for mark in _marks(entry):
        mark.unlink(missing_ok=True)
    if cache.record_of(entry) and (
        file := _Search(model, progress, False, updates=True).fetched(repo, entry)
    ):
        file.close()


def _opened(file: GGUFFile, model: GGUFFile) -> "Projector":
    from quantkit.vision.families import projector_in

    projector = projector_in(file)
    projector.check_fit(model)
    return projector


class _Search:
    def __init__(
        self, model: GGUFFile, progress: Progress, headers_only: bool, updates: bool = False
    ) -> None:
        self._updates = updates
        self._model, self._progress, self._headers_only = model, progress, headers_only

    def at(self, location: Path | str) -> GGUFFile | None:
        model = self._model
        if "gemma3.vision.block_count" in model.metadata and "v.blk.0.attn_q.weight" in model.tensors:
            return model  # Ollama's
        if stored := model_of_blob(model.path):
            return open_gguf(stored.layers["projector"]) if "projector" in stored.layers else None
        if isinstance(location, str):
            return self._on_hub(location)
        if os.path.isdir(location) and is_checkpoint(location):
            if path := cache.cached_model(entry := cache.local_projector_entry(location)):
                return open_gguf(path)
            from quantkit.sources.prepare import local_checkpoint

            return self._converted(local_checkpoint(location), entry, str(location.resolve()))
        names = projectors_for(model.path.name, file_names(model.path.parent))
        return open_gguf(model.path.with_name(names[0])) if names else None

    def _on_hub(self, repo: str) -> GGUFFile | None:
        entry = cache.hub_entry(repo, cache.PROJECTOR)
        if path := cache.cached_model(entry):
            return open_gguf(path)
        from quantkit.sources.snapshots import snapshots_of

        for files in snapshots_of(repo):
            if names := projectors_for(None, files):
                return open_gguf(files[names[0]])
        absent, postponed = _marks(entry)
        with suppress(OSError):
            if absent.exists() or time.time() - postponed.stat().st_mtime < _POSTPONED_SECONDS:
                return None
        from quantkit.sources.hub_errors import UnreachableError

        try:
            found = self.fetched(repo, entry)
        except UnreachableError:
            _mark(postponed)
            raise
        if not found:
            _mark(absent)
        return found

    def fetched(self, repo: str, entry: Path) -> GGUFFile | None:
        from quantkit.sources import hub, prepare
        from quantkit.sources.gguf_choice import GGUFChoice
        from quantkit.sources.remote import remote_file

        found = hub.list_repository(repo) if self._updates else prepare.look_up(repo)
        if not isinstance(found, hub.Repository):
            return self._converted(found, entry, f"{split_revision(repo)[0]}@{found.folder.name}")
        if names := projectors_for(None, found.sizes)[:1]:
            if self._headers_only:
                return remote_file(found, names)
            return open_gguf(prepare.download_into(entry, found, names, updates=self._updates))
        # Beside GGUF files, a checkpoint would be a large download that nobody asked for.
        if not found.has_checkpoint or GGUFChoice(repo, found.sizes).models:
            return None
        return self._converted(found.checkpoint_without_weights(), entry, found.source, found)

    def _converted(
        self,
        checkpoint: "Checkpoint",
        entry: Path,
        source: str,
        repository: "Repository | None" = None,
    ) -> GGUFFile | None:
        from quantkit.convert.projectors.conversion import ProjectorConversion

        conversion = ProjectorConversion.of(checkpoint)
        if conversion is None or self._headers_only:
            return conversion.header() if conversion else None

        def write(target: Path) -> list[Path]:
            if repository:
                repository.download_weights(checkpoint)
            files = cache.model_files(target, 1)
            conversion.convert(files[0], self._progress)
            return files

        notes = repository.notes() if repository else None
        return open_gguf(cache.fill(entry, source, write, notes, updates=self._updates))


def _marks(entry: Path) -> list[Path]:
    return [entry.with_name(f"{entry.name}.{state}") for state in ("absent", "postponed")]


def _mark(path: Path) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)  # the model may be in another program's cache
        path.touch()
