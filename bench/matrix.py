"""Checks and prints the GPU kernels' correctness matrix: type x operation x backend x capability."""

import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from operator import methodcaller

import click

from bench.common import COUNT, print_table
from quantkit.kernels.cuda.catalog import OPERATIONS, model_kernels
from quantkit.kernels.gpu.matrix import GPU_TYPES
from tests.gpu.cards import NoSuchCardError
from tests.gpu.cells import CAPABILITIES, Cell, RecurrentCell
from tests.gpu.compiled import RECURRENT, check_compiled

STEPS = {
    "compile": ("C", methodcaller("compile")),
    "emulate": ("E", methodcaller("emulate")),
    "hardware": ("H", methodcaller("run_on_hardware")),
}
LEGEND = "H ran on hardware, E was emulated, C was only compiled, X failed, and - was not checked."


def check_cells(cells: Sequence[Cell], steps: Sequence[str]) -> dict[Cell, str]:
    """Give the letter of the strongest check that each cell passed, or X."""
    marks = dict.fromkeys(cells, "-")
    for cell, (name, (letter, step)) in itertools.product(cells, STEPS.items()):
        if name in steps and marks[cell] != "X":
            try:
                step(cell)
                marks[cell] = letter
            except NoSuchCardError:
                pass
            except Exception as error:  # the rest of the matrix is still wanted
                click.echo(f"{cell} failed to {name}: {type(error).__name__}: {str(error)[:2000]}", err=True)
                marks[cell] = "X"
    return marks


def check_model_kernels(capability: int) -> bool:
    passed = True
    for kernel in (kernel for kernel in model_kernels(capability) if kernel.name not in RECURRENT):
        try:
            check_compiled(kernel, capability)
        except Exception as error:
            click.echo(f"{kernel} failed to compile for {capability}: {error}", err=True)
            passed = False
    return passed


def print_backend(backend: str, marks: dict[Cell, str]) -> None:
    """Types with the same marks share a row."""
    cells = [cell for cell in marks if cell.backend == backend]
    found = {(cell.type_name, cell.operation, cell.capability): marks[cell] for cell in cells}
    types, operations, capabilities = (
        list(dict.fromkeys(getattr(cell, name) for cell in cells))
        for name in ("type_name", "operation", "capability")
    )
    rows: dict[tuple[str, ...], list[str]] = {}
    for name in types:
        row = tuple(" ".join(found[name, op, c] for c in capabilities) for op in operations)
        rows.setdefault(row, []).append(name)
    click.echo(f"\n{backend}, for capabilities {' '.join(f'{c / 10:.1f}' for c in capabilities)}:\n")
    print_table(["Types", *operations], [[", ".join(names), *row] for row, names in rows.items()])


def _several(name: str, choices: Sequence[object], text: str) -> click.Option:
    kind = click.Choice(choices, case_sensitive=False)
    return click.Option(
        [name, f"{name[2:]}s"], type=kind, multiple=True, default=choices, help=f"{text} Repeatable."
    )


@click.command(
    params=[
        _several("--backend", list(CAPABILITIES), "All by default."),
        _several("--type", [ggml_type.name for ggml_type in GPU_TYPES], "All by default."),
        _several("--operation", (*OPERATIONS, *RECURRENT), "All by default."),
    ]
)
@click.option(
    "--capability", "capabilities", type=click.IntRange(61), multiple=True, help="Such as 75. Repeatable."
)
@click.option(
    "--step",
    "steps",
    type=click.Choice(list(STEPS)),
    multiple=True,
    default=["compile", "emulate"],
    help="compile and emulate by default. Repeatable.",
)
@click.option("-j", "--jobs", type=COUNT, default=os.cpu_count() or 1, help="Processes.")
def main(
    backends: Sequence[str],
    types: Sequence[str],
    operations: Sequence[str],
    capabilities: Sequence[int],
    steps: Sequence[str],
    jobs: int,
) -> None:
    """Check every GPU kernel against the reference, and exit 1 if any fails."""
    wanted = {b: [c for c in capabilities or CAPABILITIES[b] if c >= CAPABILITIES[b][0]] for b in backends}
    if not any(wanted.values()):
        raise click.UsageError("Triton needs a capability of 80 or more.")
    tasks = [
        [
            Cell(backend, name, operation, capability)
            for operation in operations
            if operation in OPERATIONS
            for capability in wanted[backend]
        ]
        for backend in backends
        for name in types
    ]
    recurrent = RecurrentCell.all_for(wanted.get("cuda", []))
    tasks += [[cell for cell in recurrent if cell.operation == operation] for operation in operations]
    tasks = [cells for cells in tasks if cells]
    marks: dict[Cell, str] = {}
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        others = pool.map(check_model_kernels, wanted.get("cuda", []) if "compile" in steps else [])
        for number, result in enumerate(pool.map(partial(check_cells, steps=steps), tasks), start=1):
            marks |= result
            click.echo(f"{number} of {len(tasks)} rows checked", err=True)
        others_compiled = list(others)
    click.echo(LEGEND)
    for backend in backends:
        for kind in (Cell, RecurrentCell):
            if own := {
                cell: mark for cell, mark in marks.items() if (type(cell), cell.backend) == (kind, backend)
            }:
                print_backend(backend, own)
    if others_compiled:
        click.echo(
            f"\nOther kernels compiled for {sum(others_compiled)} of {len(others_compiled)} capabilities."
        )
    if "X" in marks.values() or not all(others_compiled):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
