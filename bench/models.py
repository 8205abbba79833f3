"""Whole-model speed beside llama.cpp."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click

from bench.common import COUNT, FILE, QUANTKIT, median_and_spread, output_of, print_table, threads_option
from bench.limits import Limits
from bench.standard_models import everyday_models, hybrid_models, standard_models, windowed_models

HEADINGS = ["Model", "Depth", "Phase", "quantkit", "llama.cpp", "Its `-fa`, `--repack`", "Ratio"]
_BANDWIDTH_HEADINGS = ["Memory reads, GB/s", "Share of that"]
_CLOSE_TO_BEST = 0.95
_BRIEF = {"prompt": 128, "decode": 32, "depths": [0], "repetitions": 1, "rounds": 3, "flash_attention": [1]}


def _llama_bench_in(_context: click.Context, _option: click.Parameter, folder: str) -> str:
    if not (program := shutil.which("llama-bench", path=folder)):
        raise click.BadParameter(f"{folder} has no llama-bench.")
    return program


def _be_brief(context: click.Context, _option: click.Parameter, is_set: bool) -> bool:
    if is_set:
        context.default_map = _BRIEF
    return is_set


llama_bench_option: Callable[[Callable[..., None]], Callable[..., None]] = click.option(
    "--llama-cpp",
    "program",
    required=True,
    metavar="BIN_FOLDER",
    callback=_llama_bench_in,
    help="Holds a natively built llama-bench.",
)


class Speed(NamedTuple):
    """In tokens per second."""

    prompt: float
    decode: float


class Setting(NamedTuple):
    """What changes llama.cpp's speed on a CPU."""

    flash_attention: int
    repack: int


@dataclass(frozen=True)
class Race:
    program: str
    model: Path
    options: Sequence[object]
    rounds: int
    flash_attention: Sequence[int] = (0, 1)
    limits: Limits | None = None
    """With them, the rows also have the cells of `_BANDWIDTH_HEADINGS`."""

    def rows(self, depths: Sequence[int]) -> Iterator[list[object]]:
        """The best layout of weights does not depend on the depth, so only the first tries both."""
        layouts = {0, 1}
        for depth in depths:
            settings = [Setting(*pair) for pair in product(self.flash_attention, layouts)]
            ours, theirs, bandwidths = self._interleave(depth, settings)
            layouts = {setting.repack for setting in theirs}
            for index, phase in enumerate(Speed._fields):
                own = [speed[index] for speed in ours]
                runs = {setting: [speed[index] for speed in speeds] for setting, speeds in theirs.items()}
                setting, best = max(runs.items(), key=lambda run: median(run[1]))
                row = [self.model.stem, f"{depth:,}", phase, *(median_and_spread(s, 1) for s in (own, best))]
                row += [", ".join(map(str, setting)), f"{median(own) / median(best):.2f}"]
                if bandwidths:
                    row += self._share(depth, median(own), bandwidths) if phase == "decode" else ["", ""]
                click.echo("  ".join(row), err=True)
                yield list(row)

    def _share(self, depth: int, speed: float, bandwidths: list[float]) -> list[str]:
        """`plan` knows what a token reads: the chosen experts, the cache, and weights as they are stored."""
        options = ["-c", max(depth, 1), "--ram-bandwidth", round(median(bandwidths)), "--device", "cpu"]
        report = json.loads(output_of(*QUANTKIT, "plan", self.model, *options, "--json"))
        ceiling = report["estimated_decode_tokens_per_s_when_full"]
        share = f"{speed / ceiling:.0%}" if ceiling else "-"
        return [median_and_spread([bandwidth / 1e9 for bandwidth in bandwidths], 1), share]

    def _interleave(
        self, depth: int, settings: list[Setting]
    ) -> tuple[list[Speed], dict[Setting, list[Speed]], list[float]]:
        """Take turns, with another program first each round. Only the first round has every setting."""
        speeds: dict[Setting | None, list[Speed]] = {contender: [] for contender in [None, *settings]}
        bandwidths = []
        for number in range(self.rounds):
            if self.limits:
                bandwidths.append(self.limits.bytes_per_second())
            contenders = [None, *settings]
            for turn in range(len(contenders)):
                contender = contenders[(number + turn) % len(contenders)]
                speeds[contender].append(self._theirs(depth, contender) if contender else self._ours(depth))
            if number == 0:
                best = [max(phase) for phase in zip(*(speeds[s][0] for s in settings), strict=True)]
                settings = [
                    setting
                    for setting in settings
                    if any(
                        own >= _CLOSE_TO_BEST * top for own, top in zip(speeds[setting][0], best, strict=True)
                    )
                ]
        return speeds[None], {setting: speeds[setting] for setting in settings}, bandwidths

    def _ours(self, depth: int) -> Speed:
        options = [*self.options, "-d", depth, "--device", "cpu", "--json"]
        result = json.loads(output_of(*QUANTKIT, "bench", self.model, *options))
        return Speed(result["prompt_tokens_per_s"], result["decode_tokens_per_s"])

    def _theirs(self, depth: int, setting: Setting) -> Speed:
        options = [*self.options, "-d", depth, "-fa", setting.flash_attention, "--repack", setting.repack]
        output = output_of(self.program, "-m", self.model, *options, "-ngl", 0, "-o", "json")
        prompt, decode = sorted(json.loads(output), key=lambda test: test["n_gen"])
        return Speed(prompt["avg_ts"], decode["avg_ts"])


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, type=FILE)
@click.option("--hybrids", is_flag=True, help="Time the synthetic Qwen3.5 models, beside any MODELS.")
@click.option("--windowed", is_flag=True, help="Time the synthetic Gemma 4 and gpt-oss models, likewise.")
@click.option(
    "--everyday",
    is_flag=True,
    is_eager=True,
    callback=_be_brief,
    help="Time 8 layers of Llama-3-8B's shape in four types, and granite, likewise. "
    "The defaults become -p 128 -n 32 -d 0 -r 1 --rounds 3 -fa 1.",
)
@llama_bench_option
@click.option(
    "-fa",
    "flash_attention",
    type=click.IntRange(0, 1),
    multiple=True,
    default=[0, 1],
    help="The settings of llama.cpp's flash attention to try. Repeatable.",
)
@click.option("-p", "prompt", type=COUNT, default=512, help="Tokens in the prompt.")
@click.option("-n", "decode", type=COUNT, default=128, help="Tokens to decode.")
@click.option(
    "-d",
    "depths",
    type=click.IntRange(min=0),
    multiple=True,
    default=[0, 4096],
    help="Tokens already in the cache. Repeatable.",
)
@threads_option
@click.option("-r", "repetitions", type=COUNT, default=2, help="Repetitions within one launch.")
@click.option("--rounds", type=COUNT, default=5, help="Launches of each program.")
def main(
    models: Sequence[Path],
    hybrids: bool,
    windowed: bool,
    everyday: bool,
    program: str,
    flash_attention: Sequence[int],
    prompt: int,
    decode: int,
    depths: Sequence[int],
    threads: int,
    repetitions: int,
    rounds: int,
) -> None:
    """Time `quantkit bench` and llama-bench on MODELS, by default SmolLM2, granite and synthetic ones.

    llama.cpp is given its fastest settings, for each model and phase.
    """
    options = ("-p", prompt, "-n", decode, "-t", threads, "-r", repetitions)
    models = [*models, *(hybrid_models() if hybrids else []), *(windowed_models() if windowed else [])]
    models = [*models, *(everyday_models() if everyday else [])] or standard_models()
    limits = Limits(threads)
    races = [Race(program, model, options, rounds, flash_attention, limits) for model in models]
    rows = [row for race in races for row in race.rows(depths)]
    click.echo(
        f"Tokens per second with `{' '.join(map(str, options))}`: median (range) of {rounds} rounds.\n"
    )
    print_table([*HEADINGS, *_BANDWIDTH_HEADINGS], rows)


if __name__ == "__main__":
    main()
