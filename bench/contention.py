"""Speed beside llama.cpp while other processes keep some of the cores busy."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import click

from bench.common import COUNT, FILE, print_table, threads_option
from bench.models import HEADINGS, Race, llama_bench_option
from bench.standard_models import smollm


@click.command(context_settings={"show_default": True})
@click.argument("model", type=FILE, required=False)
@llama_bench_option
@click.option("--rounds", type=COUNT, default=3, help="Launches of each program.")
@threads_option
def main(model: Path | None, program: str, rounds: int, threads: int) -> None:
    """Time MODEL, by default SmolLM2, with none, half and all of its cores shared with a spinning process."""
    race = Race(program, model or smollm("Q8_0"), ("-p", 256, "-n", 32, "-t", threads, "-r", 1), rounds)
    rows = []
    for busy in sorted({0, threads // 2, threads}):
        with ExitStack() as spinners:
            for _ in range(busy):
                spinner = spinners.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
                spinners.callback(spinner.kill)
            rows += [[busy, *row[2:]] for row in race.rows([0])]
    print_table(["Busy cores", *HEADINGS[2:]], rows)


if __name__ == "__main__":
    main()
