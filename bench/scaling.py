"""How prompts and decoding gain from more threads, beside what memory gives as many.

python -m bench.scaling model.gguf -t 64
"""

import json
from pathlib import Path

import click

from bench.common import COUNT, FILE, QUANTKIT, output_of, print_table, threads_option
from bench.limits import Limits
from bench.standard_models import smollm
from quantkit.kernels.cpu.parallel.seating import seating

_HEADINGS = ["Threads", "Bound to sets of CPUs", "Prompt, tokens/s", "Decoding, tokens/s", "Reading, GB/s"]


def measure(model: Path, threads: int, options: tuple[object, ...]) -> tuple[float, float, float]:
    """Each count has a process of its own, since it decides on which nodes the weights lie."""
    speeds = json.loads(output_of(*QUANTKIT, "bench", model, "--device", "cpu", "-t", threads, *options))
    return (
        speeds["prompt_tokens_per_s"],
        speeds["decode_tokens_per_s"],
        Limits(threads).bytes_per_second() / 1e9,
    )


@click.command(context_settings={"show_default": True})
@click.argument("model", type=FILE, required=False)
@click.option("-p", "prompt", type=COUNT, default=256, help="Prompt tokens.")
@click.option("-n", "decode", type=COUNT, default=32, help="Tokens to decode.")
@click.option("-r", "repetitions", type=COUNT, default=3, help="Timed runs of each.")
@threads_option
def main(model: Path | None, prompt: int, decode: int, repetitions: int, threads: int) -> None:
    """Time MODEL, by default SmolLM2, on 1, 2, 4 and so on up to -t threads, with the gain over one."""
    counts = sorted({threads, *(1 << power for power in range(threads.bit_length()))})
    options = "-p", prompt, "-n", decode, "-r", repetitions, "--json"
    results = [measure(model or smollm("Q4_0"), count, options) for count in counts]
    rows = []
    for count, figures in zip(counts, results, strict=True):
        cells = [
            f"{figure:.1f} ({figure / alone:.2f}x)" for figure, alone in zip(figures, results[0], strict=True)
        ]
        rows.append([count, len(set(filter(None, seating(count).cpus))) or "None", *cells])
    print_table(_HEADINGS, rows)


if __name__ == "__main__":
    main()
