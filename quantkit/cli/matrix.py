"""`quantkit matrix`"""

import json

import click

from quantkit.cli.progress import progress_bar
from quantkit.cli.terminal import printable
from quantkit.errors import DeviceError

_OPERATIONS = ("dequantize", "gather", "gemv", "gemm", "experts")


@click.command("matrix")
@click.option(
    "--backend",
    "backends",
    type=click.Choice(["cpu", "cuda", "triton"], case_sensitive=False),
    multiple=True,
    help="Repeatable.  [default: all that run here]",
)
@click.option("--type", "type_names", metavar="TYPE", multiple=True, help="Repeatable.  [default: all]")
@click.option(
    "--operation",
    "operations",
    type=click.Choice(_OPERATIONS, case_sensitive=False),
    multiple=True,
    help="Repeatable.  [default: all]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(
    backends: tuple[str, ...], type_names: tuple[str, ...], operations: tuple[str, ...], as_json: bool
) -> None:
    """Check this machine's kernels against the reference, for every type and operation.

    The first run compiles them, which takes minutes. Exits with 1 if any is wrong.
    """
    from quantkit.kernels.cells import cells_of, choices_here, failures
    from quantkit.reference.types import ALL_TYPES, type_named

    types = list(dict.fromkeys(map(type_named, type_names))) or ALL_TYPES
    choices, absent = choices_here(dict.fromkeys(backends or ("cpu", "cuda", "triton")))
    if backends and absent:
        raise DeviceError(" ".join(dict.fromkeys(absent.values())))
    if not (cells := cells_of(choices, types, list(dict.fromkeys(operations or _OPERATIONS)))):
        raise click.UsageError("No backend here has such a kernel. Leave out --type or --operation.")
    with progress_bar("Checking") as advance:
        failed = failures(cells, advance)
    if as_json:
        records = [
            {
                "backend": cell.choice.backend,
                "device": cell.choice.device,
                "type": cell.type_name,
                "operation": cell.operation,
                "error": failed.get(cell),
            }
            for cell in cells
        ]
        click.echo(json.dumps({"cells": records, "unavailable": absent}, indent=2))
    else:
        marks = {cell: "FAILED" if cell in failed else "ok" for cell in cells}
        for choice in dict.fromkeys(cell.choice for cell in cells):
            own = {(cell.type_name, cell.operation): marks[cell] for cell in cells if cell.choice == choice}
            _show(f"{choice.backend} on {choice.device}", own)
        for cell, why in failed.items():
            click.echo(printable(f"{cell}: {why}"))
        for backend, why in absent.items():
            click.echo(printable(f"{backend} was not checked. {why}"))
        click.echo(f"{len(cells) - len(failed)} of {len(cells)} cells match the reference.")
    if failed:
        raise SystemExit(1)


def _show(title: str, marks: dict[tuple[str, str], str]) -> None:
    types, operations = (list(dict.fromkeys(names)) for names in zip(*marks, strict=True))
    rows = [[title, *operations], *([name, *(marks[name, one] for one in operations)] for name in types)]
    for first, *rest in rows:
        click.echo(f"{first:18}{''.join(f'{mark:12}' for mark in rest)}".rstrip())
    click.echo()
