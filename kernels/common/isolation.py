"""Runs work in other processes, so that a compiler or driver that crashes or hangs can be reported."""

import logging
import math
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from logging.handlers import BufferingHandler
from typing import ParamSpec, TypeVar, cast

from quantkit.errors import DeviceError, Error

# A forked child could not use CUDA, and might inherit a lock that another thread holds.
CONTEXT = multiprocessing.get_context("spawn")

_WORKER = (
    "import sys; sys.path[:] = sys.argv[1:]; import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    f"import {__name__} as own; own.work_for_parent()"
)
_HUNG = 86
_P = ParamSpec("_P")
_T = TypeVar("_T")
_LOG = logging.getLogger("quantkit")


class CrashError(DeviceError):
    """The work raised what quantkit does not expect, died or hung. The message has no remedy."""

    is_native = False
    """Native code crashed or hung, as it would again."""


class Worker:
    """A process that does one piece of work after another.

    multiprocessing would import the caller's main script again, and cannot start from one of its own daemons.
    """

    def __init__(self) -> None:
        command = [sys.executable, "-c", _WORKER, *map(str, sys.path)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run(self, work: Callable[[], _T], timeout: float | None = 300) -> _T:
        """`work` and its result must pickle. Its warnings are logged and its Error is raised here."""
        process, is_late = self._process, threading.Event()
        assert process.stdin
        assert process.stdout

        def give_up() -> None:
            is_late.set()
            process.kill()

        timer = threading.Timer(timeout or 0, give_up)
        try:
            if timeout:
                timer.start()
            process.stdin.write(pickle.dumps(pickle.dumps(work)))
            process.stdin.flush()
            result, warnings = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            if is_late.is_set():
                raise CrashError(f"It gave no answer in {timeout:g} s.") from None
            raise _crash(process.returncode) from None
        finally:
            timer.cancel()
        for warning in warnings:
            _LOG.warning("%s", warning)
        if isinstance(result, Error):
            raise result
        return cast(_T, result)

    def close(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)  # a process stuck in the driver may outlast the signal
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()


def run_apart(work: Callable[[], _T], timeout: float = 300) -> _T:
    with closing(Worker()) as worker:
        return worker.run(work, timeout)


def watched(function: Callable[_P, _T], seconds: float) -> Callable[_P, _T]:
    """For a worker: its process ends if a call takes longer."""
    deadline = math.inf

    def watch() -> None:
        while time.monotonic() < deadline:
            time.sleep(0.2)
        os._exit(_HUNG)

    def call(*arguments: _P.args, **options: _P.kwargs) -> _T:
        nonlocal deadline
        deadline = time.monotonic() + seconds
        try:
            return function(*arguments, **options)
        finally:
            deadline = math.inf

    threading.Thread(target=watch, daemon=True).start()
    return call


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


def work_for_parent() -> None:
    answers, requests = os.fdopen(os.dup(1), "wb"), queue.SimpleQueue[bytes]()
    serve_parent()
    # On Windows, a library that looks at standard input as it loads would wait for the pending read.
    incoming = os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    def listen() -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(incoming))
        os._exit(1)  # the parent has gone

    threading.Thread(target=listen, daemon=True).start()
    while True:
        answers.write(pickle.dumps(with_warnings(lambda: pickle.loads(requests.get())())))
        answers.flush()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _crash(status: int | None) -> CrashError:
    ending = f"exit status {status}"
    with suppress(ValueError):
        ending = signal.Signals(-(status or 0)).name
    error = CrashError("It hung." if status == _HUNG else f"It crashed ({ending}).")
    error.is_native = status == _HUNG or ending in ("SIGSEGV", "SIGBUS", "SIGILL", "SIGABRT", "SIGFPE")
    return error
