"""Reads the headers of a hub repository's GGUF files, by range requests, and none of their data."""

import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from quantkit.errors import StorageError
from quantkit.format import GGUFFile
from quantkit.format.header import Header, read_header
from quantkit.format.headers_only import Beginning, file_of
from quantkit.sources.hub import TOO_MANY_REQUESTS, Repository
from quantkit.sources.hub_errors import explained

_FIRST_BYTES = 64 << 10
_SECONDS = 30
_RANGE_REFUSED = (400, 416, 501)


def remote_file(repository: Repository, shards: list[str]) -> GGUFFile:
    return file_of([remote_header(repository, name) for name in shards])


def remote_header(repository: Repository, name: str) -> Header:
    """A header does not state its length, so what is fetched doubles until it parses."""
    path, size, head = Path(repository.id, name), repository.sizes[name], b""
    url = hf_hub_url(repository.id, name, revision=repository.commit)
    if not size:  # some mirrors list none
        with explained(repository.id):
            size = get_hf_file_metadata(url, timeout=_SECONDS).size or 0
    if not size:
        raise StorageError(f"The hub gives no size for {path}, or it is empty. Download it and plan that.")
    while True:
        start, stop = len(head), min(max(2 * len(head), _FIRST_BYTES), size)
        with explained(repository.id):
            head += _fetch(url, start, stop)
        if len(head) < stop:
            raise StorageError(f"The hub sent less of {repository.id}/{name} than it lists. Try again later.")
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


def _fetch(url: str, start: int, stop: int, *, by_range: bool = True) -> bytes:
    """A mirror may ignore or refuse the range. Of the whole file, no more is then read than is needed."""
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    headers |= {"Range": f"bytes={start}-{stop - 1}"} if by_range else {}
    with http_stream_backoff(
        "GET",
        url,
        headers=headers,
        follow_redirects=True,
        timeout=_SECONDS,
        retry_on_exceptions=(),
        retry_on_status_codes=TOO_MANY_REQUESTS,
    ) as response:
        if by_range and response.status_code in _RANGE_REFUSED:
            return _fetch(url, start, stop, by_range=False)
        hf_raise_for_status(response)
        skipped, body = 0 if response.status_code == 206 else start, bytearray()
        wanted = skipped + stop - start
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > wanted:
                break
    return bytes(body[skipped:wanted])
