"""What the scripts share: where models are kept, how programs are run and how results are shown."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import click
import psutil

MODEL_FOLDER = Path(__file__).resolve().parent.parent / "build" / "bench-models"
QUANTKIT = (sys.executable, "-m", "quantkit")
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)

threads_option: Callable[[Callable[..., None]], Callable[..., None]] = click.option(
    "-t", "--threads", type=COUNT, default=psutil.cpu_count(logical=False) or 1, show_default=True
)
plot_option: Callable[[Callable[..., None]], Callable[..., None]] = click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="A PNG or SVG file to draw."
)


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
    )
    if done.returncode:
        raise click.ClickException(f"{' '.join(words)} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def median_and_spread(samples: Sequence[float], digits: int) -> str:
    return f"{statistics.median(samples):.{digits}f} ({min(samples):.{digits}f} to {max(samples):.{digits}f})"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, once every row is in, so that progress on stderr does not break the table up."""
    for row in [headings, ["---"] * len(headings), *rows]:
        click.echo(f"| {' | '.join(map(str, row))} |")
