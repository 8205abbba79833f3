"""Keeps a chat template, which is a stranger's program, in a process of its own.

Jinja's sandbox hides Python's internals but bounds neither time nor memory, and one expression such as
`"x".center(10**10)` cannot be interrupted from inside. A process can be measured and ended.
"""

import json
import os
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from quantkit.errors import TemplateError
from quantkit.forking import ForkSafeLock

# docs/text.md states these limits. They hold for compiling and for each rendering.
MAX_CPU_SECONDS = 4.0
MAX_MEMORY_BYTES = 512 << 20

_POLL_SECONDS = 0.02


class ConversationRefusedError(TemplateError):
    """The template called `raise_exception`."""


class SandboxedTemplate:
    """Safe to share between threads. A TemplateError holds only the cause, for the caller to word."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._lock = ForkSafeLock()
        self._renderer = self._start()

    def render(self, variables: dict[str, Any]) -> str:
        with self._lock:
            if not self._renderer.is_running:
                self._renderer = self._start()
            return self._renderer.ask(variables)

    def _start(self) -> "_Renderer":
        renderer = _Renderer()
        try:
            renderer.ask(self._source)
        except TemplateError:
            renderer.stop()
            raise
        return renderer


class _Renderer:
    def __init__(self) -> None:
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", Path(__file__).with_name("renderer.py"), *_jinja_folders()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        except OSError as error:
            raise TemplateError(f"no process could be started for it ({error.strerror or error})") from error
        self._owner = os.getpid()
        self.stop = weakref.finalize(self, _stop, self._process, self._owner)
        self._cause_of_death = "its process ended unexpectedly"

    @property
    def is_running(self) -> bool:
        return os.getpid() == self._owner and self._process.poll() is None  # a forked copy starts its own

    def ask(self, request: object) -> str:
        line, answered = json.dumps(request).encode() + b"\n", threading.Event()
        watcher = threading.Thread(target=self._watch, args=(answered,), daemon=True)
        watcher.start()
        answer = b""
        try:
            assert self._process.stdin
            assert self._process.stdout
            with suppress(OSError):
                self._process.stdin.write(line)
                self._process.stdin.flush()
                answer = self._process.stdout.readline()
        finally:
            answered.set()
            if not answer.endswith(b"\n"):
                self.stop()  # also on Ctrl-C, or the late reply would answer the next request
            watcher.join()
        if not answer.endswith(b"\n"):
            raise TemplateError(self._cause_of_death)
        reply = json.loads(answer)
        if "error" in reply:
            raise (ConversationRefusedError if reply["refused"] else TemplateError)(reply["error"])
        return str(reply["text"])

    def _watch(self, answered: threading.Event) -> None:
        start = None
        with suppress(psutil.Error):
            while not answered.wait(_POLL_SECONDS):
                family = [psutil.Process(self._process.pid)]
                if sys.platform == "win32":  # where a virtual environment's python.exe only launches another
                    family += family[0].children()
                seconds = sum(sum(process.cpu_times()[:2]) for process in family)
                start = seconds if start is None else start
                if seconds - start > MAX_CPU_SECONDS:
                    self._cause_of_death = f"it ran for more than {MAX_CPU_SECONDS:g} seconds"
                elif sum(process.memory_info().rss for process in family) > MAX_MEMORY_BYTES:
                    self._cause_of_death = "it needs too much memory"
                else:
                    continue
                self._process.kill()
                return


def _jinja_folders() -> list[str]:
    """The renderer starts without `site` or PYTHONPATH, so it is told where we would find Jinja."""
    origins = [spec.origin for name in ("jinja2", "markupsafe") if (spec := find_spec(name))]
    return [str(Path(origin).parent.parent) for origin in origins if origin]


def _stop(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        with suppress(OSError), process:  # closes the pipes and waits
            pass
