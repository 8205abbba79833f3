"""Takes what may be private out of an error's text.

No list of secrets is complete, so a word stays only if quantkit's own source or the system's errors have it.
Such words can still spell a name, a value or a path, and those are taken out first.
"""

import builtins
import errno
import getpass
import os
import platform
import re
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from quantkit.kernels import names

HIDDEN = "[...]"

_LEAST_VALUE = 4  # shorter values of the environment are such as 1 and on
_MOST_DIGITS = 7
_TYPES = r"(?:[A-Z]+\d\w*/)+[A-Z]+\d\w*\s"  # as in Q4_K/Q6_K
# A path may have spaces, so it takes the rest of its clause.
_PATH = re.compile(rf"(?<!\S)(?!{_TYPES})\S*[/\\]\S*?(?:\s.*?)??(?=[:;,.]\s(?!\S*[/\\])|\.?$)", re.MULTILINE)
_PRIVATE = re.compile(r"@|\.(?:gguf|safetensors)\b|\d+(?:\.\d+){3}|(?:\w*:){3}", re.IGNORECASE)
_ERROR_NAME = re.compile(r"(?:CUDA|NVRTC)_ERROR_[A-Z_]+|(?:sm|compute)_\d{2,3}a?|\d+")


class Redactor:
    def __init__(self, public: Iterable[str] = ()) -> None:
        """`public` has more texts whose words may stay."""
        folders = Path(__file__).parents[1], Path(names.__file__).parent  # a checkout keeps them apart
        sources = (path for folder in folders for kind in ("*.py", "*.cu*") for path in folder.rglob(kind))
        texts = [path.read_text("utf-8", "replace") for path in sources]
        texts += [*public, *dir(builtins), *dir(signal), *map(os.strerror, errno.errorcode)]
        self._words = set(re.findall(r"\w+", " ".join(texts).lower()))
        secrets = sorted(filter(None, _secrets()), key=len, reverse=True)
        self._secrets = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, secrets))})(?!\w)", re.IGNORECASE)

    def __call__(self, text: str) -> str:
        text = _PATH.sub(HIDDEN, self._secrets.sub(_hidden, text))
        text = " ".join(token if self._is_public(token) else HIDDEN for token in text.split())
        return re.sub(rf"({re.escape(HIDDEN)})(?: \1)+", r"\1", text)

    def _is_public(self, token: str) -> bool:
        return (
            not _PRIVATE.search(token)
            and sum(map(str.isdigit, token)) <= _MOST_DIGITS
            and all(w.lower() in self._words or _ERROR_NAME.fullmatch(w) for w in re.findall(r"\w+", token))
        )


def _hidden(secret: re.Match[str]) -> str:
    """A folder is still a path, so that what follows it goes too."""
    return "/" if re.search(r"[/\\]", secret[0]) else HIDDEN


def _secrets() -> set[str]:
    host = platform.node()
    found = {host, host.partition(".")[0], *(v for v in os.environ.values() if len(v) >= _LEAST_VALUE)}
    with suppress(OSError, KeyError, RuntimeError, ImportError):  # a container's user may have no name
        found |= {getpass.getuser(), str(Path.home()), Path.home().name}
    return {secret.strip() for secret in found}
