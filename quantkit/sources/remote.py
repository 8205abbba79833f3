"""Reads the headers of a hub repository's GGUF files, by range requests, and none of their data."""

import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from quantkit.errors import StorageError
from quantkit.format import GGUFFile
from quantkit.format.header import Header, read_header
from quantkit.format.headers_only import Beginning, file_of
from quantkit.sources.hub import Repository, _explained

_FIRST_BYTES = 64 << 10
_SECONDS = 30


def remote_file(repository: Repository, shards: list[str]) -> GGUFFile:
    return file_of([remote_header(repository, name) for name in shards])


def remote_header(repository: Repository, name: str) -> Header:
    """A header does not state its length, so what is fetched doubles until it parses."""
    path, size, head = Path(repository.id, name), repository.sizes[name], b""
    if not size:
        raise StorageError(f"The hub gives no size for {path}, or it is empty. Download it and plan that.")
    while True:
        head += _fetch(repository, name, len(head), min(max(2 * len(head), _FIRST_BYTES), size))
        if header := parsed(path, head, size):
            return header


def parsed(path: Path, head: bytes, size: int) -> Header | None:
    """None if the header is longer than `head`. The parser refuses one that passes its limit."""
    if len(head) == size:
        return read_header(Beginning(path, head, size))
    with suppress(struct.error):
        return read_header(Beginning(path, _Unfinished(head), size))
    return None


class _Unfinished(bytes):
    """A slice past the end fails as unpacking there does, instead of coming out short."""

    def __getitem__(self, part: Any) -> Any:
        if part.stop > len(self):
            raise struct.error
        return super().__getitem__(part)


def _fetch(repository: Repository, name: str, start: int, stop: int) -> bytes:
    url = hf_hub_url(repository.id, name, revision=repository.commit)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    with (
        _explained(repository.id),
        get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_SECONDS
        ) as response,
    ):
        hf_raise_for_status(response)
        # A mirror may ignore the range and send the whole file, of which no more is read than is needed.
        skipped, body = 0 if response.status_code == 206 else start, bytearray()
        wanted = skipped + stop - start
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > wanted:
                break
    if len(body) < wanted:
        raise StorageError(f"The hub sent less of {repository.id}/{name} than it lists. Try again later.")
    return bytes(body[skipped:wanted])
