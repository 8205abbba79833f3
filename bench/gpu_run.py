"""What the parts of `bench.gpu` share: the card, the sizes, and the report."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import click
import psutil

from bench.synthetic import LLAMA_2_7B, TOY, Llama
from bench.workers import CutOff, Failure
from quantkit.errors import DeviceError
from quantkit.kernels.backends import Choice
from quantkit.kernels.cpu.parallel.machine import usable_cores
from quantkit.kernels.cuda.attention_kernels import Heads
from quantkit.kernels.cuda.catalog import OPERATIONS
from quantkit.kernels.gpu import nvrtc
from quantkit.kernels.gpu.gpu import Gpu, open_gpu
from tests.gpu.cards import card

OLDER_CAPABILITIES = (75, 70, 61)
VERDICTS = ("passed", "failed", "cut off", "skipped")

_MEMORY_PER_JOB = 1 << 30  # each process has a CUDA context
_FULL_REPORTS = 3
_LLAMA_3_HEADS = Heads(8, 4, 128, 128, 64, range(128))


@dataclass(frozen=True)
class Sizes:
    operations: tuple[str, ...] = OPERATIONS
    rows: int = 8192
    columns: int = 28672
    gemm_tokens: tuple[int, ...] = (16, 2048)
    cold_bytes: int = 512 << 20
    """Read between two uses of the same weights: several times any card's L2."""
    copy_bytes: int = 1 << 30
    sample_seconds: float = 0.02
    samples: int = 7
    model: Llama = LLAMA_2_7B
    heads: Heads = _LLAMA_3_HEADS
    context: int = 4096
    prompt: int = 512
    decode: int = 128
    repetitions: int = 5


TOY_SIZES = Sizes(
    operations=("gather",),
    rows=70,
    columns=256,
    gemm_tokens=(16,),
    cold_bytes=12_000,
    copy_bytes=1 << 16,
    sample_seconds=0,
    samples=1,
    model=TOY,
    heads=Heads(1, 1, 32, 32, 64, range(32)),
    context=2,
    prompt=2,
    decode=1,
    repetitions=1,
)


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    emulated: bool
    memory: int
    jobs: int
    software: str
    refusals: dict[tuple[str, int], str]
    """Why a backend cannot run a capability's code here."""

    @property
    def sizes(self) -> Sizes:
        return TOY_SIZES if self.emulated else Sizes()

    def open(self, backend: str) -> AbstractContextManager[Gpu]:
        return card(backend, self.capability, real=not self.emulated)


def probe(emulated: bool) -> Card:
    with card("cuda", 80, real=False) if emulated else open_gpu(0) as gpu:
        version, refusals = gpu.driver.cuda_version, {}
        software = (
            f"CUDA {nvrtc.cuda_name(version)} in the driver, {gpu.compiler.nvrtc} for sm_{gpu.architecture}"
        )
        try:
            Choice("triton", 0).open_gpu()
        except DeviceError as error:
            refusals["triton", gpu.capability] = str(error)
        for older in (older for older in OLDER_CAPABILITIES if older < gpu.capability):
            os.environ["QUANTKIT_CUDA_CAPABILITY"] = str(older)  # this process ends after the probe
            try:
                if (compiler := nvrtc.compiler_for(gpu.capability, version)).architecture != older:
                    refusals["cuda", older] = f"{compiler.nvrtc} does not compile for it."
            except DeviceError as error:
                refusals["cuda", older] = str(error)
        free, total = gpu.memory()
        jobs = min(
            usable_cores(), free // _MEMORY_PER_JOB, psutil.virtual_memory().available // _MEMORY_PER_JOB
        )
        name = "Emulated GPU" if emulated else gpu.name
        return Card(name, gpu.capability, emulated, total, max(1, jobs), software, refusals)


@dataclass
class Run:
    card: Card
    backends: list[str]
    types: list[str]
    copy_speed: float | None = None
    """Bytes read and written in a second."""
    counts: Counter[str] = field(default_factory=Counter)
    """By verdict, for the part in progress."""
    _failures: list[tuple[str, Failure]] = field(default_factory=list)

    def heading(self, text: str) -> None:
        click.echo(f"\n## {text}{' (emulated)' * self.card.emulated}")

    def note(self, text: str) -> None:
        click.echo(f"\n{text}")

    def table(self, *headings: str) -> None:
        click.echo()
        self._line(["Ran on"] * self.card.emulated + [*headings])
        self._line(["---"] * (self.card.emulated + len(headings)))

    def row(self, *cells: object) -> None:
        """An emulated row says so itself, in case it is quoted alone."""
        self._line(["EMULATOR"] * self.card.emulated + [*cells])

    def _line(self, cells: Iterable[object]) -> None:
        click.echo(f"| {' | '.join(map(str, cells))} |")

    def skip(self, what: str, reason: str) -> None:
        self.counts["skipped"] += 1
        self.note(f"Skipped {what}: {reason}")

    def record(self, what: str, result: Any) -> str | None:
        """Count a task's result. Give the word to show in its place, or None if it passed."""
        if isinstance(result, Failure):
            self.counts["failed"] += 1
            self._failures.append((what, result))
            return "FAILED"
        self.counts["cut off" if isinstance(result, CutOff) else "passed"] += 1
        return "cut off" if isinstance(result, CutOff) else None

    def share_of_copy(self, speed: float) -> str:
        return f"{100 * speed / self.copy_speed:.0f} %" if self.copy_speed else "-"

    def explain_failures(self) -> None:
        """On stderr and after the tables, so as not to break them up. One fault often fails many checks."""
        for number, (what, failure) in enumerate(self._failures):
            click.echo(f"{what} failed: {failure.cause[:300]}", err=True)
            if number < _FULL_REPORTS and failure.detail:
                click.echo(failure.detail[-6000:], err=True)
        self._failures.clear()
