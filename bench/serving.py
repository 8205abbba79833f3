"""Tokens per second of one stream and of several through the server, beside llama.cpp's bare batches."""

import json
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import click

from bench.common import COUNT, FILE, median_and_spread, output_of, print_table, threads_option
from bench.server import Client, chunks_of, serving

_PROMPT_TOKENS = 16


def _stream(client: Client, tokens: int, number: int) -> tuple[float, float]:
    """When its first token came, and its last."""
    prompt = [1000 + _PROMPT_TOKENS * number + offset for offset in range(_PROMPT_TOKENS)]
    body = {"prompt": prompt, "max_tokens": tokens + 1, "ignore_eos": True, "stream": True, "seed": number}
    with client.sent("/v1/completions", body) as connection:
        arrivals = [(time.perf_counter(), chunk) for chunk in chunks_of(connection.getresponse())]
    assert arrivals[-1][1]["timings"]["predicted_n"] == tokens + 1
    return arrivals[0][0], arrivals[-1][0]


def served_speed(client: Client, tokens: int, streams: int) -> float:
    """By the clients' clock, with the default sampling, from the earliest first token to the latest last."""
    with ThreadPoolExecutor(streams) as pool:
        firsts, lasts = zip(*pool.map(partial(_stream, client, tokens), range(streams)), strict=True)
    return float(streams * tokens / (max(lasts) - min(firsts)))


def batched_speed(program: str, model: Path, tokens: int, streams: int, threads: int, flash: str) -> float:
    sizes = "-npp", _PROMPT_TOKENS, "-ntg", tokens, "-npl", streams, "-c", 256 * streams + tokens * streams
    output = output_of(
        program, "-m", model, *sizes, "-t", threads, "-ngl", 0, "-fa", flash, "--output-format", "jsonl"
    )
    return float(json.loads(next(line for line in output.splitlines() if line.startswith("{")))["speed_tg"])


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, required=True, type=FILE)
@click.option("--llama-cpp", required=True, metavar="BIN_FOLDER", help="Holds a native llama-batched-bench.")
@click.option("-n", "tokens", type=COUNT, default=128, help="Tokens to decode in each stream.")
@click.option("-np", "streams", type=COUNT, default=4, help="Streams at once.")
@threads_option
@click.option("--rounds", type=COUNT, default=5)
def main(
    models: Sequence[Path], llama_cpp: str, tokens: int, streams: int, threads: int, rounds: int
) -> None:
    """Time `quantkit serve` over HTTP, and llama-batched-bench, which neither samples nor sends.

    They take turns. llama.cpp is given whichever flash attention setting is faster.
    """
    if not (program := shutil.which("llama-batched-bench", path=llama_cpp)):
        raise click.BadParameter(f"{llama_cpp} has no llama-batched-bench.", param_hint="--llama-cpp")
    rows = []
    for model in models:
        with serving(model, "-np", streams, "-t", threads, "--device", "cpu") as (client, _):
            served_speed(client, 8, streams)
            ours = [partial(served_speed, client, tokens, count) for count in (1, streams)]
            peers = [
                partial(batched_speed, program, model, tokens, streams, threads, fa) for fa in ("off", "on")
            ]
            one, many, *theirs = zip(*([run() for run in ours + peers] for _ in range(rounds)), strict=True)
        best = max(theirs, key=median)
        ratios = (f"{median(many) / median(other):.2f}" for other in (one, best))
        rows.append([model.stem, *(median_and_spread(speeds, 0) for speeds in (one, many, best)), *ratios])
    click.echo(
        f"Tokens per second of all streams, on {threads} threads: median (range) of {rounds} rounds.\n"
    )
    several = f"{streams} streams"
    print_table(["Model", "1 stream", several, f"llama.cpp, {streams}", "To 1 stream", "To llama.cpp"], rows)


if __name__ == "__main__":
    main()
