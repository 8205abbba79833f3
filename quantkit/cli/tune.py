"""`quantkit tune`: finds the fastest kernels for a model's shapes on this machine's GPUs."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from quantkit.cli.options import device_options
from quantkit.cli.progress import progress_bar
from quantkit.cli.terminal import printable

if TYPE_CHECKING:
    from quantkit.kernels.tuning.results import Result


@click.command("tune")
@click.argument("model")
@click.option("--again", is_flag=True, help="Also time the shapes that have been tuned before.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@device_options
def command(model: str, again: bool, as_json: bool, device: str, backend: str) -> None:
    """Find the fastest GPU kernels for a model's shapes, and keep them for later runs.

    It reads only the model's headers. Each candidate is checked against the CPU. An interrupted command goes
    on from what the cache holds.
    """
    from quantkit.runtime.tuning import gpus_to_tune, tune
    from quantkit.sources.preview import preview

    choices, found = gpus_to_tune(device, backend), {}
    with progress_bar("Reading headers") as advance:
        file = preview(model, advance)
    if isinstance(file, dict):
        raise click.UsageError(printable(f"{model} has several files. Choose one, as in {model}:Q4_K_M."))
    for choice in choices:
        with progress_bar(f"Tuning {choice.device}") as advance:
            results = tune(file, choice, advance, again=again)
        found[choice.device] = list(map(asdict, results))
        if not as_json:
            _show(str(choice.open_gpu().gpu), results, may_take_triton=backend != "cuda")
    if as_json:
        click.echo(json.dumps(found))


def _show(gpu: str, results: "list[Result]", *, may_take_triton: bool) -> None:
    def time_text(seconds: float | None) -> str:
        return f"{'-':>13}" if seconds is None else f"{seconds * 1e6:>10,.1f} us"

    width = max((len(result.case) for result in results), default=0)
    click.echo(f"{printable(gpu)}\n{'Case':<{width}}{'Default':>13}{'Tuned':>13}")
    for result in results:
        choices, seconds = result.best(may_take_triton=may_take_triton) or (None, None)
        notes = "  by Triton" * bool(choices and choices.triton)
        notes += "  cut short by a lack of GPU memory" * (not result.is_complete)
        click.echo(f"{result.case:<{width}}{time_text(result.default_seconds)}{time_text(seconds)}{notes}")
        for failure in result.failures:
            click.echo(printable(f"  Left out: {failure}."))
    tried, won = sum(result.tried for result in results), sum(bool(result.winners) for result in results)
    click.echo(f"{tried:,} candidates were tried. {won:,} of {len(results):,} cases have a faster one.")
