"""`quantkit doctor`"""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quantkit.cli.progress import progress_bar
from quantkit.cli.terminal import printable
from quantkit.errors import ArgumentError, DeviceError
from quantkit.files import atomic_path, cache_folder, check_replaceable

if TYPE_CHECKING:
    from quantkit.kernels.cuda.compile_all import Tally
    from quantkit.kernels.diagnosis import Diagnosis
    from quantkit.reference.types import GGMLType

_LABELS = {"driver_cuda": "driver for CUDA", "nvrtc": "NVRTC", "python": "Python"}
_REPORT = "quantkit-report.json"


@click.command("doctor")
@click.option(
    "--compile-for",
    "lists",
    metavar="CAPABILITIES",
    multiple=True,
    help="Also compile every CUDA kernel into the cache, for such as 70,7.5,sm_90 or all. Needs no GPU.",
)
@click.option(
    "--type",
    "type_names",
    metavar="TYPE",
    multiple=True,
    help="Check the GPU kernels of only this type, which compiles far fewer. Repeatable.",
)
@click.option(
    "--report",
    metavar="[FILE]",
    type=click.Path(path_type=Path),
    is_flag=False,
    flag_value=_REPORT,
    help=f"Also write the checks and some timings for a bug report, with nothing private.  [FILE: {_REPORT}]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(lists: tuple[str, ...], type_names: tuple[str, ...], report: Path | None, as_json: bool) -> None:
    """Show which backends work here, and how to fix the others.

    Exits with 1 if a backend crashes or gives wrong values, or if a kernel does not compile. A missing GPU or
    package is no failure.
    """
    from quantkit.kernels.cuda.compile_all import compile_all
    from quantkit.kernels.diagnosis import diagnose
    from quantkit.notices import each_notice_once
    from quantkit.runtime.devices.gpu.samples import sample_trials

    click.get_current_context().with_resource(each_notice_once())  # every child process gives the same ones
    capabilities, trials = _capabilities(lists), sample_trials(_types(type_names))
    if report:
        _check_report_path(report)
    with progress_bar("Checking") as advance:
        found = diagnose(trials, advance)
    if not as_json:
        _show(_report(found))
    with progress_bar("Compiling") as advance:
        compiled = compile_all(capabilities, advance) if capabilities else {}
    if as_json:
        click.echo(json.dumps(_summary(found, compiled)))
    elif compiled:
        _show(_compile_report(compiled))
    if report:
        from quantkit.evaluate.bug_report import bug_report

        with progress_bar("Timing") as advance:
            content = bug_report(found, compiled, trials, advance)
        with atomic_path(report) as partial:
            partial.write_text(json.dumps(content, indent=1) + "\n", "utf-8")
        click.echo(printable(f"Wrote {report}, which you can read and attach to a bug report."), err=True)

    failures = [
        f"the {name} backend failed" + (f" on {check.device}" if check.device else "")
        for name, checks in found.backends.items()
        for check in checks
        if check.status in ("failed", "limited")
    ]
    for number, tally in compiled.items():
        if tally.failures:
            first, *others = tally.failures
            more = f" and {len(others):,} more" if others else ""
            failures.append(f"{first}{more} did not compile for sm_{number}")
    if failures:
        raise DeviceError(f"Not everything works: {'; '.join(failures)}. The report has the remedies.")


def _check_report_path(path: Path) -> None:
    """Before the checks, which may take minutes. The suffix keeps a model from being overwritten."""
    if path.suffix.lower() != ".json":
        raise click.BadParameter("Give the name of a .json file to write, or none.", param_hint="--report")
    check_replaceable(path)
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ArgumentError(f"Cannot write {path}. Give --report a file in a folder that you can write to.")


def _types(names: tuple[str, ...]) -> "list[GGMLType]":
    from quantkit.kernels.gpu.matrix import GPU_TYPES
    from quantkit.reference.types import type_named

    types = [type_named(name) for name in names or ["Q4_K"]]
    if strays := [kind.name for kind in types if kind not in GPU_TYPES]:
        raise click.BadParameter(f"{strays[0]} reaches a GPU as F32. Give that.", param_hint="--type")
    return list(dict.fromkeys(types if names else [*types, *GPU_TYPES]))


def _capabilities(lists: tuple[str, ...]) -> list[int]:
    """Each is checked to have its NVRTC, before any work."""
    from quantkit.kernels.cuda import catalog
    from quantkit.kernels.gpu import nvrtc

    numbers: list[int] = []
    try:
        for word in (word.strip() for words in lists for word in words.split(",")):
            if word.lower() == "all":
                numbers += catalog.CAPABILITIES
            elif number := nvrtc.parse_capability(word):
                numbers.append(number)
            else:
                raise ArgumentError(f"{word!r} is not a capability. Write such as 75, 7.5, sm_75 or all.")
        for number in numbers:
            nvrtc.cubin_compiler(number)
    except ArgumentError as error:
        raise click.BadParameter(printable(str(error)), param_hint="--compile-for") from error
    return sorted(set(numbers))


def _show(rows: Iterator[tuple[str, str]]) -> None:
    for label, text in rows:
        click.echo(printable(f"{label:<11}{text}".rstrip()))


def _report(found: "Diagnosis") -> Iterator[tuple[str, str]]:
    cpu = found.cpu
    yield "CPU", f"{cpu.name}; {cpu.cores} usable cores, {cpu.threads} threads in all"
    yield "Features", " ".join(cpu.features) or "none in use"
    yield "Kernels", cpu.kernels or "unknown"
    yield "Memory", _memory(cpu.free_bytes, cpu.memory_bytes)
    for gpu in found.gpus:
        memory = _memory(gpu.free_bytes, gpu.memory_bytes)
        yield "GPU", f"{gpu.device}: {gpu.name}, capability {gpu.capability}, {memory}"
    if not found.gpus:
        yield "GPU", "none"
    labelled = {_LABELS.get(name, name): version for name, version in found.versions.items()}
    yield "Versions", "; ".join(f"{name} {version}" for name, version in labelled.items() if version)
    if absent := [name for name, version in labelled.items() if not version]:
        yield "Absent", "; ".join(absent)
    yield "Cache", str(cache_folder())
    yield "", ""
    for name, checks in found.backends.items():
        for check in checks:
            place = f" on {check.device}" if check.device not in (None, "cpu") else ""
            yield name, f"{check.status}{place}: {check.detail}"


def _compile_report(compiled: dict[int, "Tally"]) -> Iterator[tuple[str, str]]:
    yield "", ""
    for number, tally in compiled.items():
        yield (
            f"sm_{number}",
            f"{tally.ok:,} kernels compiled, {len(tally.failures):,} failed ({tally.compiler})",
        )
        yield from (("", message) for message in tally.failures.values())


def _memory(free: int | None, total: int | None) -> str:
    if free is None or total is None:
        return "memory unknown"
    return f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"


def _summary(found: "Diagnosis", compiled: dict[int, "Tally"]) -> dict[str, Any]:
    backends = {
        name: {
            "ok": any(check.status in ("works", "limited") for check in checks),
            "checks": list(map(asdict, checks)),
        }
        for name, checks in found.backends.items()
    }
    return asdict(found) | {
        "cache": str(cache_folder()),
        "backends": backends,
        "compiled": {number: {"ok": t.ok, "failed": len(t.failures)} for number, t in compiled.items()},
        "compile_errors": {number: t.failures for number, t in compiled.items() if t.failures},
    }
