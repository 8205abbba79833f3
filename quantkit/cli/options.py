"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])


def device_options(command: _Command) -> _Command:
    device = click.option("--device", default="auto", show_default=True, help="auto, cpu or cuda[:N].")
    backend = click.option(
        "--backend", default="auto", show_default=True, help="auto, reference, cpu, triton or cuda."
    )
    return device(backend(command))
