"""The terminal side of `quantkit run`: reading turns and streaming replies."""

import importlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import click

from quantkit.cli.terminal import printable
from quantkit.errors import ContextFullError, TemplateError
from quantkit.files import decode_lines
from quantkit.runtime.generate.model import Model
from quantkit.runtime.generate.reply import Reply


def show(reply: Reply, pieces: list[str]) -> None:
    """Stream a reply to stdout, keeping its text in `pieces` however it ends."""
    try:
        for piece in reply:
            pieces.append(piece)
            click.echo(printable(piece, keep="\n\t"), nl=False)
    finally:
        if pieces:
            click.echo()
    if statistics := reply.statistics():
        click.secho(f"[{statistics}]", err=True, dim=True)


def question(text: str, pictures: Sequence[object]) -> dict[str, Any]:
    parts = [*({"type": "image", "image": picture} for picture in pictures), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if pictures else text}


def converse(
    model: Model, opening: list[dict[str, str]], options: Mapping[str, Any], pictures: Sequence[object] = ()
) -> None:
    """The pictures go with the first question."""
    messages = list(opening)
    for text in _turns():
        if text.strip().lower() in ("/exit", "/quit"):
            return
        if text.strip().lower() == "/clear":
            messages = list(opening)
            click.echo("The chat starts again.", err=True)
        elif text.strip():
            asked = question(text, pictures if messages == opening else ())
            messages += _exchange(model, messages, asked, options)


def _exchange(
    model: Model, messages: list[dict[str, str]], question: dict[str, str], options: Mapping[str, Any]
) -> list[dict[str, str]]:
    """Give what to add to the chat: nothing if the reply never began, so that the roles still alternate."""
    pieces: list[str] = []
    try:
        show(model.chat([*messages, question], **options), pieces)
    except KeyboardInterrupt:
        click.echo("[stopped]", err=True)
    except (ContextFullError, TemplateError) as error:
        if not sys.stdin.isatty():  # a script cannot react, and must not take this for success
            raise
        click.echo(f"{printable(str(error))} To start again, type /clear.", err=True)
    return [question, {"role": "assistant", "content": "".join(pieces)}] if pieces else []


def _turns() -> Iterator[str]:
    begun: list[str] = []
    lines = _typed_lines(begun) if sys.stdin.isatty() else decode_lines(sys.stdin.buffer, "Standard input")
    for line in (line.removesuffix("\n") for line in lines):
        begun.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(begun)
            begun.clear()
    if begun:
        yield "\n".join(begun)


def _typed_lines(begun: list[str]) -> Iterator[str]:
    with suppress(ImportError):
        importlib.import_module("readline")  # gives input() line editing and history
    click.echo("Ctrl-C stops a reply, /clear starts again, /exit or Ctrl-D leaves.", err=True)
    while True:
        marker = ". " if begun else "> "
        try:
            if not sys.stdout.isatty():
                click.echo(marker, err=True, nl=False)
            line = input(marker if sys.stdout.isatty() else "")
        except (EOFError, KeyboardInterrupt):
            click.echo(err=True)
            begun.clear()
            return
        yield line
