"""Options that several commands share."""

import math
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


def threads_option(command: _Command) -> _Command:
    return click.option(
        "-t",
        "--threads",
        type=click.IntRange(min=1),
        help="CPU threads.  [default: the usable physical cores]",
    )(command)


class FiniteFloat(click.FloatRange):
    """click's ranges let NaN and infinity through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number
