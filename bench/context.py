"""What a token costs as the context grows, beside what attention must read and multiply."""

from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median

import click

from bench.common import COUNT, FILE, print_table, threads_option
from bench.standard_models import smollm
from bench.startup import kv_cache_bytes
from quantkit.evaluate.timing import decode_speeds, prompt_speeds
from quantkit.format import open_gguf
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings

_PROMPT, _DECODED = 128, 16


@click.command(context_settings={"show_default": True})
@click.argument("model", type=FILE, required=False)
@click.option(
    "-d", "depth", type=COUNT, default=800, help="It is compared with none, and with ten times as many."
)
@click.option("-r", "repetitions", type=COUNT, default=15)
@threads_option
def main(model: Path | None, depth: int, repetitions: int, threads: int) -> None:
    """Time MODEL, by default SmolLM2. Attention's share is what a token costs more than at depth 0."""
    file, depths = open_gguf(model or smollm("Q8_0")), (0, depth, 10 * depth)
    engines = [
        Engine(file, Settings(context=each + _PROMPT, threads=threads, device="cpu")) for each in depths
    ]
    # Each value of a query meets one of a key, and each output value one of the cache's.
    products = 2 * sum(t.shape[0] for name, t in file.tensors.items() if name.endswith(".attn_q.weight"))
    phases = {"prompt": (prompt_speeds, _PROMPT), "decode": (decode_speeds, _DECODED)}
    speeds: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    for _, (phase, (measure, count)) in product(range(repetitions), phases.items()):
        for each, engine in zip(depths, engines, strict=True):
            speeds[phase, each] += measure(engine, count, 1, each)
    seconds = {case: 1 / median(samples) for case, samples in speeds.items()}
    rows = []
    for phase, work, unit in [
        ("prompt", products, "G products/s"),
        ("decode", kv_cache_bytes(file, 1), "GB/s"),
    ]:
        near, far = (seconds[phase, each] - seconds[phase, 0] for each in depths[1:])
        times = [f"{1e3 * seconds[phase, each]:.2f}" for each in depths]
        rows.append([phase, *times, f"{far / near:.1f}", f"{work * depths[-1] / far / 1e9:.0f} {unit}"])
    headings = [f"ms a token at {each:,}" for each in depths]
    print_table(["Phase", *headings, "Growth of attention's share", "Attention's rate"], rows)


if __name__ == "__main__":
    main()
