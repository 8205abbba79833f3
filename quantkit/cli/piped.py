"""Text that is piped to a command which was also given a prompt.

A pipe that has been silent so far may be a slow command's, or one that a parent left open and will never
write to. The first must be waited for, and the second must not.
"""

import errno
import io
import logging
import os
import select
import stat
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from quantkit.errors import ArgumentError, ContextFullError, StorageError
from quantkit.files import decode_lines

_LOG = logging.getLogger("quantkit")
_PATIENCE_SECONDS = 3.0
_POLL_SECONDS = 0.02


class PipedText:
    """With `wanted`, standard input is always read to its end, or never. The wait counts from now."""

    def __init__(self, wanted: bool | None) -> None:
        self._wanted = wanted
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        self._gave_up = False

    def read(self, most_bytes: int) -> str:
        if sys.stdin is None or not (self._is_coming() if self._wanted is None else self._wanted):
            return ""
        if len(data := _read(most_bytes + 1)) > most_bytes:
            raise ContextFullError(
                f"Standard input has more than {most_bytes:,} bytes, which the context cannot hold. "
                "Shorten it, or use a larger context (-c)."
            )
        return "".join(decode_lines(io.BytesIO(data), "Standard input"))

    def check_none_came_late(self) -> None:
        if self._gave_up and _is_ready() and _read(1):
            raise ArgumentError(
                "Text came on standard input after the reply had begun, so the reply is not about it. "
                "Add --stdin to wait for it, or --no-stdin to leave it."
            )

    def _is_coming(self) -> bool:
        if sys.stdin.isatty():
            return False
        while not _is_ready():
            if time.monotonic() > self._deadline:
                self._gave_up = not _is_fed_by_a_command()
                if self._gave_up:
                    _LOG.info(
                        "Nothing came on standard input. --stdin waits for it, and --no-stdin does not."
                    )
                else:
                    _LOG.info("Waiting for standard input. --no-stdin leaves it unread.")
                return not self._gave_up
            time.sleep(_POLL_SECONDS)
        return True


def _read(count: int) -> bytes:
    try:
        return sys.stdin.buffer.read(count)
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup leaves it open for writing only
            return b""
        raise StorageError(f"Cannot read standard input: {error.strerror}. Add --no-stdin.") from error


def _is_ready() -> bool:
    """Whether text or its end has come."""
    try:
        if sys.platform == "win32":
            import _winapi
            import msvcrt

            return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(sys.stdin.fileno()), 0)[0])
        return bool(select.select([sys.stdin], [], [], 0)[0])
    except OSError:  # not a pipe, or one that has been closed
        return True


def _is_fed_by_a_command() -> bool:
    """Whether a process other than those that started this one can write to the pipe. Only Linux tells."""
    starters = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    pipe = os.fstat(sys.stdin.fileno())
    for pid in set(psutil.pids()) - starters:
        with suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):  # a link's own mode says how its file was opened
                    if link.lstat().st_mode & stat.S_IWUSR and os.readlink(link) == f"pipe:[{pipe.st_ino}]":
                        return True
    return False
