"""Remembers each case's winners, for as long as the card, its driver, the compilers and the kernels last."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from quantkit.files import cache_folder
from quantkit.kernels.common.cache import unique_name
from quantkit.kernels.gpu.choices import Choices
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.tuning.cases import AttentionCase, Case
from quantkit.kernels.verdicts import setting_of


@dataclass(frozen=True)
class Result:
    case: str
    default_seconds: float | None = None
    """None if the default failed, or nothing was timed."""
    winners: tuple[tuple[Choices, float], ...] = ()
    """With their seconds. Each beat the one before it, and the first the default."""
    tried: int = 0
    failures: tuple[str, ...] = ()
    is_complete: bool = False
    """Every candidate had its turn."""

    def best(self, *, may_take_triton: bool = True) -> tuple[Choices, float] | None:
        return next((won for won in reversed(self.winners) if may_take_triton or not won[0].triton), None)


class Results:
    """The cache holds a folder for each card, and a file for each case, which starts with its checksum."""

    def __init__(self, gpu: Gpu, backend: str) -> None:
        setting = setting_of(gpu, "triton"), sorted(path.name for path in gpu.avoided)
        self.folder = cache_folder() / "tuning" / unique_name(backend, setting)

    def get(self, case: Case | AttentionCase) -> Result | None:
        return self._read(self._path(case))

    def __iter__(self) -> Iterator[Result]:
        return filter(None, map(self._read, sorted(self.folder.glob("case_*"))))

    def put(self, case: Case | AttentionCase, result: Result) -> None:
        """Raises OSError. A file that was cut short, or written twice at once, fails its checksum."""
        path, text = self._path(case), json.dumps(asdict(result))
        self.folder.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{self._checksum(path, text)}\n{text}", "utf-8")

    def _read(self, path: Path) -> Result | None:
        with suppress(OSError, ValueError):
            checksum, text = path.read_text("utf-8").split("\n", 1)
            if checksum == self._checksum(path, text):
                stored = json.loads(text)
                winners = tuple((Choices(**choices), seconds) for choices, seconds in stored["winners"])
                return Result(**stored | {"winners": winners, "failures": tuple(stored["failures"])})
        return None

    def _checksum(self, path: Path, text: str) -> str:
        return unique_name("result", (self.folder.name, path.name, text))

    def _path(self, case: Case | AttentionCase) -> Path:
        return self.folder / unique_name("case", case)
