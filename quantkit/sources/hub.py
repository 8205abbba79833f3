"""Lists and downloads a repository of the Hugging Face hub."""

import logging
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import ModelInfo, constants, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

from quantkit.convert.adapter import Adapter, adapter_in
from quantkit.convert.checkpoint import Checkpoint
from quantkit.convert.folder import (
    ADAPTER_CONFIG,
    CARD,
    CONFIG,
    INDEX,
    MAX_CARD_BYTES,
    PROCESSOR_FILES,
    QUANT_CONFIG,
    TOKENIZER_CONFIG,
    file_names,
    is_checkpoint_file,
    is_small_file,
)
from quantkit.convert.weights import adapter_file, weight_files
from quantkit.errors import StorageError
from quantkit.format.room import require_room
from quantkit.sources import snapshots
from quantkit.sources.cache import acquired, digest_of
from quantkit.sources.hub_errors import NotFoundError, explained
from quantkit.sources.spec import is_repository_name, split_revision
from quantkit.sources.transfer import arrived, can_resume, transfer

_LISTING_SECONDS = 10
TOO_MANY_REQUESTS = 429
# A name from the hub becomes a path here, so it must stay inside its folder on every system.
_SAFE_NAME = re.compile(r"(?:[^./\\:\x00-\x1f][^/\\:\x00-\x1f]*(?:/(?=.)|\Z))+")
_WINDOWS_DEVICE = re.compile(
    r"(?:^|/)(?:con|conin\$|conout\$|prn|aux|nul|(?:com|lpt)[0-9¹²³]) *(?:[./]|\Z)", re.I
)

_log = logging.getLogger("quantkit")


@dataclass(frozen=True)
class Repository:
    id: str
    commit: str
    sizes: dict[str, int]
    """Of each file by name; 0 if the hub does not say."""
    hashes: dict[str, str]
    """Of the files for which the hub gives one: SHA-256 for large ones, and else git's."""
    revision: str | None

    @property
    def source(self) -> str:
        return f"{self.id}@{self.commit}"

    def notes(self, names: Sequence[str] | None = None) -> dict[str, object]:
        """What tells a later commit's GGUF files, or with no `names` its checkpoint, from this one's."""
        read = names or [
            name for name in sorted(self.sizes) if is_checkpoint_file(name) or name in PROCESSOR_FILES
        ]
        content = digest_of([self.hashes.get(name, self.commit) for name in read])
        return {"content": content} | ({"files": list(names)} if names else {})

    def is_same(self, names: Sequence[str], files: Sequence[Path]) -> bool:
        """For files in Hugging Face's cache or Ollama's store, whose paths hold their commit or hash."""

        def is_one(name: str, file: Path) -> bool:
            blob = Path(os.readlink(file)) if file.is_symlink() else file
            in_snapshot = file.as_posix().endswith(f"/{self.commit}/{name}")
            return in_snapshot or blob.name.removeprefix("sha256-") == self.hashes.get(name)

        return len(names) == len(files) and all(map(is_one, names, files))

    @property
    def has_checkpoint(self) -> bool:
        return CONFIG in self.sizes and any(name.lower().endswith(".safetensors") for name in self.sizes)

    @property
    def has_adapter(self) -> bool:
        return self.has_checkpoint and ADAPTER_CONFIG in self.sizes

    @cached_property
    def _base(self) -> "Repository | None":
        """As in transformers, an adapter on the hub goes onto the repository that it names.

        The weights beside it often have it merged in already. They serve only if that repository is unknown.
        """
        if not self.has_adapter:
            return None
        (config,) = self.download([ADAPTER_CONFIG])
        if not (name := _other_repository(Adapter(config.parent), self.id)):
            return None
        try:
            base = list_repository(name)
        except NotFoundError:
            _log.warning(
                f"The adapter of {self.id} names {name}, which the hub does not show. It goes "
                "onto the weights beside it."
            )
            return None
        if not base.has_checkpoint:
            raise StorageError(
                f"The adapter of {self.id} was trained on {name}, which has no safetensors checkpoint. "
                "Merge it with PEFT's merge_and_unload, or use a GGUF file of this model."
            )
        return base

    def download(self, names: list[str]) -> list[Path]:
        """Into Hugging Face's cache. Files already there are not fetched."""
        with explained(self.id):
            if not all(map(self._is_cached, names)):
                folder = snapshots.folder_for(self.id)
                with acquired(snapshots.download_lock(folder), self.id):
                    absent = [name for name in names if not self._is_cached(name)]
                    blobs = {name: folder / "blobs" / self._key(name) for name in absent}
                    self._announce(blobs, snapshots.hf_root())
                    for name, blob in blobs.items():
                        snapshots.note_download(folder, self._into_snapshot(name, blob))
            return [Path(hf_hub_download(self.id, name, revision=self.commit)) for name in names]

    def download_to(self, folder: Path, names: list[str]) -> list[Path]:
        """The caller holds the folder's lock. What an earlier try left there of the same files is used."""
        with explained(self.id):
            folder.mkdir(exist_ok=True)
            files = {name: folder / self._key(name) for name in names}
            self._announce(files, folder)
            for name, file in files.items():
                if can_resume(self.sizes[name]):
                    self._transfer(name, file)
                elif not file.exists():
                    shutil.rmtree(scratch := folder / "xet", ignore_errors=True)
                    Path(hf_hub_download(self.id, name, revision=self.commit, local_dir=scratch)).replace(
                        file
                    )
            return list(files.values())

    def _into_snapshot(self, name: str, blob: Path) -> Path:
        """huggingface_hub finds the blob, and only links to it."""
        if is_ours := bool(self._sha256(name)) and can_resume(self.sizes[name]) and not blob.exists():
            self._transfer(name, blob)
        file = Path(hf_hub_download(self.id, name, revision=self.commit))
        if is_ours and not file.samefile(blob):  # without links, it made a copy
            blob.unlink()
        return file

    def _transfer(self, name: str, target: Path) -> None:
        url = hf_hub_url(self.id, name, revision=self.commit)
        transfer(url, name, target, self.sizes[name], self._sha256(name))

    def _announce(self, targets: dict[str, Path], folder: Path) -> None:
        if absent := [name for name, target in targets.items() if not target.exists()]:
            size = sum(self.sizes[name] - arrived(targets[name]) for name in absent)
            require_room(folder, size)
            shown = absent[0] if len(absent) == 1 else f"{len(absent)} files"
            _log.info(
                f"Downloading {shown} from {self.id}" + (f" ({size / 1e6:,.1f} MB)" if size >= 1e5 else "")
            )

    def _sha256(self, name: str) -> str | None:
        return found if len(found := self.hashes.get(name, "")) == 64 else None

    def _key(self, name: str) -> str:
        return self.hashes.get(name) or digest_of([self.commit, name])

    def _is_cached(self, name: str) -> bool:
        return isinstance(try_to_load_from_cache(self.id, name, revision=self.commit), str)

    def checkpoint(self) -> Checkpoint:
        """The weights come last, and only if the rest can be converted."""
        checkpoint = self.checkpoint_without_weights()
        self.download_weights(checkpoint)
        return checkpoint

    def download_weights(self, checkpoint: Checkpoint) -> None:
        holder = self._base or self
        names = weight_files(checkpoint.weights_folder, sorted(holder.sizes), holder.id)
        if checkpoint.adapter:
            self.download([adapter_file(self.sizes, self.id)])
        holder.download(names)
        if own := [name for name in checkpoint.modules.weight_files if name in self.sizes]:
            self.download(own)

    def checkpoint_without_weights(self) -> Checkpoint:
        if not self.has_checkpoint:
            raise StorageError(
                f"{self.id} has no safetensors checkpoint ({CONFIG} and .safetensors files). "
                "Give a repository that has one."
            )
        folder = self._folder_with(*filter(is_small_file, self.sizes), *PROCESSOR_FILES)
        if self.sizes.get(CARD, MAX_CARD_BYTES) < MAX_CARD_BYTES:
            try:
                self.download([CARD])
            except StorageError:
                _log.warning(f"The model card of {self.id} did not arrive, so the model gets no licence key.")
        base = self._base._folder_with(INDEX) if self._base else None
        return Checkpoint(folder, self.id, base, on_hub=True)

    def _folder_with(self, *names: str) -> Path:
        wanted = dict.fromkeys((CONFIG, *names, QUANT_CONFIG))
        folder = self.download([name for name in wanted if name in self.sizes])[0].parent
        with explained(self.id):  # unpinned, which records the commit for use offline
            hf_hub_download(self.id, CONFIG, revision=self.revision)
        return folder


def _other_repository(adapter: Adapter | None, repo: str) -> str | None:
    name = adapter.base if adapter else ""
    return name if is_repository_name(name) and name.lower() != repo.lower() else None


def list_repository(repo: str) -> Repository:
    """`repo` may have an @revision. `HfApi.model_info` would not wait out a rate limit."""
    name, revision = split_revision(repo)
    url = f"{constants.ENDPOINT}/api/models/{name}" + (
        f"/revision/{quote(revision, safe='')}" if revision else ""
    )
    with explained(repo):
        response = http_backoff(
            "GET",
            url,
            params={"blobs": True},
            headers=build_hf_headers(),
            timeout=_LISTING_SECONDS,
            retry_on_exceptions=(),
            retry_on_status_codes=TOO_MANY_REQUESTS,
        )
        hf_raise_for_status(response)
        info = ModelInfo(**response.json())  # type: ignore[no-untyped-call]
    if not re.fullmatch("[0-9a-f]{40}", info.sha or ""):
        raise StorageError(
            f"The hub names no commit for {repo}. Check the repository, and HF_ENDPOINT if set."
        )
    files = [file for file in info.siblings or () if _is_safe(file.rfilename)]
    hashes = {file.rfilename: str(file.lfs.sha256 if file.lfs else file.blob_id) for file in files}
    return Repository(
        info.id if info.id.lower() == name.lower() else name,
        str(info.sha),
        {file.rfilename: file.size or 0 for file in files},
        {file: value for file, value in hashes.items() if re.fullmatch("[0-9a-f]{40,64}", value)},
        revision,
    )


def _is_safe(name: str) -> bool:
    return bool(_SAFE_NAME.fullmatch(name)) and not _WINDOWS_DEVICE.search(name)


def downloaded_checkpoint(repo: str) -> Checkpoint | None:
    """The checkpoint in huggingface_hub's cache, if its tokenizer and all of its weights are there."""
    repo, revision = split_revision(repo)
    if isinstance(found := try_to_load_from_cache(repo, TOKENIZER_CONFIG, revision=revision), str):
        folder = Path(found).parent
        with suppress(StorageError):
            base, adapter = None, adapter_in(folder)
            if name := _other_repository(adapter, repo):
                if not isinstance(found := try_to_load_from_cache(name, CONFIG), str):
                    return None
                base = Path(found).parent
            if adapter:
                adapter_file(file_names(folder), repo)
            weight_files(base or folder, file_names(base or folder), repo)
            checkpoint = Checkpoint(folder, repo, base, on_hub=True)
            _log.info(f"The hub cannot be reached; using the copy of {repo} that was downloaded earlier")
            return checkpoint
    return None
