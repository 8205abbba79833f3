"""Downloads one large file so that a later process can go on with it.

`hf_hub_download` drops what has arrived when its process ends, and so does Xet. huggingface_hub's `http_get`
resumes and retries into any file, so it is given one that lasts.
"""

import hashlib
import logging
import os
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from quantkit.errors import StorageError

UNFINISHED = ".quantkit.incomplete"
_PIECE_BYTES = 1 << 20


def can_resume(size: int) -> bool:
    return 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE and not constants.HF_XET_HIGH_PERFORMANCE


def arrived(target: Path) -> int:
    """How many of its bytes are here."""
    return next((path.stat().st_size for path in (target, _partial(target)) if path.exists()), 0)


def transfer(url: str, name: str, target: Path, size: int, sha256: str | None) -> None:
    """The caller holds a lock. The name of `target` must tell one content from another."""
    if target.exists():
        return
    partial = _partial(target)
    partial.parent.mkdir(parents=True, exist_ok=True)
    if start := arrived(target):
        logging.getLogger("quantkit").info(f"Resuming {name} at {start / size:.0%}")
    try:
        with partial.open("ab") as file:
            headers = build_hf_headers() | {"Accept-Encoding": "identity"}
            http_get(
                url, file, resume_size=start, headers=headers, expected_size=size, displayed_filename=name
            )
            file.flush()
            os.fsync(file.fileno())
    finally:
        if not 0 < arrived(target) <= size:
            partial.unlink(missing_ok=True)
    if arrived(target) != size or (sha256 and _sha256(partial) != sha256):
        partial.unlink(missing_ok=True)
        raise StorageError(f"{name} arrived damaged: it is not what the hub lists. Try again.")
    partial.replace(target)


def _partial(target: Path) -> Path:
    return target.with_name(target.name + UNFINISHED)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()
