"""`quantkit run`: one reply, or a chat."""

import sys
from pathlib import Path
from typing import Any

import click

from quantkit.cli.options import (
    cache_options,
    context_options,
    device_options,
    placement_options,
    rank_split_option,
    sampling_options,
    threads_option,
)
from quantkit.files import read_text


@click.command("run", context_settings={"show_default": True})
@click.argument("model")
@click.option("-p", "--prompt", metavar="TEXT", help="Give one reply to this, and read no input.")
@click.option(
    "-f", "--file", "prompt_file", type=click.Path(path_type=Path), help="Read that prompt from a file."
)
@click.option("--system", "--system-prompt", "-sys", metavar="TEXT", help="The system message.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@sampling_options
@click.option(
    "--draft-max",
    "--draft",
    "--draft-n",
    type=click.IntRange(min=0),
    default=0,
    help="Most tokens to guess in a step, from repeats in the text; a step holds 15.",
)
@context_options
@cache_options
@threads_option
@device_options
@placement_options
@rank_split_option
def command(
    model: str,
    prompt: str | None,
    prompt_file: Path | None,
    system: str | None,
    raw: bool,
    max_tokens: int,
    seed: int,
    **options: Any,
) -> None:
    """Chat with a model, or give one reply to a prompt.

    In a chat, Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves. End a line with a
    backslash to go on to another.
    """
    if prompt is not None and prompt_file:
        raise click.UsageError("Give the prompt with -p or with -f, not both.")
    prompt = read_text(prompt_file) if prompt_file else prompt
    if raw and prompt is None:
        raise click.UsageError("--raw continues a prompt. Give one with -p or -f.")
    if prompt is None and sys.stdin is None:
        raise click.UsageError("There is no standard input to chat through. Give a prompt with -p or -f.")
    if raw and system is not None:
        raise click.UsageError("--raw uses no chat template, so it has no system message. Drop one of them.")

    from dataclasses import fields

    from quantkit.cli.conversation import converse, show
    from quantkit.cli.engine import engine_for
    from quantkit.runtime.model import Model
    from quantkit.runtime.settings import Settings

    settings = Settings(**{f.name: options.pop(f.name) for f in fields(Settings) if f.name in options})
    options |= {"max_tokens": None if max_tokens < 0 else max_tokens, "seed": None if seed < 0 else seed}
    engine = engine_for(model, settings)
    assistant = Model(engine)
    opening = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None:
        assistant.chat([*opening, {"role": "user", "content": ""}])  # refuses a bad template before loading
        engine.load()
        converse(assistant, opening, options)
    elif raw:
        show(assistant.complete(prompt, **options), [])
    else:
        show(assistant.chat([*opening, {"role": "user", "content": prompt}], **options), [])
