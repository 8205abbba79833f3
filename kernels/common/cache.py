"""The per-user cache of compiled kernels, which every backend shares."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from quantkit.errors import StorageError
from quantkit.files import atomic_path, cache_folder

_LOG = logging.getLogger("quantkit")


def unique_name(name: str, identity: object) -> str:
    return f"{name}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}"


def cached_code(name: str, identity: object, hardware: str, build: Callable[[], bytes]) -> bytes:
    """The repr of `identity` must cover all that the code depends on: source, options, compiler, target."""
    path = cache_folder() / "kernels" / unique_name(name, identity)
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():  # damaged code would crash the process
            return stored[32:]
    _announce(hardware, path.parent)
    code = build()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as partial:
            partial.write_bytes(hashlib.sha256(code).digest() + code)
    except (OSError, StorageError):
        _warn_unwritable(path.parent)
    return code


@cache
def _announce(hardware: str, folder: Path) -> None:
    _LOG.info("Compiling kernels for %s. Later runs load them from %s.", hardware, folder)


@cache
def _warn_unwritable(folder: Path) -> None:
    _LOG.warning(
        "Cannot write to %s, so each run compiles again. Set QUANTKIT_CACHE to a writable folder.", folder
    )
