"""Runs work in other processes, so that a compiler or driver that crashes or hangs can be reported."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import BufferingHandler
from typing import Any, TypeVar, cast

from quantkit.errors import DeviceError, Error

# A forked child could not use CUDA, and might inherit a lock that another thread holds.
CONTEXT = multiprocessing.get_context("spawn")

_T = TypeVar("_T")
_LOG = logging.getLogger("quantkit")


class CrashError(DeviceError):
    """The work raised what quantkit does not expect, died or hung. The message has no remedy."""


def run_apart(work: Callable[[], _T], timeout: float = 300) -> _T:
    """Give the result of `work`, which must pickle. Its warnings are logged and its Error is raised here."""
    receiver, sender = CONTEXT.Pipe(duplex=False)
    child = CONTEXT.Process(target=_answer, args=(work, sender.send), daemon=True)
    with receiver:
        with sender:
            child.start()
        try:
            if not receiver.poll(timeout):
                raise CrashError(f"It gave no answer in {timeout:g} s.")
            result, warnings = receiver.recv()
        except (EOFError, ConnectionError):
            child.join(10)
            raise CrashError(f"It crashed ({_ending(child.exitcode)}).") from None
        finally:
            child.kill()
            child.join(10)  # a process stuck in the driver may outlast the signal
    for warning in warnings:
        _LOG.warning("%s", warning)
    if isinstance(result, Error):
        raise result
    return cast(_T, result)


def serve_parent() -> None:
    """Leave Ctrl-C and stdout to the parent, and end when it does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(OSError):
        os.dup2(2, 1)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def with_warnings(work: Callable[[], _T]) -> tuple[_T | Error, list[str]]:
    """Give the result or the failure, and what was logged, in a form that crosses between processes."""
    handler = BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    _LOG.addHandler(handler)
    result: _T | Error
    try:
        result = work()
    except Error as error:
        result = DeviceError(str(error))  # not every subclass can be unpickled
    except Exception as error:
        result = CrashError(f"It raised {type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}.")
    finally:
        _LOG.removeHandler(handler)
    return result, [record.getMessage() for record in handler.buffer]


def _answer(work: Callable[[], Any], send: Callable[[Any], None]) -> None:
    serve_parent()
    send(with_warnings(work))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _ending(status: int | None) -> str:
    with suppress(ValueError):
        return signal.Signals(-(status or 0)).name
    return f"exit status {status}"
