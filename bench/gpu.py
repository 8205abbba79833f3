"""Checks and times everything that needs a GPU, in one run of bounded length and with no network."""

import os
import platform
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata

import click

from bench.common import COUNT
from bench.gpu_attention import time_attention
from bench.gpu_checks import check_matrix, run_tests
from bench.gpu_generation import time_host, time_offloading
from bench.gpu_run import VERDICTS, Card, Run, probe
from bench.gpu_sanitizer import run_sanitizer
from bench.gpu_speed import time_kernels, time_model
from bench.workers import Child, CutOff, Failure, run_tasks
from quantkit.kernels.gpu.matrix import GPU_TYPES


@dataclass(frozen=True)
class Part:
    title: str
    share: int
    perform: Callable[[Run, float], None]
    """Is given the `time.monotonic()` at which to stop."""


PARTS = {
    "matrix": Part("Kernel matrix", 30, check_matrix),
    "tests": Part("Whole-model tests", 15, run_tests),
    "sanitizer": Part("compute-sanitizer", 15, run_sanitizer),
    "kernels": Part("Kernel speed", 25, time_kernels),
    "attention": Part("Attention speed", 8, time_attention),
    "model": Part("Model speed", 15, time_model),
    "host": Part("Generation loops", 8, time_host),
    "offload": Part("Streaming and the cache of experts", 20, time_offloading),
}
BACKENDS = ("cuda", "triton")
# The most used come first, in case time runs out. The first six are also the sanitizer's sample.
TYPES = list(dict.fromkeys(["Q4_K", "Q4_0", "Q6_K", "Q8_0", "IQ2_XXS", "F16", *(t.name for t in GPU_TYPES)]))

_PROBE_SECONDS = 60


def _several(name: str, choices: Sequence[str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    kind = click.Choice(choices, case_sensitive=False)
    return click.option(name, f"{name[2:]}s", type=kind, multiple=True, help="All by default. Repeatable.")


@click.command()
@click.option("--seconds", type=COUNT, default=540, show_default=True, help="The time for the whole run.")
@_several("--part", list(PARTS))
@_several("--backend", BACKENDS)
@_several("--type", TYPES)
@click.option(
    "--emulate", is_flag=True, help="Try this script with no GPU, at toy sizes, by default on Q4_K."
)
def main(
    seconds: int, parts: Sequence[str], backends: Sequence[str], types: Sequence[str], emulate: bool
) -> None:
    """Check and time the kernels on the first GPU, print Markdown, and exit 1 if a check fails.

    Each part gets a share of the time that is left. What does not fit is reported as cut off, and is no
    failure. --type narrows the parts matrix, sanitizer and kernels. CUDA_VISIBLE_DEVICES picks another GPU.
    """
    end = time.monotonic() + seconds
    chosen = [part for name, part in PARTS.items() if name in (parts or PARTS)]
    if types and parts and not {"matrix", "sanitizer", "kernels"} & set(parts):
        raise click.UsageError("--type narrows only the parts matrix, sanitizer and kernels. Leave it out.")
    card = _find_card(emulate, min(end, time.monotonic() + _PROBE_SECONDS))
    no_triton = card.refusals.get(("triton", card.capability))
    if no_triton and "triton" in backends:
        raise click.ClickException(no_triton)
    usable = [name for name in BACKENDS if name in (backends or BACKENDS[: 1 if no_triton else 2])]
    run = Run(card, usable, list(dict.fromkeys(types)) or (TYPES[:1] if emulate else TYPES))
    _print_header(run)
    if no_triton and not backends:
        run.note(f"Skipped the triton backend: {no_triton}")
    summary = []
    for number, part in enumerate(chosen):
        start, run.counts = time.monotonic(), Counter()
        run.heading(part.title)
        part.perform(run, start + (end - start) * part.share / sum(later.share for later in chosen[number:]))
        run.explain_failures()
        summary.append((part.title, run.counts, time.monotonic() - start))
    run.heading("Summary")
    run.table("Part", *map(str.capitalize, VERDICTS), "Seconds")
    for title, counts, taken in summary:
        run.row(title, *(counts[verdict] for verdict in VERDICTS), f"{taken:.0f}")
    if any(counts["cut off"] for _, counts, _ in summary):
        run.note("Some work was cut off. Give it more time with --part or --seconds.")
    if any(counts["failed"] for _, counts, _ in summary):
        raise SystemExit(1)


def _find_card(emulate: bool, deadline: float) -> Card:
    if os.environ.get("QUANTKIT_CUDA_CAPABILITY", "").strip():
        raise click.ClickException("QUANTKIT_CUDA_CAPABILITY is set, and this script chooses it. Unset it.")
    [card] = run_tasks([partial(probe, emulate)], deadline)
    if isinstance(card, CutOff):
        raise click.ClickException("The GPU did not answer in time. Check nvidia-smi, or raise --seconds.")
    if isinstance(card, Failure):
        advice = "" if emulate else " To try this script with no GPU, add --emulate."
        raise click.ClickException(card.cause + advice)
    assert isinstance(card, Card)
    return card


def _print_header(run: Run) -> None:
    card, versions = run.card, [f"Python {platform.python_version()}"]
    for package in ("numpy", "triton", "torch"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    click.echo(f"# {card.name}, capability {card.capability / 10:.1f}, {card.memory / 2**30:.0f} GiB")
    if card.emulated:
        run.note("**EMULATED on the CPU at toy sizes. No figure below is a measurement of any GPU.**")
    else:
        driver = _said(r"^\d+\.[\d.]+", "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        sanitizer = _said(r"(?<=Version )[\d.]+", "compute-sanitizer", "--version")
        versions = [f"driver {driver}", *versions, f"compute-sanitizer {sanitizer}"]
    run.note(f"Versions: {', '.join([card.software, *versions])}. Up to {card.jobs} processes at once.")


def _said(pattern: str, *command: str) -> str:
    with suppress(OSError), Child(command) as child:
        child.wait(time.monotonic() + 5)
        if found := re.search(pattern, child.output()):
            return found[0]
    return "not found"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding ends the workers
    main()
