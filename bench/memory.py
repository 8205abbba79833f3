"""Planned memory beside the measured peak of anonymous memory, and planning's time. Needs Linux."""

import json
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from bench.common import COUNT, QUANTKIT, median_and_spread, output_of, print_table
from bench.inspect_speed import launch
from bench.startup import long_prompt
from quantkit.api import open as open_model
from quantkit.text.tokenizer import Tokenizer
from tests.large_models import write_deepseek_r1, write_ling_mini

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", "ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0")
_REPLY_TOKENS = 16


def watched(command: Sequence[str]) -> tuple[int, str]:
    """Its peak of anonymous memory, and its output. The system keeps no peak, so it is read every 2 ms."""
    peak = 0
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
            while process.poll() is None:
                with suppress(OSError, IndexError):  # it has just ended
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peak = max(peak, 1024 * int(status.split("RssAnon:")[1].split()[0]))
                time.sleep(0.002)
        log.seek(0)
        output = log.read().decode(errors="replace")
    if process.returncode:
        raise click.ClickException(f"{' '.join(command)} failed:\n{output[-2000:]}")
    return peak, output


def peak_anonymous_bytes(command: Sequence[str]) -> int:
    return watched(command)[0]


def memory_row(model: str, context: int, cache_type: str, folder: Path) -> list[object]:
    click.echo(f"{model}: -c {context}, {cache_type}", err=True)
    options = ["-c", str(context), "-ctk", cache_type, "-ctv", cache_type, "--device", "cpu"]
    with open_model(model) as file:
        prompt = long_prompt(Tokenizer(file), context - 2 * _REPLY_TOKENS)
    (folder / "prompt.txt").write_text(prompt, encoding="utf-8")
    (cpu,) = json.loads(output_of(*QUANTKIT, "plan", model, "--json", *options))["devices"]
    planned = cpu["weight_bytes"] - cpu["mapped_bytes"] + cpu["kv_cache_bytes"] + cpu["work_bytes"]
    planned += cpu["recoded_bytes"]
    run = [*QUANTKIT, "run", model, "--raw", "-n", str(_REPLY_TOKENS), "--temp", "0", *options]
    output_of(*run, "-p", "The kernels are compiled by this run, and the next is measured.")
    peak = peak_anonymous_bytes([*run, "-f", str(folder / "prompt.txt")])
    sizes = [round(size / 2**20) for size in (planned, peak)]
    return [Path(model).name, context, cache_type, *sizes, f"{planned / peak - 1:+.1%}"]


def planning_rows(folder: Path, repetitions: int) -> list[list[object]]:
    cases = {
        write_ling_mini(
            folder
        ): "-c 133072 --rope-scaling yarn --yarn-orig-ctx 32768 --ram 32GiB --vram 8GiB",
        write_deepseek_r1(folder): "-c 32768 --ram 256GiB --vram 24GiB",
    }
    rows: list[list[object]] = []
    for path, options in cases.items():
        command = [*QUANTKIT, "plan", str(path), *options.split()]
        walls, cpus, _ = zip(*(launch(command) for _ in range(repetitions)), strict=True)
        rows.append([path.name, f"`{options}`", median_and_spread(walls, 2), median_and_spread(cpus, 2)])
    return rows


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1)
@click.option(
    "-c", "contexts", type=click.IntRange(min=64), multiple=True, default=[512, 4096], help="Contexts."
)
@click.option("--cache-type", "cache_types", multiple=True, default=["f16"], help="Types of the KV cache.")
@click.option("-r", "repetitions", type=COUNT, default=5, help="Launches of `quantkit plan`.")
def main(
    models: Sequence[str], contexts: Sequence[int], cache_types: Sequence[str], repetitions: int
) -> None:
    """Run MODELS, by default SmolLM2 and granite, on the CPU with a prompt that fills the context."""
    with tempfile.TemporaryDirectory() as name:
        cases = [
            (model, size, kind) for model in models or MODELS for size in contexts for kind in cache_types
        ]
        rows = [memory_row(*case, Path(name)) for case in cases]
        print_table(["Model", "Context", "KV cache", "Planned, MiB", "Measured, MiB", "Difference"], rows)
        click.echo(
            f"\n`quantkit plan` on sparse files, launch to exit: the median (range) of {repetitions}.\n"
        )
        print_table(["File", "Options", "Wall, s", "CPU, s"], planning_rows(Path(name), repetitions))


if __name__ == "__main__":
    main()
