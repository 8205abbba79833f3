"""Time and memory of `quantkit inspect` beside the gguf package's reader. Needs Linux or macOS."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import click

from bench.common import COUNT, FILE, QUANTKIT, median_and_spread, print_table

VOCABULARY, LAYERS = 150_000, 80
WIDTHS = (256, 8192)


class Cost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int


def write_sparse_model(path: Path, width: int) -> None:
    """A real header over data that takes no room on disk."""
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"Ġw{index}" for index in range(VOCABULARY)])
    writer.add_token_types([int(gguf.TokenType.NORMAL)] * VOCABULARY)
    writer.add_token_merges([f"Ġw{index // 10} {index % 10}" for index in range(VOCABULARY)])
    rows = {"token_embd.weight": VOCABULARY}
    rows |= {f"blk.{layer}.part_{part}.weight": width for layer in range(LAYERS) for part in range(12)}
    q4_k, total = gguf.GGMLQuantizationType.Q4_K, 0
    for name, count in rows.items():
        shape = gguf.quant_shape_to_byte_shape((count, width), q4_k)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), q4_k)
        total += math.prod(shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + total)


def launch(command: Sequence[str]) -> Cost:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    seconds = time.perf_counter() - start
    if process.returncode:
        raise click.ClickException(f"{' '.join(command)} exited with {process.returncode}.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak)


def measure(model: Path, repetitions: int) -> list[list[object]]:
    commands = {
        "`inspect --tensors`": [*QUANTKIT, "inspect", "--tensors"],
        "`inspect --json`": [*QUANTKIT, "inspect", "--json"],
        "`gguf.GGUFReader`": [sys.executable, "-c", "import sys, gguf; gguf.GGUFReader(sys.argv[1])"],
    }
    size = f"{model.stat().st_size / 1e9:.2f} GB"
    rows: list[list[object]] = []
    for name, command in commands.items():
        click.echo(f"{model.name}: {name}", err=True)
        walls, cpus, peaks = zip(*(launch([*command, str(model)]) for _ in range(repetitions)), strict=True)
        rows.append(
            [size, name, median_and_spread(walls, 2), median_and_spread(cpus, 2), round(max(peaks) / 1e6)]
        )
    return rows


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, type=FILE)
@click.option("-r", "repetitions", type=COUNT, default=3, help="Launches of each command.")
def main(models: Sequence[Path], repetitions: int) -> None:
    """Open MODELS, by default a small and a large file with 150,000 tokens and as many merges."""
    with tempfile.TemporaryDirectory() as folder:
        if not models:
            models = [Path(folder, f"width-{width}.gguf") for width in WIDTHS]
            # Linux starts a child's peak memory at its parent's, so this process must stay small.
            with ProcessPoolExecutor(1, get_context("spawn")) as writer:
                list(writer.map(write_sparse_model, models, WIDTHS))
        rows = [row for model in models for row in measure(model, repetitions)]
    click.echo(f"Whole processes, from launch to exit: the median (range) of {repetitions}.\n")
    print_table(["File", "Command", "Wall, s", "CPU, s", "Peak resident, MB"], rows)


if __name__ == "__main__":
    main()
