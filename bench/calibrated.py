"""KL divergence against file size: `quantize --target-size` beside llama-quantize with importance."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from bench.common import COUNT, FILE, QUANTKIT, plot_option, print_table, threads_option
from bench.peer import Figures, Peer, programs_option, results_option, shown, state
from quantkit.checks import EFFORTS

_PEER = "llama-quantize"
_LABELS = {
    _PEER: "llama-quantize with importance",
    "low": "quantkit, low effort",
    "medium": "quantkit, default",
    "high": "quantkit, high effort",
}


@dataclass(frozen=True)
class Point:
    model: str
    recipe: str
    method: str
    size: int
    cost: Figures
    divergences: list[Figures]
    """One for each text."""


@dataclass(frozen=True)
class Comparison:
    peer: Peer
    calibration: Path
    calibration_chunks: int
    texts: Sequence[Path]
    chunks: int
    efforts: Sequence[str]
    again: bool

    def points(self, model: Path, recipe: str) -> Iterator[Point]:
        """The peer's comes first, and its time includes llama-imatrix."""
        importance, measuring = self.peer.importance(model, self.calibration, self.calibration_chunks)
        theirs, rounding = self.peer.quantized(model, recipe, importance)
        yield self._scored(model, recipe, _PEER, theirs, _in_turn(measuring, rounding))
        for effort in self.efforts:
            yield self._scored(model, recipe, effort, *self._ours(model, theirs.stat().st_size, effort))

    def _ours(self, model: Path, size: int, effort: str) -> tuple[Path, Figures]:
        """High effort is the default and then tuning, so it starts from the default's file."""
        target = self.peer.folder / f"ours-{state(model, size, effort, self.calibration_chunks)}.gguf"
        options = ["--chunks", self.calibration_chunks, "-t", self.peer.threads]
        if effort == "high":
            untuned, before = replace(self, again=False)._ours(model, size, "medium")
            command = [sys.executable, "-m", "bench.tuning", model, untuned, target]
            return target, _in_turn(before, self._timed([*command, *options], target))
        command = [*QUANTKIT, "quantize", model, "-o", target, "--target-size", size, "--effort", effort]
        return target, self._timed([*command, *options, "--device", "cpu"], target)

    def _timed(self, command: Sequence[object], target: Path) -> Figures:
        cache = str(self.peer.folder / "cache")  # so that the first run pays for all that it needs
        return self.peer.timed(command, target, self.again, QUANTKIT_CACHE=cache)

    def _scored(self, model: Path, recipe: str, method: str, file: Path, cost: Figures) -> Point:
        found = [self.peer.divergence(file, model, text, self.chunks) for text in self.texts]
        click.echo(f"{model.stem} {recipe}, {method}: {', '.join(map(shown, found))}", err=True)
        return Point(model.stem, recipe, method, file.stat().st_size, cost, found)


def _in_turn(first: Figures, second: Figures) -> Figures:
    cost = {kind: first[kind] + second[kind] for kind in ("wall", "cpu", "said")}
    return cost | {"memory": max(first["memory"], second["memory"])}


def _row(point: Point, peer: Point) -> list[object]:
    row: list[object] = [point.model, point.recipe, point.method, f"{point.size / 1e6:,.1f}"]
    for own, other in zip(point.divergences, peer.divergences, strict=True):
        compares = own and other and point is not peer
        row += [shown(own), f"{100 * (own['kl'] / other['kl'] - 1):+.0f} %" if compares else ""]
        row += [f"{max(own['chunks']):.4f}" if own else ""]
    mark = "*" if "measured before" in point.cost["said"] else ""
    seconds = [f"{point.cost[kind]:.0f}{mark}" for kind in ("wall", "cpu")]
    return [*row, *seconds, f"{point.cost['memory'] / 1e9:.2f}"]


def _plot(points: Sequence[Point], texts: Sequence[Path], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    models = list(dict.fromkeys(point.model for point in points))
    figure = Figure(figsize=(4.5 * len(texts), 3.2 * len(models) + 0.5), layout="constrained")
    for model, row in zip(models, figure.subplots(len(models), len(texts), squeeze=False), strict=True):
        for index, (text, axes) in enumerate(zip(texts, row, strict=True)):
            for (method, label), marker in zip(_LABELS.items(), "s^ov", strict=True):
                own = [p for p in points if (p.model, p.method) == (model, method) and p.divergences[index]]
                if pairs := sorted((p.size / 1e6, p.divergences[index]["kl"]) for p in own):
                    axes.plot(*zip(*pairs, strict=True), marker=marker, label=label)
            axes.set(title=f"{model}, {text.stem}", xlabel="File size, MB", ylabel="Mean KL divergence")
            axes.set_yscale("log")
            axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
            axes.yaxis.set_major_formatter("{x:g}")
            axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path)


@click.command(context_settings={"show_default": True})
@click.option(
    "--case",
    "cases",
    type=(FILE, str),
    multiple=True,
    required=True,
    metavar="MODEL RECIPES",
    help="A 16-bit GGUF file, and the recipes whose sizes to meet, with commas. Repeatable.",
)
@programs_option
@click.option("--calibration", type=FILE, required=True, help="The peer's text. quantkit gets none.")
@click.option("--calibration-chunks", type=COUNT, default=64, help="Of 512 tokens, on both sides.")
@click.option("-f", "texts", type=FILE, multiple=True, required=True, help="A text to score on. Repeatable.")
@click.option("--chunks", type=COUNT, default=8, help="The most of each such text.")
@click.option("--effort", "efforts", type=click.Choice(EFFORTS), multiple=True, default=EFFORTS[1:])
@plot_option
@results_option
@click.option("--again", is_flag=True, help="Make quantkit's files anew, as is needed after a change to it.")
@threads_option
def main(
    cases: Sequence[tuple[Path, str]],
    programs: Path,
    plot: Path | None,
    results: Path,
    threads: int,
    **options: Any,
) -> None:
    """Compare files of equal size by llama-perplexity. Needs Linux.

    A text is plain, or JSON Lines (.jsonl) of `text` and `messages`.
    """
    results.mkdir(parents=True, exist_ok=True)
    comparison = Comparison(Peer(programs, results.resolve(), threads), **options)
    groups = [list(comparison.points(model, one)) for model, recipes in cases for one in recipes.split(",")]
    scores = [
        heading for text in comparison.texts for heading in (f"KL, {text.stem}", "Change", "Worst chunk")
    ]
    headings = ["Model", "Size of", "Method", "MB", *scores, "Wall, s", "CPU, s", "Memory, GB"]
    print_table(headings, [_row(point, group[0]) for group in groups for point in group])
    click.echo("\n* With the text and the sensitivities of an earlier run.")
    if plot:
        _plot([point for group in groups for point in group], comparison.texts, plot)


if __name__ == "__main__":
    main()
