"""Turns each failure of the Hugging Face hub, or of the way there, into one line."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, errors

from quantkit.errors import Error, StorageError


class UnreachableError(StorageError):
    """The hub gave no answer."""


class NotFoundError(StorageError):
    """The hub has no such repository, or hides it."""


@contextmanager
def explained(repo: str) -> Iterator[None]:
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
    if isinstance(error, errors.RevisionNotFoundError):
        return StorageError(f"The hub has no revision {repo}. After the @, give a branch, a tag or a commit.")
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if isinstance(error, errors.RemoteEntryNotFoundError) or status not in (401, 403, 404):
            kind = UnreachableError if status >= 429 else StorageError
            return kind(f"The Hugging Face hub answered HTTP {status} for {repo}. Try again later.")
        return NotFoundError(
            f"{repo} is not a file or folder here, and was not found on the Hugging Face hub or is closed to "
            f"you (HTTP {status}). Check the spelling; for a private repository, run `hf auth login`."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return UnreachableError(
            f"{repo} cannot be downloaded: HF_HUB_OFFLINE forbids using the network. "
            "Unset it, or use a local file or a model that `quantkit list` shows."
        )
    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EFBIG) or "No space left" in detail
    if is_full or (isinstance(error, OSError) and error.filename):
        return StorageError(
            f"Cannot save the download of {repo}: {detail}. Make room, or set HF_HOME and QUANTKIT_CACHE to "
            "folders that you can write to."
        )
    return UnreachableError(
        f"{repo} cannot be downloaded from {constants.ENDPOINT} ({detail}). Check the network connection, "
        "or use a local file or a model that `quantkit list` shows."
    )
