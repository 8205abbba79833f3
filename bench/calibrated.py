"""KL divergence against file size: `quantize --calibration` beside llama-quantize with importance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from bench.common import COUNT, FILE, QUANTKIT, plot_option, print_table, threads_option
from bench.peer import Figures, Peer, programs_option, results_option, shown, state

_PEER = "llama-quantize"
# For each method: whether it chooses the types, and whether it compensates errors.
_METHODS = {"both": (True, True), "types": (True, False), "rounding": (False, True)}
_LABELS = {
    _PEER: "llama-quantize with importance",
    "rounding": "quantkit, compensated rounding alone",
    "types": "quantkit, chosen types alone",
    "both": "quantkit, both",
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
    methods: Sequence[str]
    again: bool

    def points(self, model: Path, recipe: str) -> Iterator[Point]:
        """The peer's comes first, and its time includes llama-imatrix."""
        importance, measuring = self.peer.importance(model, self.calibration, self.calibration_chunks)
        theirs, rounding = self.peer.quantized(model, recipe, importance)
        cost = {kind: measuring[kind] + rounding[kind] for kind in ("wall", "cpu")}
        cost |= {"memory": max(measuring["memory"], rounding["memory"]), "said": ""}
        yield self._scored(model, recipe, _PEER, theirs, cost)
        for method in self.methods:
            sized, compensated = _METHODS[method]
            options = ["--target-size", theirs.stat().st_size] if sized else ["--type", recipe]
            options += [] if compensated else ["--no-compensation"]
            yield self._scored(model, recipe, method, *self._ours(model, options))

    def _ours(self, model: Path, options: Sequence[object]) -> tuple[Path, Figures]:
        options = [*options, "--calibration", self.calibration, "--chunks", self.calibration_chunks]
        target = self.peer.folder / f"ours-{state(model, *options)}.gguf"
        command = [*QUANTKIT, "quantize", model, "-o", target, "-t", self.peer.threads, "--device", "cpu"]
        cache = str(self.peer.folder / "cache")  # so that the first run pays for all that it needs
        return target, self.peer.timed([*command, *options], target, self.again, QUANTKIT_CACHE=cache)

    def _scored(self, model: Path, recipe: str, method: str, file: Path, cost: Figures) -> Point:
        found = [self.peer.divergence(file, model, text, self.chunks) for text in self.texts]
        click.echo(f"{model.stem} {recipe}, {method}: {', '.join(map(shown, found))}", err=True)
        return Point(model.stem, recipe, method, file.stat().st_size, cost, found)


def _row(point: Point, peer: Point) -> list[object]:
    row: list[object] = [point.model, point.recipe, point.method, f"{point.size / 1e6:,.1f}"]
    for own, other in zip(point.divergences, peer.divergences, strict=True):
        compares = own and other and point is not peer
        row += [shown(own), f"{100 * (own['kl'] / other['kl'] - 1):+.0f} %" if compares else ""]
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
            for (method, label), marker in zip(_LABELS.items(), "s^vo", strict=True):
                own = [p for p in points if (p.model, p.method) == (model, method) and p.divergences[index]]
                if pairs := sorted((p.size / 1e6, p.divergences[index]["kl"]) for p in own):
                    axes.plot(*zip(*pairs, strict=True), marker=marker, label=label)
            axes.set(title=f"{model}, {text.name}", xlabel="File size, MB", ylabel="Mean KL divergence")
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
@click.option("--calibration", type=FILE, required=True, help="Both sides calibrate on it.")
@click.option("--calibration-chunks", type=COUNT, default=32, help="Of 512 tokens.")
@click.option("-f", "texts", type=FILE, multiple=True, required=True, help="A text to score on. Repeatable.")
@click.option("--chunks", type=COUNT, default=16, help="The most of each such text.")
@click.option("--method", "methods", type=click.Choice(list(_METHODS)), multiple=True, default=list(_METHODS))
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
    """Compare files of equal size by llama-perplexity. Needs Linux."""
    results.mkdir(parents=True, exist_ok=True)
    comparison = Comparison(Peer(programs, results.resolve(), threads), **options)
    groups = [list(comparison.points(model, one)) for model, recipes in cases for one in recipes.split(",")]
    scores = [heading for text in comparison.texts for heading in (f"KL, {text.name}", "Change")]
    headings = ["Model", "Size of", "Method", "MB", *scores, "Wall, s", "CPU, s", "Memory, GB"]
    print_table(headings, [_row(point, group[0]) for group in groups for point in group])
    click.echo("\n* With the sensitivities that an earlier run measured.")
    if plot:
        _plot([point for group in groups for point in group], comparison.texts, plot)


if __name__ == "__main__":
    main()
