"""What the host does for each generated token on a GPU, beside what it did at an earlier commit."""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import click

from bench.common import COUNT, output_of, print_table
from tests.tiny_models import write_llama

_CHECKOUT = Path(__file__).resolve().parent.parent
_LOOPS = Path(__file__).with_name("gpu_host_loops.py").resolve()
_COLUMNS = {"launches": "Launches", "micros": "Host, µs", "up": "Bytes up", "down": "Bytes back"}


def _measured(checkout: Path, model: Path, real: bool) -> dict[str, dict[str, float]]:
    """A Python that is started in a checkout imports that one."""
    program = f"import runpy; runpy.run_path({str(_LOOPS)!r}, run_name='__main__')"
    command = [sys.executable, "-c", program, str(model), "real" if real else "fake"]
    done = subprocess.run(command, cwd=checkout, stdout=subprocess.PIPE)
    if done.returncode:
        raise click.ClickException(f"The run in {checkout} failed.")
    results: dict[str, dict[str, float]] = json.loads(done.stdout)
    return results


def _checked_out(commit: str, folder: Path) -> Path:
    output_of("git", "-C", _CHECKOUT, "archive", "-o", archive := folder / "earlier.tar", commit)
    with tarfile.open(archive) as files:
        files.extractall(folder / "earlier", filter="data")
    return folder / "earlier"


def _shown(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@click.command()
@click.option("--against", default="86a27bd", show_default=True, help="The earlier commit.")
@click.option("--layers", type=COUNT, default=32, show_default=True)
@click.option("--vocabulary", type=click.IntRange(min=300), default=32000, show_default=True)
@click.option("--real", is_flag=True, help="Use the first GPU, and not the fake driver.")
@click.option("--alone", is_flag=True, help="Leave the earlier commit out, which needs git and its history.")
def main(against: str, layers: int, vocabulary: int, real: bool, alone: bool) -> None:
    """Print launches, host time and bytes copied for each token, before and now.

    The model is a narrow Q4_0 llama, since the host's work does not depend on its width. A graph is one
    launch. Time is that of the CPU outside the driver. On the fake driver no kernel computes.
    """
    with tempfile.TemporaryDirectory() as folder:
        shape: dict[str, Any] = {
            "layers": layers,
            "width": 64,
            "ffn": 64,
            "heads": 2,
            "kv_heads": 1,
            "key_length": 32,
        }
        model = write_llama(
            Path(folder, "m.gguf"),
            **shape,
            vocab=vocabulary,
            context_length=8192,
            types="Q4_0",
            tied_output=True,
        )
        before = None if alone else _measured(_checked_out(against, Path(folder)), model, real)
        now = _measured(_CHECKOUT, model, real)
    columns, place = (
        _COLUMNS | ({"wall": "In all, µs"} if real else {}),
        "the GPU" if real else "the fake driver",
    )
    if not before:
        click.echo(f"For each token on {place}:\n")
        rows = [[*case.split(), *(_shown(new[name]) for name in columns)] for case, new in now.items()]
        print_table(["Rows", "Sampling", *columns.values()], rows)
        return
    click.echo(f"For each token on {place}: at {against}, and now.\n")
    rows = []
    for case, new in now.items():
        old = before[case]
        ratios = [new[name] / old[name] for name in ("launches", "micros")]
        ratios.append((new["up"] + new["down"]) / (old["up"] + old["down"]))
        cells = [f"{_shown(old[name])} → {_shown(new[name])}" for name in columns]
        rows.append([*case.split(), *cells, ", ".join(f"{ratio:.2g}" for ratio in ratios)])
    print_table(["Rows", "Sampling", *columns.values(), "Ratios: launches, time, bytes"], rows)


if __name__ == "__main__":
    main()
