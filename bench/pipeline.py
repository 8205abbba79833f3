"""A model's memory and speed in one process, and over two and three ranks on this machine. Needs Linux."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click
import psutil

from bench.common import COUNT, FILE, QUANTKIT, print_table
from bench.standard_models import granite, smollm


def _launcher(ranks: int) -> list[str]:
    if ranks == 1:
        return list(QUANTKIT)
    options = (
        f"--nproc-per-node {ranks} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    )
    return [sys.executable, "-m", "torch.distributed.run", *options.split(), *QUANTKIT[1:]]


def _held_bytes(process: psutil.Process, model: Path) -> int:
    """Anonymous memory, and the resident pages of the model's file."""
    maps = process.memory_maps()
    return int(sum(each.rss if each.path == str(model.resolve()) else each.anonymous for each in maps))


def _row(model: Path, ranks: int, options: Sequence[object]) -> list[object]:
    command = [*_launcher(ranks), "bench", str(model), *map(str, options), "--device", "cpu", "--json"]
    peaks: dict[int, int] = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        while run.poll() is None:
            with suppress(psutil.Error):  # one has just ended
                for process in psutil.Process(run.pid).children() if ranks > 1 else [psutil.Process(run.pid)]:
                    peaks[process.pid] = max(peaks.get(process.pid, 0), _held_bytes(process, model))
            time.sleep(0.5)
        if run.returncode:
            raise click.ClickException(f"{' '.join(command)} failed.")
        speeds = json.loads(run.communicate()[0])
    sizes = ", ".join(f"{peak / 2**20:,.0f}" for peak in peaks.values())
    return [model.stem, ranks, sizes, *(f"{speed:,.0f}" for speed in speeds.values())]


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, type=FILE)
@click.option("-p", "prompt", type=COUNT, default=2048, help="Tokens in the prompt.")
@click.option("-t", "--threads", type=COUNT, default=1, help="Of each rank.")
@click.option("-r", "repetitions", type=COUNT, default=2)
def main(models: Sequence[Path], prompt: int, threads: int, repetitions: int) -> None:
    """Run `quantkit bench` on MODELS, by default SmolLM2 and granite."""
    options = ["-p", prompt, "-n", 32, "-t", threads, "-r", repetitions]
    paths = models or [smollm("Q8_0"), granite("Q8_0")]
    rows = [_row(path, ranks, options) for path in paths for ranks in (1, 2, 3)]
    print_table(["Model", "Ranks", "Peak of each, MiB", "Prompt, tokens/s", "Decode, tokens/s"], rows)


if __name__ == "__main__":
    main()
