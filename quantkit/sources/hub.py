"""Lists and downloads a repository of the Hugging Face hub, turning each failure into one line."""

import errno
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache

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
    is_small_file,
)
from quantkit.convert.weights import adapter_file, weight_files
from quantkit.errors import Error, StorageError
from quantkit.format.room import require_room
from quantkit.sources.spec import is_repository_name

_LISTING_SECONDS = 10
# A name from the hub becomes a path here, so it must stay inside its folder on every system.
_SAFE_NAME = re.compile(r"(?:[^./\\:\x00-\x1f][^/\\:\x00-\x1f]*(?:/(?=.)|\Z))+")
_WINDOWS_DEVICE = re.compile(
    r"(?:^|/)(?:con|conin\$|conout\$|prn|aux|nul|(?:com|lpt)[0-9¹²³]) *(?:[./]|\Z)", re.I
)

_log = logging.getLogger("quantkit")


class UnreachableError(StorageError):
    """The hub gave no answer."""


class _NotFoundError(StorageError):
    """The hub has no such repository, or hides it."""


@dataclass(frozen=True)
class Repository:
    id: str
    commit: str
    sizes: dict[str, int]
    """Of each file by name; 0 if the hub does not say."""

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
        except _NotFoundError:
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

    def download(self, names: list[str], folder: Path | None = None) -> list[Path]:
        """Into `folder`, or else into huggingface_hub's own cache. Files already there are not fetched."""
        with _explained(self.id):
            if absent := [name for name in names if not self._is_present(name, folder)]:
                size = sum(self.sizes[name] for name in absent)
                require_room(folder or Path(constants.HF_HUB_CACHE), size)
                shown = absent[0] if len(absent) == 1 else f"{len(absent)} files"
                _log.info(
                    f"Downloading {shown} from {self.id}"
                    + (f" ({size / 1e6:,.1f} MB)" if size >= 1e5 else "")
                )
            return [
                Path(hf_hub_download(self.id, name, revision=self.commit, local_dir=folder)) for name in names
            ]

    def _is_present(self, name: str, folder: Path | None) -> bool:
        if folder:
            return (folder / name).exists()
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
        with _explained(self.id):
            hf_hub_download(self.id, CONFIG)  # unpinned, which records the commit for use offline
        wanted = dict.fromkeys((CONFIG, *names, QUANT_CONFIG))
        return self.download([name for name in wanted if name in self.sizes])[0].parent


def _other_repository(adapter: Adapter | None, repo: str) -> str | None:
    name = adapter.base if adapter else ""
    return name if is_repository_name(name) and name.lower() != repo.lower() else None


def list_repository(repo: str) -> Repository:
    with _explained(repo):
        info = HfApi().model_info(repo, files_metadata=True, timeout=_LISTING_SECONDS)
    if not re.fullmatch("[0-9a-f]{40}", info.sha or ""):
        raise StorageError(
            f"The hub names no commit for {repo}. Check the repository, and HF_ENDPOINT if set."
        )
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    return Repository(
        info.id if info.id.lower() == repo.lower() else repo,
        str(info.sha),
        {name: size for name, size in sizes.items() if _is_safe(name)},
    )


def _is_safe(name: str) -> bool:
    return bool(_SAFE_NAME.fullmatch(name)) and not _WINDOWS_DEVICE.search(name)


def downloaded_checkpoint(repo: str) -> Checkpoint | None:
    """The checkpoint in huggingface_hub's cache, if its tokenizer and all of its weights are there."""
    if isinstance(found := try_to_load_from_cache(repo, TOKENIZER_CONFIG), str):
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


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # its HTTP client and its Xet client each have exceptions of their own
        raise _explanation(repo, error) from error


def _explanation(repo: str, error: BaseException) -> StorageError:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    detail = (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")
    if isinstance(error, json.JSONDecodeError):
        detail = "something else answered, perhaps a proxy or a login page"
    if isinstance(error, errors.GatedRepoError):
        return StorageError(
            f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then run `hf auth login` "
            "or set HF_TOKEN."
        )
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if isinstance(error, errors.RemoteEntryNotFoundError) or status not in (401, 403, 404):
            kind = UnreachableError if status >= 429 else StorageError
            return kind(f"The Hugging Face hub answered HTTP {status} for {repo}. Try again later.")
        return _NotFoundError(
            f"{repo} is not a file or folder here, and was not found on the Hugging Face hub or is closed to "
            f"you (HTTP {status}). Check the spelling; for a private repository, run `hf auth login`."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return UnreachableError(
            f"{repo} is not a local path or a cached model, and HF_HUB_OFFLINE forbids using the network. "
            "Unset it, or give a local file or folder."
        )
    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EFBIG) or "No space left" in detail
    if is_full or (isinstance(error, OSError) and error.filename):
        return StorageError(
            f"Cannot save the download of {repo}: {detail}. Make room, or set HF_HOME and QUANTKIT_CACHE to "
            "folders that you can write to."
        )
    return UnreachableError(
        f"{repo} is not a local path or a cached model, and cannot be downloaded from {constants.ENDPOINT} "
        f"({detail}). Check the network connection, or give a local file or folder."
    )
