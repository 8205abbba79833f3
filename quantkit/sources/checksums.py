"""What the cache records of a model's file, to tell later whether it is still the same.

CRC-32 finds damage at several times the speed of a cryptographic hash. Whoever could forge it can as well
rewrite the record.
"""

import zlib
from collections.abc import Callable
from pathlib import Path

_PIECE_BYTES = 1 << 20


def checksums_of(path: Path) -> dict[str, int]:
    size = header_size(path)
    return {"header_bytes": size, "header": crc32(path, size), "whole": crc32(path, path.stat().st_size)}


def starts_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def header_size(path: Path) -> int:
    """Raises quantkit.Error if the header is damaged."""
    from quantkit.format.header import read_header
    from quantkit.format.mapping import MappedFile
    from quantkit.format.watching import Reading

    file = MappedFile(path)
    try:
        with Reading([file]):
            return read_header(file).data_start
    finally:
        file.close()


def crc32(path: Path, size: int, advance: Callable[[int], None] | None = None) -> int:
    """Of the first `size` bytes. `advance` is given how many of them have been read."""
    checksum, done, buffer = 0, 0, memoryview(bytearray(_PIECE_BYTES))
    with path.open("rb", buffering=0) as file:
        while done < size and (count := file.readinto(buffer[: size - done])):
            checksum, done = zlib.crc32(buffer[:count], checksum), done + count
            if advance:
                advance(done)
    return checksum
