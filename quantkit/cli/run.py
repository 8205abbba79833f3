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
from quantkit.cli.model_options import drop_layers_without_gpu, model_options, with_hub_options
from quantkit.cli.options import (
    batch_threads_option,
    cache_options,
    context_options,
    device_options,
    placement_options,
    rank_split_option,
    threads_option,
)
from quantkit.cli.reply_options import (
    reply_config,
    reply_options,
    take_reply_options,
    take_template,
    template_options,
)
from quantkit.cli.reuse_options import prefix_options, snapshot_options
from quantkit.files import read_text

_BYTES_IN_A_TOKEN = 256  # at most; it only bounds endless input


@click.command("run", context_settings={"show_default": True})
@click.argument("model", required=False, metavar="MODEL")
@click.argument("words", nargs=-1, metavar="[PROMPT]")
@model_options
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
    "--no-history",
    is_flag=True,
    envvar="QUANTKIT_NO_HISTORY",
    show_envvar=True,
    help="Neither read nor write the file of what you typed in chats.",
)
@template_options
@reply_options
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
    model: str | None,
    words: tuple[str, ...],
    named: tuple[str, ...],
    prompt: str | None,
    prompt_file: Path | None,
    stdin: bool | None,
    images: tuple[Path, ...],
    system: str | None,
    raw: bool,
    no_history: bool,
    **options: Any,
) -> None:
    """Chat with a model, or give one reply to a prompt.

    In a chat, /help lists the commands, Ctrl-C stops a reply, and /bye or Ctrl-D leaves.
    """
    if named and model is not None:
        words = (model, *words)
    models = with_hub_options(tuple(dict.fromkeys(named or filter(None, [model]))), options)
    if len(models) != 1:
        raise click.UsageError("Give one MODEL, as in `quantkit run owner/repo`.")
    if (prompt is not None) + bool(prompt_file) + bool(words) > 1:
        raise click.UsageError("Give the prompt in one way: after the model, with -p or with -f.")
    prompt = read_text(prompt_file) if prompt_file else " ".join(words) if words else prompt
    template, replying = take_template(options), take_reply_options(options)
    config = reply_config(replying)
    if raw:
        _check_raw(
            prompt,
            {
                "a system message": system is not None,
                "an image": images,
                "--chat-template": template,
                "--reasoning": replying["reasoning"] != "auto",
                "--reasoning-budget": replying["reasoning_budget"] >= 0,
                "the template's variables": config.template_variables,
            },
        )
    if prompt is None and sys.stdin is None:
        raise click.UsageError("There is no standard input to chat through. Give a prompt with -p or -f.")
    if prompt is None and stdin is False:
        raise click.UsageError(
            "A chat reads standard input. Drop --no-stdin, or give a prompt with -p or -f."
        )

    from quantkit.cli.chat_files import question
    from quantkit.cli.engine import engine_for
    from quantkit.cli.piped import PipedText
    from quantkit.cli.replies import Replies
    from quantkit.runtime.options.settings import Settings

    drop_layers_without_gpu(options)
    pictures = list(map(_picture, images))  # a bad one is refused before the model is fetched
    piped = PipedText(False if prompt_file and _is_stdin(prompt_file) else stdin)
    engine = engine_for(models[0], Settings(**options))  # of a pipeline, only the first rank goes on
    replies = Replies(engine, template, replying)
    replies.warn_of_unread()
    opening = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None:
        from quantkit.cli.conversation import Chat

        Chat(replies, opening, pictures).run(remembers=not no_history)
        return
    if (text := piped.read(engine.context * _BYTES_IN_A_TOKEN)).strip():
        prompt = f"{prompt}\n\n{text}" if prompt else text
    replies.show(
        replies.complete(prompt) if raw else replies.chat([*opening, question(prompt, pictures)]), []
    )
    piped.check_none_came_late()


def _check_raw(prompt: str | None, given: dict[str, object]) -> None:
    if prompt is None:
        raise click.UsageError("--raw continues a prompt. Give one with -p or -f.")
    if what := next((what for what, is_given in given.items() if is_given), None):
        raise click.UsageError(f"--raw uses no chat template, so it has no place for {what}. Drop one.")


def _picture(path: Path) -> bytes:
    from quantkit.vision.pictures import picture_bytes, read_picture

    read_picture(data := picture_bytes(path), str(path))
    return data


def _is_stdin(path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(0))
    return False
