"""Keeps quantkit usable in the child of a fork, which has none of the parent's other threads.

What such a thread was computing is abandoned as after an interrupt, and its locks are freed. Only for what
cannot be abandoned halfway, an import or a call of the compiler, does the fork wait.
"""

import logging  # noqa: F401  (hooks run last to first, and its own takes a lock that imports need)
import os
import sys
import threading
import time
import weakref
from functools import cached_property
from types import FrameType
from typing import Protocol

_LONGEST_IMPORT_SECONDS = 10.0

NO_FORK = threading.RLock()
"""A fork waits for it. Other libraries take their own locks for a fork, so its holder must wait for none."""


class _Resettable(Protocol):
    def reset(self) -> None: ...


_RESET_IN_CHILD: "weakref.WeakSet[_Resettable]" = weakref.WeakSet()


def reset_in_child(owner: _Resettable) -> None:
    _RESET_IN_CHILD.add(owner)


class ForkSafeLock:
    """For `with`. It is free in a child, so what it guards must be sound wherever its holder is stopped."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        reset_in_child(self)

    # Properties, so that `with` calls the lock's own methods, which Ctrl-C cannot come between.
    @property
    def __enter__(self):  # type: ignore[no-untyped-def]
        return self._lock.__enter__

    @property
    def __exit__(self):  # type: ignore[no-untyped-def]
        return self._lock.__exit__

    def reset(self) -> None:
        self._lock = threading.Lock()


def _is_ours(module: object) -> bool:
    return str(module).startswith("quantkit.")


def _is_importing_for_us(frame: FrameType | None) -> bool:
    modules = []
    while frame:
        modules.append(frame.f_globals.get("__name__"))
        frame = frame.f_back
    return any(map(_is_ours, modules)) and not {"importlib._bootstrap", "_frozen_importlib"}.isdisjoint(
        modules
    )


def _before() -> None:
    """We import on first use, and a child would wait for ever for a module that was half imported."""
    deadline, own = time.monotonic() + _LONGEST_IMPORT_SECONDS, threading.get_ident()
    NO_FORK.acquire()
    while time.monotonic() < deadline and any(
        thread != own and _is_importing_for_us(frame) for thread, frame in sys._current_frames().items()
    ):
        NO_FORK.release()
        time.sleep(0.005)
        NO_FORK.acquire()


def _in_child() -> None:
    NO_FORK.release()
    for owner in list(_RESET_IN_CHILD):
        owner.reset()
    if sys.version_info < (3, 12):  # where each cached_property has a lock
        for module in [module for name, module in sys.modules.items() if _is_ours(name) and module]:
            for kind in [value for value in vars(module).values() if isinstance(value, type)]:
                for member in vars(kind).values():
                    if isinstance(member, cached_property):
                        member.lock = threading.RLock()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=NO_FORK.release, after_in_child=_in_child)
