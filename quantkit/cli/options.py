"""Options that several commands share."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from quantkit.checks import (
    CACHE_TYPES,
    CHUNK_SIZE,
    MAX_CONTEXT,
    MAX_THREADS,
    POOLINGS,
    bytes_of,
)
from quantkit.cli.terminal import printable
from quantkit.errors import ArgumentError
from quantkit.kernels.names import BACKEND_NAMES, DEVICE_PATTERN
from quantkit.runtime.options import rules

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


def batch_threads_option(command: _Command) -> _Command:
    return click.option(
        "-tb",
        "--threads-batch",
        type=click.IntRange(1, MAX_THREADS),
        help="CPU threads for prompts.  [default: as -t]",
    )(command)


class FiniteFloat(click.FloatRange):
    """click's ranges let NaN and infinity through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


def parse_size(text: str) -> int:
    try:
        return bytes_of(text)
    except ArgumentError as error:
        raise click.BadParameter(str(error)) from error


def _shard_size(context: click.Context, parameter: click.Parameter, value: str | None) -> int | None:
    if value is not None and parse_size(value) < 1024:
        raise click.BadParameter(f"{value!r} is under 1 KiB. Give a unit, as in 4GiB or 800M.")
    return None if value is None else parse_size(value)


shard_size_option = click.option(
    "--shard-size",
    metavar="SIZE",
    callback=_shard_size,
    help="Write shards of at most this size, such as 4GiB.",
)


def together(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _checked_by(parse: Callable[[Any], object]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def check(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        try:
            if value is not None:
                parse(value)
        except ArgumentError as error:
            raise click.UsageError(printable(str(error)), context) from error
        return value

    return check


rope_options = together(
    click.option(
        "--rope-scaling",
        type=click.Choice(["none", "linear", "yarn"], case_sensitive=False),
        help="Override the file's RoPE scaling.",
    ),
    click.option(
        "--rope-scale",
        type=FiniteFloat(0.001, MAX_CONTEXT),
        help="The factor by which it stretches the context.",
    ),
    click.option(
        "--yarn-orig-ctx", type=click.IntRange(1, MAX_CONTEXT), help="The context that YaRN stretches."
    ),
    click.option("--rope-freq-base", type=FiniteFloat(1.001, 1e15), help="Override the file's RoPE base."),
)

context_options = together(
    click.option(
        "-c",
        "--ctx-size",
        "context",
        type=click.IntRange(0, MAX_CONTEXT),
        help="Context in tokens; 0 for the trained one.  [default: as much of that as fits]",
    ),
    rope_options,
)


def _chunk_limit(context: click.Context, parameter: click.Parameter, value: int) -> int | None:
    if value == 0:
        raise click.BadParameter("Give 1 or more, or -1 for all.")
    return None if value < 0 else value


chunk_size_options = together(
    click.option(
        "-c",
        "--ctx-size",
        "context",
        type=click.IntRange(0, MAX_CONTEXT),
        default=CHUNK_SIZE,
        show_default=True,
        help="Tokens in a chunk; 0 for the trained context.",
    ),
    click.option(
        "--chunks",
        type=click.IntRange(min=-1),
        default=-1,
        callback=_chunk_limit,
        help="Use only the first so many.  [default: all]",
    ),
)
chunk_options = together(
    click.option(
        "-f", "--file", "text_file", required=True, type=click.Path(path_type=Path), help="The text to run."
    ),
    chunk_size_options,
)

CACHE_TYPE = click.Choice(CACHE_TYPES, case_sensitive=False)
cache_options = together(
    click.option("-ctk", "--cache-type-k", type=CACHE_TYPE, help="Type of the cached keys.  [default: f16]"),
    click.option(
        "-ctv", "--cache-type-v", type=CACHE_TYPE, help="Type of the cached values.  [default: f16]"
    ),
)

placement_options = together(
    click.option(
        "-ngl",
        "--gpu-layers",
        "--n-gpu-layers",
        metavar="N|all|auto",
        callback=_checked_by(rules.parse_gpu_layers),
        help="Put the last N layers on GPUs; the head counts as one.  [default: auto]",
    ),
    click.option("-cmoe", "--cpu-moe", is_flag=True, help="Keep all routed experts on the CPU."),
    click.option(
        "-ncmoe",
        "--n-cpu-moe",
        type=click.IntRange(min=0),
        metavar="N",
        help="Keep the routed experts of the first N layers on the CPU.",
    ),
    click.option(
        "-ts",
        "--tensor-split",
        metavar="N0,N1,...",
        callback=_checked_by(rules.parse_tensor_split),
        help="Each GPU's share of the layers.",
    ),
    click.option(
        "-ot",
        "--override-tensor",
        metavar="REGEX=DEVICE",
        multiple=True,
        callback=_checked_by(rules.parse_overrides),
        help="Put the tensors that match on CPU, CUDA0, CUDA1 and so on. The first rule that matches wins.",
    ),
    click.option("--placement", type=click.Path(path_type=Path), help="A YAML file of such rules."),
    click.option(
        "--op-offload/--no-op-offload",
        default=True,
        help="Stream the CPU's weights to a GPU for prompts, where that is quicker.  [default: on]",
    ),
    click.option(
        "--moe-cache-mib",
        type=click.IntRange(min=0),
        metavar="MiB",
        help="VRAM for the CPU's most chosen experts; 0 for none.  [default: what automatic placement has]",
    ),
    click.option("-fitt", "--fit-target", metavar="MiB[,MiB...]", help="VRAM to leave free on each GPU."),
)

pooling_option = click.option(
    "--pooling",
    type=click.Choice(["auto", *POOLINGS], case_sensitive=False),
    default="auto",
    help="How a text's states become one vector or score.  [default: the file's]",
)
rank_split_option = click.option(
    "--rank-split",
    metavar="N0,N1,...",
    callback=_checked_by(rules.parse_rank_split),
    help="Each rank's share of the layers, in a pipeline.  [default: by memory]",
)
