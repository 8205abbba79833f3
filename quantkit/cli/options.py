"""Options that several commands share."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from quantkit.kernels import BACKEND_NAMES, DEVICE_PATTERN
from quantkit.runtime.checks import MAX_THREADS

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _checked_device(context: click.Context, parameter: click.Parameter, value: str) -> str:
    if not re.fullmatch(DEVICE_PATTERN, value.lower()):
        raise click.BadParameter(f"{value!r} is not auto, cpu or cuda[:N].")
    return value


def device_options(command: _Command) -> _Command:
    device = click.option(
        "--device", default="auto", show_default=True, callback=_checked_device, help="auto, cpu or cuda[:N]."
    )
    names = click.Choice(BACKEND_NAMES, case_sensitive=False)
    backend = click.option(
        "--backend", type=names, default="auto", show_default=True, help="The kernels to use."
    )
    return device(backend(command))


def threads_option(command: _Command) -> _Command:
    return click.option(
        "-t",
        "--threads",
        type=click.IntRange(1, MAX_THREADS),
        help="CPU threads.  [default: the usable physical cores]",
    )(command)


class FiniteFloat(click.FloatRange):
    """click's ranges let NaN and infinity through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number
