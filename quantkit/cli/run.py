"""`quantkit run`: one reply, or a chat."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from quantkit.cli.adapters import adapter_options
from quantkit.cli.drafting import drafting_options
from quantkit.cli.images import projector_options
from quantkit.cli.options import (
    batch_threads_option,
    cache_options,
    context_options,
    device_options,
    placement_options,
    prefix_options,
    rank_split_option,
    sampling_options,
    snapshot_options,
    threads_option,
)
from quantkit.files import read_text

_BYTES_IN_A_TOKEN = 256  # at most; it only bounds endless input


@click.command("run", context_settings={"show_default": True})
@click.argument("model")
@click.option("-p", "--prompt", metavar="TEXT", help="Give one reply to this, followed by any piped text.")
@click.option(
    "-f", "--file", "prompt_file", type=click.Path(path_type=Path), help="Read that prompt from a file."
)
@click.option(
    "--stdin/--no-stdin",
    default=None,
    help="With a prompt, wait for standard input however long it takes, or leave it unread.",
)
@click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(path_type=Path),
    help="Show this image before the prompt, or before a chat's first message. Repeat it for several.",
)
@click.option("--system", "--system-prompt", "-sys", metavar="TEXT", help="The system message.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@click.option(
    "-rea",
    "--reasoning",
    type=click.Choice(["auto", "on", "off"]),
    default="auto",
    help="Whether the model thinks first, if its template has the choice. auto is on.",
)
@sampling_options
@drafting_options
@projector_options
@context_options
@cache_options
@snapshot_options
@prefix_options
@threads_option
@batch_threads_option
@adapter_options()
@device_options
@placement_options
@rank_split_option
def command(
    model: str,
    prompt: str | None,
    prompt_file: Path | None,
    stdin: bool | None,
    images: tuple[Path, ...],
    system: str | None,
    raw: bool,
    reasoning: str,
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
    if raw and images:
        raise click.UsageError("--raw uses no chat template, so it has no place for an image. Drop one.")
    if raw and reasoning != "auto":
        raise click.UsageError("--raw uses no chat template, so --reasoning has no effect. Drop one of them.")
    if prompt is None and stdin is False:
        raise click.UsageError(
            "A chat reads standard input. Drop --no-stdin, or give a prompt with -p or -f."
        )

    from dataclasses import fields

    from quantkit.cli.conversation import converse, question, show
    from quantkit.cli.engine import engine_for
    from quantkit.cli.piped import PipedText
    from quantkit.runtime.generate.model import Model
    from quantkit.runtime.options.settings import Settings

    settings = Settings(**{f.name: options.pop(f.name) for f in fields(Settings) if f.name in options})
    options |= {"max_tokens": None if max_tokens < 0 else max_tokens, "seed": None if seed < 0 else seed}
    if reasoning == "off":
        options["enable_thinking"] = False
    pictures = _pictures(images)  # a bad one is refused before the model is fetched
    piped = PipedText(False if prompt_file and _is_stdin(prompt_file) else stdin)
    engine = engine_for(model, settings)  # of a pipeline, only the first rank goes on to read input
    assistant = Model(engine)
    opening = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None:
        assistant.chat([*opening, question("", pictures)])  # refuses a bad template before loading
        engine.load()
        converse(assistant, opening, options, pictures)
        return
    if (text := piped.read(engine.context * _BYTES_IN_A_TOKEN)).strip():
        prompt = f"{prompt}\n\n{text}" if prompt else text
    if raw:
        show(assistant.complete(prompt, **options), [])
    else:
        show(assistant.chat([*opening, question(prompt, pictures)], **options), [])
    piped.check_none_came_late()


def _pictures(paths: tuple[Path, ...]) -> list[object]:
    if not paths:
        return []
    from quantkit.vision.pictures import read_picture

    return [read_picture(path, "--image", paths=True) for path in paths]


def _is_stdin(path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(0))
    return False
