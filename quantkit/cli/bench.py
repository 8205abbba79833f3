"""`quantkit bench`: prompt and decode speed."""

import json
import statistics
from typing import Any

import click

from quantkit.checks import MAX_CONTEXT
from quantkit.cli.adapters import adapter_options
from quantkit.cli.options import (
    batch_threads_option,
    cache_options,
    device_options,
    placement_options,
    rank_split_option,
    rope_options,
    threads_option,
)


@click.command("bench", context_settings={"show_default": True})
@click.argument("model")
@click.option(
    "-p",
    "--n-prompt",
    "prompt",
    type=click.IntRange(0, MAX_CONTEXT),
    default=512,
    help="Prompt tokens; 0 skips it.",
)
@click.option(
    "-n",
    "--n-gen",
    "decode",
    type=click.IntRange(0, MAX_CONTEXT),
    default=128,
    help="Tokens to decode; 0 skips it.",
)
@click.option(
    "-d",
    "--n-depth",
    "depth",
    type=click.IntRange(0, MAX_CONTEXT),
    default=0,
    help="Tokens that are in the cache before each run.",
)
@click.option("-r", "--repetitions", type=click.IntRange(min=1), default=5, help="Timed runs of each.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@rope_options
@cache_options
@threads_option
@batch_threads_option
@adapter_options()
@device_options
@placement_options
@rank_split_option
def command(
    model: str,
    prompt: int,
    decode: int,
    depth: int,
    repetitions: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure prompt and decode speed, as llama-bench does."""
    if not prompt and not decode:
        raise click.UsageError("With -p 0 and -n 0 there is nothing to measure. Raise one of them.")

    from quantkit.cli.engine import engine_for
    from quantkit.evaluate.timing import decode_speeds, prompt_speeds
    from quantkit.runtime.options.settings import Settings

    settings = Settings(context=depth + max(prompt, decode), **options)
    engine = engine_for(model, settings)
    engine.check_generates()
    engine.load()
    results: dict[str, float | None] = {}
    for phase, count, measure in (("prompt", prompt, prompt_speeds), ("decode", decode, decode_speeds)):
        speeds = measure(engine, count, repetitions, depth) if count else []
        results[f"{phase}_tokens_per_s"] = statistics.fmean(speeds) if speeds else None
        if speeds and not as_json:
            spread = f" ± {statistics.stdev(speeds):,.1f}" if repetitions > 1 else ""
            click.echo(f"{phase}: {count:,} tokens at {statistics.fmean(speeds):,.1f}{spread} tokens/s")
    if as_json:
        click.echo(json.dumps(results))
