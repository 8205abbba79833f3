"""File plumbing shared by every part: the cache folder, all-or-nothing writes and users' text."""

import codecs
import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from quantkit.errors import FormatError, StorageError


def cache_folder() -> Path:
    if chosen := os.environ.get("QUANTKIT_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("quantkit", appauthor=False)


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a temporary path beside `target`, which takes its place only if the block succeeds."""
    if target.is_dir():
        raise StorageError(f"{target} is a folder. Give the name of a file to write.")
    partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())  # or a power cut could leave the new name on unwritten data
        partial.replace(target)
    except OSError as error:
        raise StorageError(
            f"Cannot write {target}: {error.strerror or error}. "
            "Check that its folder exists, is writable and has room."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return "".join(decode_lines(file, str(path)))
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


def decode_lines(stream: BinaryIO, name: str) -> Iterator[str]:
    """Read UTF-8, or UTF-16 with a byte order mark, whatever the locale. Line ends become LF."""
    buffered = stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(stream)  # type: ignore[type-var]
    is_utf16 = buffered.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    text = io.TextIOWrapper(buffered, "utf-16" if is_utf16 else "utf-8-sig")
    try:
        yield from text
    except UnicodeDecodeError as error:
        raise FormatError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
