"""How the time and memory of calibrated quantizing grow with the layers, beside its estimate. Needs Linux."""

import os
import re
import resource
import shlex
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from bench.common import COUNT, MODEL_FOLDER, QUANTKIT, print_table, threads_option
from bench.memory import watched
from bench.synthetic import Shaped, write_synthetic
from quantkit.files import cache_folder
from tests.tiny_models import CASES, YARN

_QWEN3 = {
    **dict.fromkeys(YARN),
    "context_length": 40960,
    "attention.head_count": 32,
    "attention.key_length": 128,
    "attention.value_length": 128,
    "rope.dimension_count": 128,
}
_DENSE = {
    "block_count": 36,
    "embedding_length": 4096,
    "feed_forward_length": 12288,
    "attention.head_count_kv": 8,
}
_MIXTURE = {
    "block_count": 48,
    "embedding_length": 2048,
    "attention.head_count_kv": 4,
    "expert_count": 128,
    "expert_used_count": 8,
    "expert_feed_forward_length": 768,
}
SHAPES = {
    shaped.name: shaped
    for shaped in (
        Shaped("Qwen3-8B", "Q8_0", CASES["qwen3"].but(_QWEN3 | _DENSE), False, 151936),
        Shaped("Qwen3-30B-A3B", "Q8_0", CASES["qwen3moe"].but(_QWEN3 | _MIXTURE), False, 151936),
    )
}
_ESTIMATE = re.compile(r"Estimate: (.*?)(?: \(.*\))?, (\S+ \S+) of memory")


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def row(shaped: Shaped, options: Sequence[str], folder: Path, dry_run: bool) -> list[object]:
    write_synthetic(source := folder / "source.gguf", shaped)
    command = [*QUANTKIT, "quantize", str(source), "-o", str(output := folder / "out.gguf"), *options]
    start, before = time.perf_counter(), _cpu_seconds()
    peak, log = watched(command + ["--dry-run"] * dry_run)
    measured = [f"{time.perf_counter() - start:.0f}", f"{_cpu_seconds() - before:.0f}", f"{peak / 2**30:.2f}"]
    if not (estimate := _ESTIMATE.search(log)):
        raise click.ClickException(f"{shlex.join(options)} calibrates nothing.")
    click.echo(f"{shaped.file_name}: {estimate[0]}", err=True)
    output.unlink(missing_ok=True)
    return [
        shaped.name,
        shaped.model.keys["block_count"],
        *([""] * 3 if dry_run else measured),
        *estimate.groups(),
    ]


@click.command(context_settings={"show_default": True})
@click.option("--shape", "shapes", type=click.Choice(list(SHAPES)), multiple=True, default=list(SHAPES))
@click.option("--layers", "depths", type=COUNT, multiple=True, default=[1, 2], help="Repeatable.")
@click.option("--chunks", type=COUNT, default=2, help="Of 512 tokens, which the model writes.")
@click.option("--vocab", type=click.IntRange(min=300), default=2048, help="The real ones have 151,936.")
@click.option("--options", default="--type Q4_K_M --calibration auto", help="For `quantkit quantize`.")
@click.option("--narrow", is_flag=True, help="Shrink the shapes, to try the script.")
@click.option("--dry-run", is_flag=True, help="Give only the estimates.")
@threads_option
def main(
    shapes: Sequence[str],
    depths: Sequence[int],
    chunks: int,
    vocab: int,
    options: str,
    narrow: bool,
    dry_run: bool,
    threads: int,
) -> None:
    """Quantize random Q8_0 models of real shapes but few layers. Times are from launch to exit."""
    words = [*shlex.split(options), "--chunks", str(chunks), "-t", str(threads)]
    MODEL_FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=MODEL_FOLDER) as name:
        (kernels := cache_folder().absolute() / "kernels").mkdir(parents=True, exist_ok=True)
        Path(name, "kernels").symlink_to(kernels)
        os.environ["QUANTKIT_CACHE"] = (
            name  # so that no run finds the text or sensitivities of an earlier one
        )
        row(SHAPES[shapes[0]].with_layers(max(depths)).narrow(), words, Path(name), dry_run)  # compiles
        models = [replace(SHAPES[shape], vocab=vocab).with_layers(n) for shape in shapes for n in depths]
        rows = [row(model.narrow() if narrow else model, words, Path(name), dry_run) for model in models]
    headings = ["Shape", "Layers", "Time, s", "CPU, s", "Memory, GiB", "Estimated time", "Estimated memory"]
    print_table(headings, rows)


if __name__ == "__main__":
    main()
