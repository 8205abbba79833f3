"""Remembers how trials ended, for as long as the card, its driver and the kernels stay the same."""

import hashlib
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

from quantkit.files import cache_folder
from quantkit.kernels.common.cache import unique_name
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.triton import installed_version

RIGHT = "was right"

_END = ".\n"  # a file that lacks it was cut short


def setting_of(gpu: Gpu, backend: str) -> tuple[object, ...]:
    """The card, its driver, the compilers and the kernels."""
    setting = gpu.identity, gpu.compiler.nvrtc.version, gpu.architecture, _source_digest()
    return (*setting, installed_version()) if backend == "triton" else setting


class Verdicts:
    """A verdict is RIGHT or a finding. The cache holds a folder for each card, and a file for each trial."""

    def __init__(self, gpu: Gpu, backend: str) -> None:
        self.setting = setting_of(gpu, backend)
        self._folder = cache_folder() / "verdicts" / unique_name(backend, self.setting)
        self._known: dict[str, str] = {}

    def get(self, attempt: str) -> str | None:
        if attempt not in self._known:
            with suppress(OSError, ValueError):
                if (text := self._path(attempt).read_text("utf-8")).endswith(_END):
                    self._known[attempt] = text.removesuffix(_END)
        return self._known.get(attempt)

    def put(self, attempt: str, verdict: str, *, lasting: bool) -> None:
        self._known[attempt] = verdict
        if lasting:
            with suppress(OSError):  # the kernel cache warns of an unwritable folder
                self._folder.mkdir(parents=True, exist_ok=True)
                self._path(attempt).write_text(verdict + _END, "utf-8")

    def forget(self) -> None:
        self._known.clear()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, attempt: str) -> Path:
        return self._folder / unique_name("trial", attempt)


@cache
def _source_digest() -> str:
    """Of the kernels, and of the code that launches them."""
    here = Path(__file__).parent
    paths = [
        path
        for own in ("trials.py", "gpu/*.py", "cuda/*.py", "cuda/src/*", "triton/*.py", "tuning/*.py")
        for path in here.glob(own)
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()
