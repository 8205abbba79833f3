"""Recognises what failed downloads leave in place of a model file."""

import os
import re
import stat
from pathlib import Path

from quantkit.errors import FormatError, StorageError

# Not any tag: a safetensors file opens with a length, whose low bytes can spell a short one.
_WEB_PAGE = re.compile(rb"<(!doctype|!--|\?xml|html|head|body|meta|script|title|div)")


def refuse_impostor(path: str | os.PathLike[str]) -> None:
    """Raise FormatError if `path` is empty, a web page or a Git LFS pointer."""
    opening = read_opening(Path(path))
    if not opening:
        raise FormatError(f"{path} is empty, so it is incomplete. Download it again.")
    # Without zeros and byte order marks, ASCII looks the same in UTF-8 and in PowerShell's UTF-16.
    text = opening.translate(None, b"\x00\xef\xbb\xbf\xfe\xff").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        raise FormatError(
            f"{path} is a Git LFS pointer, not the file it points to. Run `git lfs pull` in its "
            "repository, or use the file's download link."
        )
    if _WEB_PAGE.match(text):
        raise FormatError(
            f"{path} is a web page (HTML), not a model file. Download it again from the file's direct link "
            "(on Hugging Face, /resolve/ in place of /blob/), logging in first if the model is gated."
        )


def read_opening(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a named pipe would wait for ever
            raise StorageError(f"{path} is not a regular file. Give the path of a file on disk.")
        with path.open("rb") as file:
            return file.read(1024)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StorageError(f"Cannot read {path}: {cause}. Check the path.") from error
