"""Time to the first token, and peak memory, of `quantkit run`. Needs Linux or macOS."""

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

from bench.common import COUNT, FILE, QUANTKIT, median_and_spread, print_table, threads_option
from bench.standard_models import standard_models
from quantkit.format import GGUFFile, open_gguf
from quantkit.text.tokenizer import Tokenizer

QUESTION = "What is the capital of France?"
ALLOWANCE_BYTES = 400_000_000


class Launch(NamedTuple):
    first_byte_seconds: float
    peak_bytes: int
    """Resident memory, mapped pages included."""


def launch(command: Sequence[str], cache: str) -> Launch:
    environment = {**os.environ, "QUANTKIT_CACHE": cache}
    environment.pop("PYTHONUNBUFFERED", None)  # it would hide output that is not flushed
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=environment
        ) as process:
            assert process.stdout
            first_byte = process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode or not first_byte:
            log.seek(0)
            cause = log.read().decode(errors="replace")[-2000:]
            raise click.ClickException(
                f"quantkit run failed or was silent (status {process.returncode}):\n{cause}"
            )
    return Launch(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def kv_cache_bytes(file: GGUFFile, context: int) -> int:
    """One float16 per position for each row of a key or value projection."""
    projections = [name for name in file.tensors if name.endswith((".attn_k.weight", ".attn_v.weight"))]
    return 2 * context * sum(file.tensors[name].shape[0] for name in projections)


def long_prompt(tokenizer: Tokenizer, tokens: int) -> str:
    text = " ".join(f"On day {day} the river rose {day * 37 % 101} inches." for day in range(tokens))
    return tokenizer.decode(tokenizer.encode(text, add_bos=False)[:tokens])


def measure(
    model: Path, context: int, long_tokens: int, threads: int, repetitions: int
) -> list[list[object]]:
    file = open_gguf(model)
    weight_bytes = sum(tensor.nbytes for tensor in file.tensors.values())
    file_bytes = max(model.stat().st_size, weight_bytes)  # the second, if this is one shard of several
    limit = file_bytes + kv_cache_bytes(file, context) + ALLOWANCE_BYTES
    options = ["--temp", "0", "-n", "16", "-c", str(context), "-t", str(threads), "--device", "cpu"]
    cases = [
        ("cold kernel cache", QUESTION, 1),
        ("warm kernel cache", QUESTION, repetitions),
        (f"{long_tokens}-token prompt", long_prompt(Tokenizer(file), long_tokens), 1),
    ]
    rows: list[list[object]] = []
    # Linux starts a child's peak at its parent's, and this process may just have made a model.
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, get_context("spawn")) as small_parent:
        for case, prompt, count in cases:
            click.echo(f"{model.stem}: {case}", err=True)
            command = [*QUANTKIT, "run", str(model), "-p", prompt, *options]
            launches = [small_parent.submit(launch, command, cache).result() for _ in range(count)]
            times = [each.first_byte_seconds for each in launches]
            peak = max(each.peak_bytes for each in launches)
            seconds = median_and_spread(times, 2) if count > 1 else f"{times[0]:.2f}"
            verdict = "yes" if peak <= limit else "NO"
            rows.append([model.stem, case, seconds, round(peak / 1e6), round(limit / 1e6), verdict])
    return rows


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, type=FILE)
@click.option("-c", "context", type=COUNT, default=4096, help="Context size.")
@click.option("--long-prompt", "long_tokens", type=COUNT, default=3500, help="Tokens in the long prompt.")
@threads_option
@click.option("-r", "repetitions", type=COUNT, default=5, help="Launches with a warm kernel cache.")
def main(models: Sequence[Path], context: int, long_tokens: int, threads: int, repetitions: int) -> None:
    """Launch `quantkit run` on MODELS, by default SmolLM2, granite and a synthetic 7B.

    Each model starts from its own empty kernel cache. The memory limit is file size + KV cache + 400 MB.
    """
    rows = [
        row
        for model in models or standard_models()
        for row in measure(model, context, long_tokens, threads, repetitions)
    ]
    click.echo(f"With `-c {context} -t {threads}`. Warm times are the median (range) of {repetitions}.\n")
    print_table(["Model", "Case", "First byte, s", "Peak resident, MB", "Limit, MB", "Within it"], rows)


if __name__ == "__main__":
    main()
