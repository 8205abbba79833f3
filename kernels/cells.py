"""Runs the checks on this machine's backends. A cell is a backend on a device, a type and an operation."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import product
from typing import NamedTuple

from quantkit.errors import DeviceError
from quantkit.kernels.backends import Choice
from quantkit.kernels.checks import CHECKS
from quantkit.kernels.common.isolation import Worker, run_apart
from quantkit.kernels.gpu.gpu import open_driver
from quantkit.kernels.gpu.matrix import GPU_TYPES
from quantkit.kernels.harness import cpu_backend, gpu_backend
from quantkit.reference.types import GGMLType, type_named

_CELL_SECONDS = 600  # most of it to compile


class Cell(NamedTuple):
    choice: Choice
    type_name: str
    operation: str

    def __str__(self) -> str:
        return f"{self.type_name} {self.operation} of {self.choice.backend} on {self.choice.device}"

    def check(self) -> None:
        """The CPU has kernels for weights as the file has them, and for reordered ones."""
        if self.choice.ordinal is None:
            backends = [cpu_backend(tiled=False), cpu_backend(tiled=True)]
        else:
            backends = [gpu_backend(self.choice.backend, self.choice.ordinal)]
        for backend in backends:
            for check in CHECKS[self.operation]:
                check(backend, type_named(self.type_name))


def choices_here(backends: Iterable[str]) -> tuple[list[Choice], dict[str, str]]:
    """Each backend on each device where it runs, and the reason for each backend that runs on none."""
    choices, absent = [], {}
    for backend in backends:
        try:
            choices += [Choice("cpu")] if backend == "cpu" else run_apart(partial(_on_gpus, backend))
        except DeviceError as error:
            absent[backend] = str(error)
    return choices, absent


def _on_gpus(backend: str) -> list[Choice]:
    usable, refusals = [], []
    for ordinal in range(max(open_driver().device_count, 1)):
        try:
            Choice(backend, ordinal).open_gpu()
            usable.append(Choice(backend, ordinal))
        except DeviceError as error:
            refusals.append(error)
    if not usable:
        raise refusals[0]
    for refusal in refusals:
        logging.getLogger("quantkit").warning("Leaving out a GPU for %s. %s", backend, refusal)
    return usable


def cells_of(choices: Sequence[Choice], types: Sequence[GGMLType], operations: Sequence[str]) -> list[Cell]:
    """Other types reach a GPU as F32, and the CPU multiplies experts as it does any matrix."""
    return [
        Cell(choice, kind.name, operation)
        for choice, kind, operation in product(choices, types, operations)
        if (operation != "experts" if choice.ordinal is None else kind in GPU_TYPES)
    ]


def failures(cells: Sequence[Cell], advance: Callable[[int, int], None]) -> dict[Cell, str]:
    """Cells run in another process, which is replaced after a failure: a fault spoils CUDA for the rest."""
    failed: dict[Cell, str] = {}
    done = 0
    while done < len(cells):
        with closing(Worker()) as worker:
            for cell in cells[done:]:
                advance(done, len(cells))
                done += 1
                try:
                    worker.run(cell.check, _CELL_SECONDS)
                except DeviceError as error:
                    failed[cell] = str(error)[:500]
                    break
    return failed
