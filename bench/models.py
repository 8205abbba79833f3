"""Whole-model speed beside llama.cpp."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click

from bench.common import COUNT, FILE, QUANTKIT, median_and_spread, output_of, print_table, threads_option
from bench.standard_models import standard_models


class Speed(NamedTuple):
    """In tokens per second."""

    prompt: float
    decode: float


def quantkit_speed(model: Path, options: Sequence[object]) -> Speed:
    result = json.loads(output_of(*QUANTKIT, "bench", model, *options, "--device", "cpu", "--json"))
    return Speed(result["prompt_tokens_per_s"], result["decode_tokens_per_s"])


def llama_cpp_speed(program: str, model: Path, options: Sequence[object], flash_attention: int) -> Speed:
    output = output_of(program, "-m", model, *options, "-ngl", 0, "-fa", flash_attention, "-o", "json")
    prompt, decode = sorted(json.loads(output), key=lambda test: test["n_gen"])
    return Speed(prompt["avg_ts"], decode["avg_ts"])


def interleave(name: str, contenders: Sequence[Callable[[], Speed]], rounds: int) -> list[list[Speed]]:
    """Take turns, with a different contender first each round, so that drift favours none."""
    speeds: list[list[Speed]] = [[] for _ in contenders]
    for number in range(rounds):
        click.echo(f"{name}: round {number + 1} of {rounds}", err=True)
        for turn in range(len(contenders)):
            index = (number + turn) % len(contenders)
            speeds[index].append(contenders[index]())
    return speeds


def compare(program: str, model: Path, options: Sequence[object], rounds: int) -> Iterator[list[object]]:
    peers = [partial(llama_cpp_speed, program, model, options, flash_attention) for flash_attention in (0, 1)]
    speeds = interleave(model.stem, [partial(quantkit_speed, model, options), *peers], rounds)
    for phase in Speed._fields:
        ours, *theirs = ([getattr(speed, phase) for speed in runs] for runs in speeds)
        best = max(theirs, key=median)
        cells = [median_and_spread(ours, 1), median_and_spread(best, 1), theirs.index(best)]
        yield [model.stem, phase, *cells, f"{median(ours) / median(best):.2f}"]


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, type=FILE)
@click.option("--llama-cpp", required=True, metavar="BIN_FOLDER", help="Holds a natively built llama-bench.")
@click.option("-p", "prompt", type=COUNT, default=512, help="Tokens in the prompt.")
@click.option("-n", "decode", type=COUNT, default=128, help="Tokens to decode.")
@threads_option
@click.option("-r", "repetitions", type=COUNT, default=2, help="Repetitions within one launch.")
@click.option("--rounds", type=COUNT, default=5, help="Launches of each program.")
def main(
    models: Sequence[Path],
    llama_cpp: str,
    prompt: int,
    decode: int,
    threads: int,
    repetitions: int,
    rounds: int,
) -> None:
    """Time `quantkit bench` and llama-bench on MODELS, by default SmolLM2, the synthetic model and granite.

    llama.cpp is given whichever flash attention setting is faster, for each model and phase.
    """
    if not (program := shutil.which("llama-bench", path=llama_cpp)):
        raise click.BadParameter(f"{llama_cpp} has no llama-bench.", param_hint="--llama-cpp")
    options = ("-p", prompt, "-n", decode, "-t", threads, "-r", repetitions)
    rows = [row for model in models or standard_models() for row in compare(program, model, options, rounds)]
    click.echo(
        f"Tokens per second with `{' '.join(map(str, options))}`: median (range) of {rounds} rounds.\n"
    )
    print_table(["Model", "Phase", "quantkit", "llama.cpp", "Its `-fa`", "Ratio"], rows)


if __name__ == "__main__":
    main()
