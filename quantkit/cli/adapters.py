"""`--lora` and `--lora-scaled`, which together give a command its parameter `lora`."""

import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from quantkit.cli.terminal import printable

_Command = TypeVar("_Command", bound=Callable[..., Any])
_SCALED = "quantkit.scaled adapters"


def _scaled(text: str) -> tuple[str, float]:
    path, _, scale = text.rpartition(":")
    try:
        return path, float(scale if path else "")
    except ValueError:
        raise click.BadParameter(printable(f"{text!r} is not PATH:SCALE, such as a.gguf:0.5.")) from None


def _items(values: Iterable[str], path_of: Callable[[str], str] = str) -> list[str]:
    """As in llama.cpp, commas separate adapters; but not those in the name of one."""
    return [
        item for text in values for item in ([text] if os.path.exists(path_of(text)) else text.split(","))
    ]


def _keep_scaled(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> None:
    context.meta[_SCALED] = list(map(_scaled, _items(values, lambda text: text.rpartition(":")[0])))


def _with_scaled(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> tuple[tuple[str, float], ...]:
    return (*((path, 1.0) for path in _items(values)), *context.meta[_SCALED])


def adapter_options(verb: str = "Apply") -> Callable[[_Command], _Command]:
    plain = click.option(
        "--lora",
        metavar="PATH",
        multiple=True,
        callback=_with_scaled,
        help=f"{verb} a LoRA adapter: a GGUF file or a PEFT folder. Repeatable.",
    )
    scaled = click.option(
        "--lora-scaled",
        metavar="PATH:SCALE",
        multiple=True,
        is_eager=True,
        expose_value=False,
        callback=_keep_scaled,
        help="The same, at that strength.",
    )
    return lambda command: plain(scaled(command))
