"""File plumbing shared by every part: the cache folder, all-or-nothing writes and users' text."""

import codecs
import io
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from quantkit.errors import ArgumentError, FormatError, StorageError


def cache_folder() -> Path:
    if chosen := os.environ.get("QUANTKIT_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("quantkit", appauthor=False)


def check_replaceable(target: Path) -> None:
    """A rename would put a file in the place of a device, a pipe or a link such as /dev/stdout."""
    if os.path.isdir(target):
        raise StorageError(f"{target} is a folder. Give the name of a file to write.")
    if os.path.exists(target) and (not os.path.isfile(target) or os.path.realpath(target.parent) == "/dev"):
        raise StorageError(f"{target} is a device or a pipe. Give the name of a file to write.")


def check_not_in_use(targets: Iterable[Path], used: Iterable[Path], name: str = "the output") -> None:
    """Refuse to write over a file that the same command reads or writes, under any of its names."""
    known = {_identity(path): path for path in used}
    for target in targets:
        if (same := known.get(_identity(target))) is not None:
            alias = "" if same == target else f", as {same}"
            raise ArgumentError(
                f"{target} is a file being read or written{alias}. Give another name for {name}."
            )


def _identity(path: Path) -> tuple[int, int] | str:
    """Where the file system cannot be asked, as before a file exists, letter case is taken not to count."""
    with suppress(OSError):
        if (status := os.stat(path)).st_ino:  # some network drives number no files
            return status.st_dev, status.st_ino
    return os.path.realpath(path).casefold()


@contextmanager
def atomic_path(target: Path, like: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path beside `target`, which takes its place only if the block succeeds.

    From the start it is open to the same people as the file that it replaces, or if there is none, as `like`.
    """
    check_replaceable(target)
    prefix = f".{target.name[:50]}."
    _remove_abandoned(target.parent, prefix)
    partial = target.with_name(f"{prefix}{secrets.token_hex(4)}.partial")
    with ExitStack() as claim:
        with suppress(OSError, NotImplementedError):  # where locks fail, so does `_remove_abandoned`
            if target.parent.is_dir():  # or filelock would make it
                claim.enter_context(_claimed(partial))
        try:
            earlier = next((path for path in (target, like) if path and os.path.isfile(path)), None)
            mode = _create_like(partial, earlier) if earlier else None
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())  # or a power cut could leave the new name on unwritten data
            if mode is not None:
                with suppress(OSError):
                    partial.chmod(mode)
            partial.replace(target)
        except OSError as error:
            raise StorageError(
                f"Cannot write {target}: {error.strerror or error}. "
                "Check that its folder exists, is writable and has room, and that no program has it open."
            ) from error
        finally:
            with suppress(OSError):
                partial.unlink()


def _create_like(partial: Path, earlier: Path) -> int | None:
    """Gives the mode to end with: until then, its owner can write. Some file systems have none of this."""
    status = earlier.stat()
    partial.touch(0o600, exist_ok=False)
    if sys.platform == "win32":  # where a file inherits its folder's rights
        return None
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(partial, owner, group)
    mode = status.st_mode & 0o777
    with suppress(OSError):
        if partial.stat().st_gid == status.st_gid:
            shutil.copystat(earlier, partial)  # for its access control list
        else:
            mode &= 0o707 | (mode & 0o7) << 3  # another group gets no more than everyone
        partial.chmod(mode | 0o600)
    return mode


@contextmanager
def _claimed(partial: Path) -> Iterator[None]:
    """Raises OSError if its writer lives. The system releases a lock however the process ends.

    The lock is a file of its own: on SMB and Windows, a lock on `partial` would keep its writer out.
    """
    from filelock import FileLock

    lock = partial.with_suffix(".lock")
    try:
        with FileLock(lock, blocking=False):
            yield
    finally:
        with suppress(OSError):
            if not partial.exists():
                lock.unlink()


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Remove what killed writers of the same target left."""
    is_debris = re.compile(re.escape(prefix) + r"[0-9a-f]{8}\.(partial|lock)").fullmatch
    with suppress(OSError):
        for partial in {
            (folder / name).with_suffix(".partial") for name in filter(is_debris, os.listdir(folder))
        }:
            with suppress(OSError, NotImplementedError), _claimed(partial):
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
    try:
        with io.TextIOWrapper(buffered, "utf-16" if is_utf16 else "utf-8-sig") as text:
            yield from text
    except UnicodeDecodeError as error:
        raise FormatError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
